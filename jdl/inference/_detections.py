"""What `detect` returns, and its picture."""

import dataclasses
import functools
import io
import json
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from jdl._base.errors import DataError, ShapeError
from jdl._images import fonts
from jdl._images.drawing import class_colour
from jdl._images.reading import ImageLike, as_bytes, read_pixels
from jdl._tasks import ALL, Instances, no_shapes
from jdl._tasks.bitmaps import Bitmap
from jdl._tasks.masks import as_shapes
from jdl._tasks.task import short

# For each array: how the docs write it, its number of axes, and the lengths that the last may have.
_LAYOUTS = {"xyxy": ("[D, 4]", 2, (4,)), "keypoints": ("[D, P, 2 or 3]", 3, (2, 3)), "xywhr": ("[D, 5]", 2, (5,))}

_images: "weakref.WeakKeyDictionary[Detections, Callable[[], ImageLike | None]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Detections:
    """The objects in one image, best first. A box may appear once for each of several classes.

    Index it as an array to choose some: `found[found.confidence > 0.5]`, `found[:3]` and `found[0]` are all
    `Detections`. In a notebook, a result of `detect` is displayed on its image.

    Attributes:
        xyxy: [D, 4], as (x1, y1, x2, y2) in pixels of the upright image. Boxes are not clipped to it.
        confidence: [D], the score of each box.
        class_id: [D], the class of each box.
        names: the names of all the model's classes, if it knows them.
        mask: bool [D, H, W], or None. It is built when it is first read, so for a large image choose objects first.
        keypoints: [D, P, 2] in pixels, or [D, P, 3] with a confidence; or None. They are not clipped either.
        xywhr: [D, 5], or None: each rotated box's centre and size in pixels, and its angle in radians, clockwise on
            screen. `xyxy` then holds the upright boxes around them.
        cropped_masks: the masks as they are held, each with its `pixels` and their `left` and `top` in the image.
        image_size: (height, width), if it is known.

    Example:
        >>> found = jdl.Detections(np.array([[0.0, 0, 4, 3], [5, 5, 9, 8]]), np.array([0.9, 0.4]), np.array([2, 0]))
        >>> found[found.confidence > 0.5].to_json()
        '[{"class_id": 2, "name": "2", "score": 0.9, "box": [0.0, 0.0, 4.0, 3.0]}]'
    """

    xyxy: np.ndarray
    confidence: np.ndarray
    class_id: np.ndarray
    names: Sequence[str] | None = dataclasses.field(repr=False)
    keypoints: np.ndarray | None = dataclasses.field(repr=False)
    xywhr: np.ndarray | None = dataclasses.field(repr=False)
    cropped_masks: np.ndarray | None = dataclasses.field(repr=False)
    image_size: tuple[int, int] | None = dataclasses.field(repr=False)

    def __init__(
        self,
        xyxy: np.ndarray,
        confidence: np.ndarray,
        class_id: np.ndarray,
        names: Sequence[str] | Mapping[int, str] | None = None,
        *,
        mask: np.ndarray | None = None,
        keypoints: np.ndarray | None = None,
        xywhr: np.ndarray | None = None,
        cropped_masks: np.ndarray | None = None,
        image_size: tuple[int, int] | None = None,
    ) -> None:
        if mask is not None:
            if (mask := np.asarray(mask)).ndim != 3 or mask.dtype.kind not in "biu":
                raise ShapeError(f"Detections: mask must be bool [D, H, W], not {mask.dtype} {list(mask.shape)}")
            cropped_masks = as_shapes(Bitmap(each.astype(bool)).trimmed() for each in mask)
            image_size = mask.shape[1], mask.shape[2]
        arrays = {"xyxy": xyxy, "confidence": confidence, "class_id": class_id}
        shapes = {"keypoints": keypoints, "xywhr": xywhr, "cropped_masks": cropped_masks}
        given = {name: np.asarray(each) for name, each in (arrays | shapes).items() if each is not None}
        if len({each.shape[:1] for each in given.values()}) > 1 or len(given) > len(arrays) + 1:
            found = ", ".join(f"{name} {list(each.shape)}" for name, each in given.items())
            raise ShapeError(f"Detections: takes arrays of one length, and one of mask, keypoints and xywhr: {found}")
        for name, each in given.items():
            layout, axes, lengths = _LAYOUTS.get(name, ("[D]", 1, each.shape))
            if each.size and (each.ndim != axes or each.shape[-1] not in lengths):
                raise ShapeError(f"Detections: {name} must be {layout}, not {list(each.shape)}")
        if (labels := given["class_id"]).dtype.kind == "f":  # as in the rows of most detectors' outputs
            if (labels != labels.round()).any():
                raise DataError("Detections: class_id must hold whole numbers; it comes after confidence")
            given["class_id"] = labels.astype(int)
        if isinstance(names, Mapping):  # as Ultralytics and transformers have them
            names = [names.get(at, str(at)) for at in range(max(names, default=-1) + 1)]
        vars(self).update(shapes | given, names=names, image_size=image_size)

    @functools.cached_property
    def mask(self) -> np.ndarray | None:
        if self.cropped_masks is None or self.image_size is None:
            return None
        whole = np.zeros((len(self), *self.image_size), bool)
        for layer, cropped in zip(whole, self.cropped_masks, strict=True):
            layer[cropped.window] = cropped.pixels
        return whole

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, chosen: int | slice | Sequence[int] | np.ndarray) -> "Detections":
        indices = np.atleast_1d(np.arange(len(self))[chosen])
        result = detections_of(instances_of(self).take(indices), self.names, self.image_size)
        if self in _images:
            _images[result] = _images[self]
        return result

    def to_dicts(self) -> list[dict[str, Any]]:
        """Returns a dict for each object, as `jdl detect --json` prints them. A mask is COCO's RLE."""
        found = instances_of(self)
        rows = zip(found.labels.tolist(), short(found.scores), short(found.boxes), found.shapes, strict=True)
        return [
            {
                "class_id": label,
                "name": str(label) if self.names is None else self.names[label],
                "score": score,
                "box": box,
            }
            | found.task.to_json(shape, self.image_size or (0, 0))
            for label, score, box, shape in rows
        ]

    def to_json(self) -> str:
        """Returns `to_dicts()` as JSON."""
        return json.dumps(self.to_dicts())

    def _repr_png_(self) -> bytes | None:
        image = _images[self]() if self in _images else None
        if image is None:
            return None
        drawn = draw(image, self)
        file = io.BytesIO()
        drawn.thumbnail((1024, 1024))
        drawn.save(file, "PNG")
        return file.getvalue()


def detections_of(found: Instances, names: Sequence[str] | None, size: tuple[int, int] | None) -> Detections:
    shapes = {found.task.result_field: found.shapes} if found.task.result_field else {}
    return Detections(found.boxes, found.scores, found.labels, names, image_size=size, **shapes)


def instances_of(found: Detections) -> Instances:
    task = next((each for each in ALL.values() if vars(found).get(each.result_field) is not None), ALL["detect"])
    shapes = vars(found).get(task.result_field, no_shapes(len(found)))
    return Instances(task, found.xyxy.reshape(-1, 4), found.class_id, found.confidence, shapes)


def remember_image(found: Detections, image: ImageLike) -> None:
    """Outside a notebook, detections do not keep pixels alive: a list of them would hold a whole video."""
    in_notebook = "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None
    if in_notebook or isinstance(image, str | os.PathLike):
        _images[found] = lambda: image
    elif isinstance(image, np.ndarray | Image.Image):
        _images[found] = weakref.ref(image)


def draw(
    image: ImageLike, detections: Detections, names: Sequence[str] | None = None, *, stretch_contrast: bool = False
) -> Image.Image:
    """Returns an upright RGB copy of the image with each detection's box, label, and mask or keypoints.

    Names in any script are drawn with the installed fonts. One that no font has is drawn as its class's number, and a
    warning says which font to install.

    Args:
        image: a path, a PIL image or an RGB array. For one of OpenCV's frames, pass `frame[..., ::-1]`.
        detections: what `jdl.detect` found in it.
        names: the class names; by default the detections' own, or else their numbers.
        stretch_contrast: spread a 16-bit image's values, from its lowest to its highest, over the whole range.

    Example:
        >>> found = jdl.Detections(np.array([[20.0, 30.0, 90.0, 70.0]]), np.array([0.9]), np.array([0]))
        >>> jdl.draw(np.zeros((96, 128), np.uint8), found, ["cat"]).size
        (128, 96)
    """
    if not isinstance(detections, Detections):
        raise DataError(f"draw: takes an image and then its detections, not a {type(detections).__name__}")
    names = detections.names if names is None else names
    if names is not None and len(detections) and detections.class_id.max() >= len(names):
        raise DataError(f"draw: class {detections.class_id.max()} has no name among the {len(names)} given")
    canvas = Image.fromarray(as_bytes(read_pixels(image, stretch_contrast), 3))
    found = instances_of(detections)
    classes = found.labels.tolist()
    shown = {each: each if names is None else fonts.legible(str(names[each]), each) for each in set(classes)}
    labels = [f"{shown[each]} {score:.2f}" for each, score in zip(classes, found.scores, strict=True)]
    found.task.draw(canvas, found, labels, list(map(class_colour, classes)))
    return canvas
