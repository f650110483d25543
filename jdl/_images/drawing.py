"""Draws detections on their image."""

import colorsys
import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jdl._base.errors import DataError
from jdl._images.reading import ImageLike, as_bytes, read_pixels

# Pillow's own font has few letters beyond ASCII, so one of the system's is tried first.
_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "Arial Unicode.ttf", "arial.ttf")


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
    pen = ImageDraw.Draw(canvas)
    scale = max(canvas.size) / 640
    corners = np.nan_to_num(detections.xyxy).clip(0, np.tile(canvas.size, 2) - 1).round().astype(int)
    rows = list(zip(corners.tolist(), detections.class_id.tolist(), detections.confidence, strict=True))
    for (x1, y1, x2, y2), class_id, _ in reversed(rows):  # the best ends up on top
        box = (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))
        pen.rectangle(box, outline=class_colour(class_id), width=max(1, round(2 * scale)))
    font = label_font(max(10, round(13 * scale)))
    tags = list[tuple[float, ...]]()
    for (x, y, _, _), class_id, score in rows:
        label = f"{class_id if names is None else names[class_id]} {score:.2f}"
        width = font.getlength(label) + 4
        height = font.getbbox("Ag")[3] + 2
        left = max(0, min(x, canvas.width - width))
        # Above the box, or else down its side, wherever no better detection has its label.
        tops = [y + line * (height + 1) for line in range(-1 if y > height else 0, 4)]
        places = ((left, top, left + width, top + height) for top in tops)
        if tag := next((place for place in places if not any(_overlap(place, t) for t in tags)), None):
            tags.append(tag)
            pen.rectangle(tag, fill=class_colour(class_id))
            pen.text((tag[0] + 2, tag[1]), label, fill="black", font=font)
    return canvas


def _overlap(a: Sequence[float], b: Sequence[float]) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def class_colour(class_id: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep neighbouring classes far apart in hue."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.33 + class_id * 0.618034) % 1, 0.6, 1))


@functools.cache
def label_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
