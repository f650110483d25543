"""Draws boxes and their labels."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from jdl._images import fonts

Colour = fonts.Colour


def line_width(canvas: Image.Image) -> int:
    return max(1, round(max(canvas.size) / 320))


def draw_boxes(canvas: Image.Image, xyxy: np.ndarray, labels: Sequence[str], colours: Sequence[Colour]) -> None:
    """Draws boxes in pixels. Where they crowd, the first ones lie on top."""
    pen = ImageDraw.Draw(canvas)
    corners = np.sort(_on(canvas, xyxy.reshape(-1, 2, 2)), 1)
    for box, colour in zip(corners[::-1], colours[::-1], strict=True):
        pen.rectangle(box.ravel().tolist(), outline=colour, width=line_width(canvas))
    draw_labels(canvas, corners[:, 0], labels, colours)


def _on(canvas: Image.Image, points: np.ndarray) -> np.ndarray:
    return np.nan_to_num(points).clip(0, np.subtract(canvas.size, 1)).round().astype(int)


def draw_labels(canvas: Image.Image, points: np.ndarray, labels: Sequence[str], colours: Sequence[Colour]) -> None:
    """Writes each label above its point. Where they crowd, the first ones keep theirs."""
    pen = ImageDraw.Draw(canvas)
    size = max(10, round(13 * max(canvas.size) / 640))
    tags = list[tuple[float, ...]]()
    for (x, y), label, colour in zip(_on(canvas, points).tolist(), labels, colours, strict=True):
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
