"""Turns an image into its detections."""

import dataclasses
import io
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from jdl._base.detector import DetectorSpec, normalized
from jdl._base.errors import JdlError, ShapeError
from jdl._images.drawing import draw
from jdl._images.reading import ImageLike, read_pixels
from jdl._images.resizing import preprocess, to_image_fractions
from jdl.inference._nms import nms_on_host
from jdl.inference._predictor import Predictor

_MAX_FRACTION = 1e30  # a larger one could overflow in pixels

_Decoder = Callable[[object], tuple[jax.Array, jax.Array, jax.Array]]

_decoders: weakref.WeakKeyDictionary[Predictor, _Decoder] = weakref.WeakKeyDictionary()
_images: "weakref.WeakKeyDictionary[Detections, Callable[[], ImageLike | None]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Detections:
    """The objects in one image, best first. A box may appear once for each of several classes.

    In a notebook, a result of `detect` is displayed on its image.

    Attributes:
        xyxy: [D, 4], as (x1, y1, x2, y2) in pixels of the upright image. Boxes are not clipped to it.
        confidence: [D], the score of each box.
        class_id: [D], the class of each box.
        names: the names of all the model's classes, if it knows them.

    Example:
        >>> len(jdl.Detections(np.array([[0.0, 0.0, 4.0, 3.0]]), np.array([0.9]), np.array([2])))
        1
    """

    xyxy: np.ndarray
    confidence: np.ndarray
    class_id: np.ndarray
    names: Sequence[str] | None = dataclasses.field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.confidence)

    def _repr_png_(self) -> bytes | None:
        image = _images[self]() if self in _images else None
        if image is None:
            return None
        drawn = draw(image, self)
        file = io.BytesIO()
        drawn.thumbnail((1024, 1024))
        drawn.save(file, "PNG")
        return file.getvalue()


def _remember(found: Detections, image: ImageLike) -> None:
    """Outside a notebook, detections do not keep pixels alive: a list of them would hold a whole video."""
    in_notebook = "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None
    if in_notebook or isinstance(image, str | os.PathLike):
        _images[found] = lambda: image
    elif isinstance(image, np.ndarray | Image.Image):
        _images[found] = weakref.ref(image)


def detect(
    predictor: Predictor,
    image: ImageLike,
    *,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
    stretch_contrast: bool = False,
) -> Detections:
    """Finds the objects in an image: resizes it, runs the network, decodes, and applies per-class NMS.

    Every box and class with a score above `score_threshold` takes part; there is no other floor and no cap.

    Args:
        predictor: a detector that `jdl.for_inference` has compiled.
        image: a path, a PIL image, or an array [H, W] or [H, W, C] of uint8, uint16 or floats in [0, 1].
        score_threshold: keep only the boxes with a higher score than this, from 0 to 1.
        iou_threshold: drop a box that overlaps a better one of its class by more than this, from 0 to 1. It does not
            apply to a detector that needs no NMS.
        stretch_contrast: spread the values of a 16-bit image, from its lowest to its highest, over [0, 1].

    Example:
        >>> predictor = jdl.for_inference(jdl.pretrained("demo"))
        >>> found = jdl.detect(predictor, jdl.demo.scene(3).image)
        >>> sorted(found.names[each] for each in found.class_id)
        ['square', 'triangle', 'triangle']
    """
    spec = spec_of(predictor)
    for name, value in (("score_threshold", score_threshold), ("iou_threshold", iou_threshold)):
        if not 0 <= value <= 1:
            raise JdlError(f"detect: {name} must be from 0 to 1, not {value}")
    pixels = read_pixels(image, stretch_contrast)
    found = candidates(predictor, network_input(pixels, spec), pixels.shape[:2]).select(score_threshold, iou_threshold)
    found = dataclasses.replace(found, xyxy=found.xyxy * np.array(pixels.shape[1::-1] * 2, np.float32))
    _remember(found, pixels if stretch_contrast else image)
    return found


def network_input(pixels: np.ndarray, spec: DetectorSpec) -> np.ndarray:
    """Resizes and normalises an image's `pixels` as the detector's `spec` says."""
    x = preprocess(
        pixels,
        spec.input_shape,
        letterbox=spec.letterbox,
        pad_value=spec.pad_value,
        align_corners=spec.align_corners,
        cubic=spec.cubic,
    )
    return normalized(x, spec)


class Candidates(NamedTuple):
    """One image's boxes [K, 4], in fractions of it, and scores [K, classes], before any threshold."""

    boxes: np.ndarray
    scores: np.ndarray
    spec: DetectorSpec
    names: Sequence[str] | None

    def select(self, score_threshold: float, iou_threshold: float) -> Detections:
        """Applies NMS. The boxes stay in fractions."""
        threshold = iou_threshold if self.spec.nms else np.inf
        with np.errstate(invalid="ignore", over="ignore"):
            index, class_id = nms_on_host(
                self.boxes, self.scores, score_threshold, threshold, self.spec.distance_exponent
            )
        if not (np.abs(self.boxes[index]) < _MAX_FRACTION).all():
            raise NotFiniteError
        return Detections(self.boxes[index], self.scores[index, class_id], class_id, self.names)


class NotFiniteError(JdlError):
    def __str__(self) -> str:
        return "detect: the network gave NaN or infinity; its weights are damaged or its training diverged"


def candidates(predictor: Predictor, x: np.ndarray, size: tuple[int, ...]) -> Candidates:
    """Runs `predictor` on `x`, the `network_input` of an image whose (height, width) is `size`."""
    spec = spec_of(predictor)
    boxes, scores, has_no_nan = jax.device_get(_decoder(predictor, spec)(predictor(x[None])))
    if predictor.names is not None and len(predictor.names) != scores.shape[1]:
        hint = "; its class 0 is the background" if spec.background else ""
        raise JdlError(
            f"detect: there are {len(predictor.names)} names, but the model has {scores.shape[1]} classes{hint}"
        )
    if not has_no_nan:
        raise NotFiniteError
    boxes = to_image_fractions(boxes, size, spec.input_shape[:2], spec.letterbox)
    return Candidates(boxes, scores, spec, predictor.names)


def spec_of(predictor: Predictor) -> DetectorSpec:
    """Returns the predictor's `detector_spec`, or raises an error that says how to get one."""
    if not isinstance(predictor, Predictor):
        raise JdlError(f"detect: takes jdl.for_inference(model), not a {type(predictor).__name__}")
    if predictor.detector_spec is None:
        raise JdlError(
            getattr(predictor, "why_no_detector", None)
            or "detect: this model has no detection head. For a module of your own, pass for_inference a detector_spec"
        )
    return predictor.detector_spec


def _decoder(predictor: Predictor, spec: DetectorSpec) -> _Decoder:
    def decode(outputs: object) -> tuple[jax.Array, jax.Array, jax.Array]:
        boxes, scores = spec.decode(outputs, spec.input_shape[:2])
        if scores.ndim != 3 or boxes.shape != (1, scores.shape[1], 4):
            raise ShapeError(
                f"detect: decode must return boxes [N, K, 4] and scores [N, K, classes], "
                f"not {list(boxes.shape)} and {list(scores.shape)}"
            )
        has_no_nan = ~jnp.isnan(scores).any()
        return boxes[0].astype(jnp.float32), scores[0].astype(jnp.float32), has_no_nan

    if predictor not in _decoders:
        _decoders[predictor] = jax.jit(decode)
    return _decoders[predictor]
