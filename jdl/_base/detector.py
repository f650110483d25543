"""What `jdl.detect` and `jdl.train` need to know about a model, beyond its forward pass."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, Protocol

import jax
import numpy as np

Letterbox = bool | Literal["centred", "top_left"]
PerChannel = float | tuple[float, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DetectorSpec:
    """How an image becomes a model's input, and how its outputs become detections.

    A model carries one as its `detector_spec` attribute. Darknet detectors have it already.

    Attributes:
        input_shape: (height, width, channels) of the input that images are resized to.
        decode: `decode(model(x), (height, width))` gives boxes [N, K, 4], as (x1, y1, x2, y2) in fractions of the
            input, and scores [N, K, classes].
        letterbox: False stretches the image. The others keep its proportions and pad it: True as Darknet does,
            "centred" as Ultralytics does, and "top_left" as YOLOX does.
        pad_value: the letterbox's grey, from 0 to 1.
        bgr: the model takes blue, green and red. `mean` and `std` are then in that order too.
        align_corners: True resizes as Darknet does, and False as OpenCV and PyTorch do.
        cubic: with `align_corners=False`, resize as OpenCV's INTER_CUBIC does, instead of bilinearly.
        mean: is subtracted from pixels in [0, 1]: one number, or one per channel.
        std: then divides them: one number, or one per channel.
        stretch_contrast: spread a 16-bit image's values, from its lowest to its highest, over [0, 1] first.
        nms: False for a head that predicts each object once, such as YOLO26's. No box is then suppressed.
        distance_exponent: None for plain NMS, or the exponent of DIoU NMS's distance term.
        background: class 0 is the background, as in an SSD, so a data set's class 0 is the model's class 1.
        loss: what `jdl.train` needs for a module of your own. `loss(model(x), boxes, labels, (height, width))` takes
            the truths of a `jdl.data.Batch`, and gives a dict of scalars whose sum is minimised.

    Example:
        >>> def decode(raw, size):
        ...     return jdl.ops.decode_yolo(raw, [(10, 14), (23, 27)], size)
        >>> jdl.DetectorSpec(input_shape=(96, 128, 3), decode=decode).letterbox
        False
    """

    input_shape: tuple[int, int, int]
    decode: Callable[[Any, tuple[int, int]], tuple[jax.Array, jax.Array]]
    letterbox: Letterbox = False
    pad_value: float = 0.5
    bgr: bool = False
    align_corners: bool = True
    cubic: bool = False
    mean: PerChannel = 0.0
    std: PerChannel = 1.0
    stretch_contrast: bool = False
    nms: bool = True
    distance_exponent: float | None = None
    background: bool = False
    loss: Callable[[Any, jax.Array, jax.Array, tuple[int, int]], dict[str, jax.Array]] | None = None


METADATA_VERSION = 2  # of the conventions in an ONNX file that jdl wrote; 1 had no stretch_contrast


def conventions(spec: DetectorSpec) -> dict[str, Any]:
    """Returns the spec's fields other than its functions, as JSON holds them."""
    values = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    return {name: np.asarray(value).tolist() for name, value in values.items() if name not in ("decode", "loss")}


def same_functions(a: DetectorSpec, b: DetectorSpec) -> bool:
    return (a.decode, a.loss) == (b.decode, b.loss)


class Detector(Protocol):
    """A model that says how it detects."""

    @property
    def detector_spec(self) -> DetectorSpec: ...
    def __call__(self, x: jax.Array, /) -> Any: ...


def count_classes(model: Callable[[jax.Array], Any], spec: DetectorSpec) -> int:
    x = jax.ShapeDtypeStruct((1, *spec.input_shape), np.float32)

    def scores(x: jax.Array) -> jax.Array:
        copy = jax.tree.map(lambda leaf: leaf, model)  # NNX's transforms take only variables of the present trace
        return spec.decode(copy(x), spec.input_shape[:2])[1]

    return jax.eval_shape(scores, x).shape[-1] - spec.background


def normalized(x: Any, spec: DetectorSpec) -> Any:
    """Turns float32 RGB pixels [..., C] in [0, 1] into the model's input, in NumPy or in JAX."""
    x = x[..., ::-1] if spec.bgr else x
    if (spec.mean, spec.std) == (0, 1):
        return x
    mean, std = (np.array(each, np.float32, ndmin=x.ndim) for each in (spec.mean, spec.std))
    return (x - mean) / std
