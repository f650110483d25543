"""Draws detections on their image."""

import colorsys
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from PIL import Image, ImageDraw

from jdl._base.errors import DataError
from jdl._images import fonts
from jdl._images.reading import ImageLike, as_bytes, read_pixels


class Boxes(Protocol):
    """What `draw` reads of a `jdl.Detections`."""

    @property
    def xyxy(self) -> np.ndarray: ...
    @property
    def confidence(self) -> np.ndarray: ...
    @property
    def class_id(self) -> np.ndarray: ...
    @property
    def names(self) -> Sequence[str] | None: ...
    def __len__(self) -> int: ...


def draw(
    image: ImageLike, detections: Boxes, names: Sequence[str] | None = None, *, stretch_contrast: bool = False
) -> Image.Image:
    """Returns an upright RGB copy of the image with a labelled box for each detection.

    Names in any script are drawn with the installed fonts. One that no font has is drawn as its class's number, and a
    warning says which font to install.

    Args:
        image: a path, a PIL image or an array.
        detections: what `jdl.detect` found in it.
        names: the class names; by default the detections' own, or else their numbers.
        stretch_contrast: spread a 16-bit image's values, from its lowest to its highest, over the whole range.

    Example:
        >>> found = jdl.Detections(np.array([[20.0, 30.0, 90.0, 70.0]]), np.array([0.9]), np.array([0]))
        >>> jdl.draw(np.zeros((96, 128), np.uint8), found, ["cat"]).size
        (128, 96)
    """
    if not hasattr(detections, "xyxy"):
        raise DataError(f"draw: takes an image and then its detections, not a {type(detections).__name__}")
    names = detections.names if names is None else names
    if names is not None and len(detections) and detections.class_id.max() >= len(names):
        raise DataError(f"draw: class {detections.class_id.max()} has no name among the {len(names)} given")
    canvas = Image.fromarray(as_bytes(read_pixels(image, stretch_contrast), 3))
    classes = detections.class_id.tolist()
    shown = {each: each if names is None else fonts.legible(str(names[each]), each) for each in set(classes)}
    labels = [f"{shown[each]} {score:.2f}" for each, score in zip(classes, detections.confidence, strict=True)]
    draw_boxes(canvas, detections.xyxy, labels, list(map(class_colour, classes)))
    return canvas


def draw_boxes(canvas: Image.Image, xyxy: np.ndarray, labels: Sequence[str], colours: Sequence[fonts.Colour]) -> None:
    """Draws boxes in pixels. Where they crowd, the first ones lie on top and keep their labels."""
    pen = ImageDraw.Draw(canvas)
    scale = max(canvas.size) / 640
    corners = np.nan_to_num(xyxy).clip(0, np.tile(canvas.size, 2) - 1).round().astype(int)
    rows = list(zip(corners.tolist(), labels, colours, strict=True))
    for (x1, y1, x2, y2), _, colour in reversed(rows):
        box = (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))
        pen.rectangle(box, outline=colour, width=max(1, round(2 * scale)))
    size = max(10, round(13 * scale))
    tags = list[tuple[float, ...]]()
    for (x, y, _, _), label, colour in rows:
        width, height = fonts.extent(label, size)
        width += 4
        height += 2
        left = max(0, min(x, canvas.width - width))
        # Above the box, or else down its side, wherever no earlier box has its label.
        tops = [y + line * (height + 1) for line in range(-1 if y > height else 0, 4)]
        places = ((left, top, left + width, top + height) for top in tops)
        if label and (tag := next((place for place in places if not any(_overlap(place, t) for t in tags)), None)):
            tags.append(tag)
            pen.rectangle(tag, fill=colour)
            fonts.write(pen, (tag[0] + 2, tag[1]), label, size, "black")


def _overlap(a: Sequence[float], b: Sequence[float]) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def class_colour(class_id: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep neighbouring classes far apart in hue."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.33 + class_id * 0.618034) % 1, 0.6, 1))
