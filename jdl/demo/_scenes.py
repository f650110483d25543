"""Draws coloured shapes on a cluttered ground, and knows where it put them."""

import colorsys
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from jdl._backend.rotated import corners_of, fit_rectangle
from jdl._base import checks
from jdl._tasks import ALL
from jdl.data import Example, Skeleton

NAMES = ("circle", "square", "triangle")
SKELETON = Skeleton(4, has_visibility=False, flip=(2, 1, 0, 3))

_WIDTH = 512
_HEIGHT = 384
_SMOOTHING = 2  # scenes are drawn this much larger, and then reduced


def scene(seed: int, task: str = "detect") -> Example:
    """Returns an image [384, 512, 3] of one to eight shapes, with their boxes and their indices in `NAMES`.

    The model named "demo" has seen only seeds from 1,000,000 up.

    Args:
        seed: chooses the scene.
        task: "segment" adds each shape's outline, and "obb" the corners of the least rotated box around it. "pose" adds
            four keypoints: its leftmost, topmost, rightmost and lowest point, which are a polygon's corners.

    Example:
        >>> example = jdl.demo.scene(0)
        >>> example.image.shape, example.boxes.shape[1]
        ((384, 512, 3), 4)
    """
    checks.choice("demo.scene", "task", task, ALL)
    random = np.random.default_rng(seed)
    size = np.array([_WIDTH, _HEIGHT]) * _SMOOTHING
    ground = random.integers(20, 110, 3) + random.integers(0, 50, (3, 4, 3))
    image = Image.fromarray(ground.astype(np.uint8)).resize(tuple(size), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    for _ in range(12):
        pen.line((random.random((2, 2)) * size).ravel().tolist(), _colour(random, 0.3), int(random.integers(2, 9)))

    discs = list[tuple[np.ndarray, float]]()
    boxes = []
    labels = []
    outlines = []
    for _ in range(random.integers(4, 9)):
        radius = random.uniform(26, 75) * _SMOOTHING
        centre = random.uniform(radius, size - radius)
        label = int(random.integers(len(NAMES)))
        if any(np.linalg.norm(centre - other) < 0.85 * (radius + reach) for other, reach in discs):
            continue
        corners = (64, 4, 3)[label]
        angles = random.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
        outline = centre + radius * (0.8 if label == 0 else 1) * np.stack([np.cos(angles), np.sin(angles)], 1)
        pen.polygon(outline.ravel().tolist(), _colour(random, 0.75))
        discs.append((centre, radius))
        boxes.append(np.concatenate([outline.min(0) / size, outline.max(0) / size]))
        labels.append(label)
        outlines.append(outline)
    shapes: dict[str, Any] = {}
    if task != "detect":
        shape_of = {"pose": _extreme_points, "obb": _rotated_box}.get(task, np.asarray)
        shapes[ALL[task].example_field] = [shape_of(outline) / size for outline in outlines]
    pixels = np.asarray(image.reduce(_SMOOTHING))
    return Example(pixels, np.array(boxes, np.float32), np.array(labels, np.int32), **shapes)


def _extreme_points(outline: np.ndarray) -> np.ndarray:
    return outline[[*outline.argmin(0), *outline.argmax(0)]]


def _rotated_box(outline: np.ndarray) -> np.ndarray:
    """A circle's box is upright."""
    if len(outline) > 4:
        return corners_of(np.r_[outline.mean(0), np.ptp(outline, axis=0), 0])
    return corners_of(fit_rectangle(outline))


def _colour(random: np.random.Generator, least_value: float) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(
        random.random(), random.uniform(0.2, 0.8), random.uniform(least_value, least_value + 0.25)
    )
    return tuple(round(255 * part) for part in rgb)
