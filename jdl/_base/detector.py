"""What a model says of itself beyond its forward pass: how it takes an image, and how it gives objects."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from jdl._base import checks
from jdl._base.choices import TASKS
from jdl._base.errors import JdlError

Letterbox = bool | Literal["centred", "top_left"]
PerChannel = float | tuple[float, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputSpec:
    """The fields of a `DetectorSpec` that turn an image into an input."""

    input_shape: tuple[int, int, int]
    letterbox: Letterbox = False
    pad_value: float = 0.5
    bgr: bool = False
    align_corners: bool = True
    cubic: bool = False
    area: bool = False
    mean: PerChannel = 0.0
    std: PerChannel = 1.0
    stretch_contrast: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class DetectorSpec(InputSpec):
    """How an image becomes a model's input, and how its outputs become detections.

    A model carries one as its `detector_spec` attribute. The detectors that `jdl.load` returns have it already.

    Attributes:
        input_shape: (height, width, channels) of the input that images are resized to.
        decode: `decode(model(x), (height, width))` gives boxes [N, K, 4], as (x1, y1, x2, y2) in fractions of the
            input, and scores [N, K, classes] from 0 to 1. The task's own arrays follow them.
        task: "detect" has none. "segment" has coefficients [N, K, M] and prototypes [N, h, w, M]. "pose" has keypoints
            [N, K, P, 2], in fractions of the input, or with a confidence as a third value. "obb" has rotated boxes
            [N, K, 5], as centre and size in the input's pixels, and radians.
        letterbox: False stretches the image. The others keep its proportions and pad it: True as Darknet does,
            "centred" as Ultralytics does, and "top_left" as YOLOX does.
        pad_value: the letterbox's grey, from 0 to 1.
        bgr: the model takes blue, green and red. `mean` and `std` are then in that order too.
        align_corners: True resizes as Darknet does, and False as OpenCV and PyTorch do.
        cubic: with `align_corners=False`, resize as OpenCV's INTER_CUBIC does, instead of bilinearly.
        area: shrink an image by averaging, as OpenCV's INTER_AREA does. It is still enlarged bilinearly.
        mean: is subtracted from pixels in [0, 1]: one number, or one per channel.
        std: then divides them: one number, or one per channel.
        stretch_contrast: spread a 16-bit image's values, from its lowest to its highest, over [0, 1] first.
        nms: False for a head that predicts each object once, such as YOLO26's. No box is then suppressed.
        distance_exponent: None for plain NMS, or the exponent of DIoU NMS's distance term.
        best_class: `jdl.detect` gives a box only its best class, and not each one that is above the threshold.
        class_agnostic: in `jdl.detect`, a box suppresses those of other classes too.
        score_threshold, iou_threshold: the model's own, which `jdl.detect` then uses by default.
        pad_to_multiple: `jdl.detect` pads an image only until its sides are multiples of this, as Ultralytics does.
        background: class 0 is the background, as in an SSD, so a data set's class 0 is the model's class 1.
        loss: what `jdl.train` needs for a module of your own. `loss(model(x), boxes, labels, (height, width))` takes
            the truths of a `jdl.data.Batch`, and gives a dict of scalars whose sum is minimised. For the other tasks,
            the batch's `targets` are a fifth argument.

    Example:
        >>> def decode(raw, size):
        ...     return jdl.ops.decode_yolo(raw, [(10, 14), (23, 27)], size)
        >>> jdl.DetectorSpec(input_shape=(96, 128, 3), decode=decode).letterbox
        False
    """

    decode: Callable[[Any, tuple[int, int]], tuple[jax.Array, ...]]
    task: str = "detect"
    nms: bool = True
    distance_exponent: float | None = None
    best_class: bool = False
    class_agnostic: bool = False
    score_threshold: float | None = None
    iou_threshold: float | None = None
    pad_to_multiple: int | None = None
    background: bool = False
    loss: Callable[..., dict[str, jax.Array]] | None = None

    def __post_init__(self) -> None:
        checks.choice("DetectorSpec", "task", self.task, TASKS)


METADATA_VERSION = 2  # of the conventions in an ONNX file that jdl wrote; 1 had no task, thresholds or contrast


def conventions(spec: DetectorSpec) -> dict[str, Any]:
    """Returns the spec's fields other than its functions, as JSON holds them."""
    return {name: np.asarray(value).tolist() for name, value in vars(spec).items() if name not in ("decode", "loss")}


def same_functions(a: DetectorSpec, b: DetectorSpec) -> bool:
    return (a.decode, a.loss) == (b.decode, b.loss)


@runtime_checkable
class SparseDecoder(Protocol):
    """A `decode` that knows a cheap upper bound on each box's scores, such as its objectness."""

    def score_bounds(self, outputs: Any, /) -> jax.Array | None: ...


class ModelInfo(NamedTuple):
    """All that jdl asks of a model."""

    spec: DetectorSpec | None = None
    names: Sequence[str] | None = None  # with an SSD's background
    input_shape: tuple[int, int, int] | None = None
    why_no_detector: str | None = None  # tells the user how to get a spec
    has_file_layout: bool = False  # its outputs are laid out as in its file, so maps may be NCHW


@runtime_checkable
class Described(Protocol):
    def model_info(self) -> ModelInfo: ...


@runtime_checkable
class Detector(Protocol):
    """A user's own model needs only this attribute."""

    @property
    def detector_spec(self) -> DetectorSpec: ...
    def __call__(self, x: jax.Array, /) -> Any: ...


@runtime_checkable
class _Named(Protocol):
    class_names: Sequence[str] | None


@runtime_checkable
class _Sized(Protocol):
    input_shape: tuple[int, int, int]


def info_of(model: object) -> ModelInfo:
    """jdl's own models describe themselves. Any other may have a `detector_spec`, `class_names` and `input_shape`."""
    if isinstance(model, Described):
        return model.model_info()
    spec = model.detector_spec if isinstance(model, Detector) else None
    shape = spec.input_shape if spec else model.input_shape if isinstance(model, _Sized) else None
    return ModelInfo(spec, model.class_names if isinstance(model, _Named) else None, shape)


def require_spec(op: str, model: object) -> DetectorSpec:
    info = info_of(model)
    if info.spec is None:
        raise JdlError(
            info.why_no_detector
            or f"{op}: this model has no detection head. A module of your own needs a detector_spec"
        )
    return info.spec


def count_classes(model: Callable[[jax.Array], Any], spec: DetectorSpec) -> int:
    x = jax.ShapeDtypeStruct((1, *spec.input_shape), np.float32)

    def scores(x: jax.Array) -> jax.Array:
        copy = jax.tree.map(lambda leaf: leaf, model)  # NNX's transforms take only variables of the present trace
        return spec.decode(copy(x), spec.input_shape[:2])[1]

    return jax.eval_shape(scores, x).shape[-1] - spec.background


def normalized(x: Any, spec: InputSpec) -> Any:
    """Turns float32 RGB pixels [..., C] in [0, 1] into the model's input, in NumPy or in JAX."""
    x = x[..., ::-1] if spec.bgr else x
    if (spec.mean, spec.std) == (0, 1):
        return x
    mean, std = (np.array(each, np.float32, ndmin=x.ndim) for each in (spec.mean, spec.std))
    return (x - mean) / std
