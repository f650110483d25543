"""Rotated boxes. An object's shape is its centre, size and angle. A label keeps its four corners."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from jdl._backend.overlaps import intersection_and_union
from jdl._backend.rotated import bounds_of, corners_of, fit_rectangle, rotated_iou
from jdl._base.errors import DataError
from jdl._images.drawing import Colour, draw_labels, line_width
from jdl._images.resizing import Framing, Size
from jdl._tasks.nms import greedy
from jdl._tasks.task import Box, Instances, Pair, Task, extent, short

_UNIFORM = 0.01  # A letterbox's two scales differ by less than this, through rounding.


class RotatedBatch(NamedTuple):
    images: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    xywhr: np.ndarray


class RotatedBoxes(Task):
    name = "obb"
    noun = "rotated boxes"
    example_field = "corners"
    result_field = "xywhr"
    batch = RotatedBatch
    extras = ", and rotated boxes [N, K, 5]"
    overlap_name = "rotated IoU"
    coco_type = None
    may_stick_out = True

    def fits(self, extras: Sequence[tuple[int, ...]]) -> bool:
        return list(extras) == [(5,)]

    def suppress(
        self,
        boxes: np.ndarray,
        shapes: np.ndarray,
        index: np.ndarray,
        group: np.ndarray,
        threshold: float,
        exponent: float | None,
    ) -> np.ndarray:
        rotated = shapes.astype(float)
        return greedy(bounds_of(rotated), index, group, lambda a, b: _iou_above(rotated[a], rotated[b], threshold) > 0)

    def decoded(self, found: Instances, shared: Sequence[np.ndarray], view: Framing) -> Instances:
        origin, end = view.to_fractions(np.array([[0, 0], [1, 1]], np.float32)) * view.image[::-1]
        xywhr = self.moved(found.shapes, (end - origin) / view.canvas[::-1], origin).astype(np.float32)
        return found.replace(boxes=bounds_of(xywhr), shapes=xywhr)

    def joined(self, pieces: Instances) -> Instances:
        xywhr = fit_rectangle(corners_of(pieces.shapes).reshape(1, -1, 2))
        return pieces.take(slice(1)).replace(boxes=bounds_of(xywhr), shapes=xywhr)

    def shared_and_united(self, one: Instances, others: Instances) -> tuple[np.ndarray, np.ndarray]:
        [iou] = self.overlaps(one, others, (0, 0))
        united = (one.shapes[:, 2:4].prod(1) + others.shapes[:, 2:4].prod(1)) / (1 + iou)
        return iou * united, united

    def moved(self, shapes: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """An unequal stretch makes a parallelogram, around which the box is fitted again."""
        if abs(abs(scale[0] / scale[1]) - 1) > _UNIFORM:
            return fit_rectangle(corners_of(shapes.astype(float)) * scale + offset)
        sizes = shapes[:, 2:4] * np.sqrt(abs(scale.prod()))
        return np.c_[shapes[:, :2] * scale + offset, sizes, shapes[:, 4] * np.sign(scale.prod())]

    def in_view(self, objects: Instances, size: Size) -> Instances:
        """A box that is cut keeps its angle, and shrinks around the part that is left."""
        xywhr = objects.shapes.copy()
        boxes = bounds_of(xywhr)
        for at in np.flatnonzero((boxes != boxes.clip(0, size[::-1] * 2)).any(1)):
            points = _clipped(corners_of(xywhr[at]), size)
            cos, sin = np.cos(xywhr[at, 4]), np.sin(xywhr[at, 4])
            axes = np.array([[cos, sin], [-sin, cos]])
            low, high = np.reshape(extent(points @ axes.T) if len(points) else [0] * 4, (2, 2))
            xywhr[at, :4] = *((low + high) / 2 @ axes), *(high - low)
            boxes[at] = extent(points) if min(high - low) >= 1 else 0
        return objects.replace(boxes=boxes, shapes=xywhr)

    def targets(self, objects: Instances, size: Size) -> np.ndarray:
        return fit_rectangle(corners_of(objects.shapes)).astype(np.float32)  # in the range of angles that heads give

    def overlaps(self, found: Instances, truths: Instances, size: Size) -> np.ndarray:
        ours, theirs = np.broadcast_arrays(found.shapes.astype(float)[:, None], truths.shapes[None])
        return _iou_above(ours.reshape(-1, 5), theirs.reshape(-1, 5), 0).reshape(len(found), len(truths))

    def draw(self, canvas: Image.Image, objects: Instances, labels: Sequence[str], colours: Sequence[Colour]) -> None:
        pen = ImageDraw.Draw(canvas)
        limit = 8 * max(canvas.size)
        corners = np.nan_to_num(corners_of(objects.shapes)).clip(-limit, limit)
        for points, colour in zip(corners[::-1], colours[::-1], strict=True):
            pen.line(points[[0, 1, 2, 3, 0, 1]].ravel().tolist(), colour, line_width(canvas), joint="curve")
        draw_labels(canvas, corners[np.arange(len(corners)), corners[..., 1].argmin(1)], labels, colours)

    def from_line(self, values: Sequence[float]) -> tuple[Box, Any]:
        if len(values) != 8:
            raise DataError("a rotated box needs `class x1 y1 x2 y2 x3 y3 x4 y4`")
        points = np.reshape(values, (4, 2))
        return extent(points), points

    def from_coco(self, entry: Mapping[str, Any], corners: np.ndarray, size: Pair) -> Any:
        """Tools write the corners as a segmentation, or else, as CVAT does, a rotation."""
        attributes = entry.get("attributes")
        if not entry.get("segmentation") and "rotation" in (attributes if isinstance(attributes, dict) else entry):
            return corners / size
        try:
            [points] = np.array(entry["segmentation"], float).reshape(1, -1, 2)
        except (KeyError, ValueError, TypeError):
            points = np.zeros((0, 2))
        if len(points) != 4 and not (len(points) == 5 and (points[0] == points[4]).all()):
            raise DataError("a rotated box needs a segmentation of four corners, or a rotation")
        return self.checked([points[:4] / size])[0]

    def checked(self, shapes: Any) -> Any:
        if any(np.shape(each) != (4, 2) for each in shapes) or not (np.abs(np.array(shapes, float) - 0.5) < 3).all():
            raise DataError("corners must be [T, 4, 2], each an (x, y) near the image")
        corners = np.array(shapes, float).reshape(-1, 4, 2)
        if (np.linalg.matrix_rank(corners - corners[:, :1], 1e-9) < 2).any():
            raise DataError("the corners of a rotated box lie on one line")
        return corners

    def from_example(self, shapes: Any, size: Size) -> np.ndarray:
        return fit_rectangle(np.reshape(shapes, (-1, 4, 2)) * np.array(size[::-1], float))

    def to_lines(self, found: Instances, size: Size) -> list[np.ndarray]:
        """Other trainers refuse a corner far outside the image, and clipping one would change the angle."""
        return list((corners_of(self.in_view(found, size).shapes) / size[::-1]).reshape(-1, 8))

    def to_coco(self, shape: Any, size: Size) -> dict[str, Any]:
        return {"segmentation": [short(corners_of(shape).ravel())]}


def _iou_above(a: np.ndarray, b: np.ndarray, floor: float) -> np.ndarray:
    """The IoU of pairs, or 0 if it is no more than `floor`. Their upright bounds rule out most pairs cheaply."""
    areas = a[:, 2] * a[:, 3], b[:, 2] * b[:, 3]
    most = np.minimum.reduce([intersection_and_union(bounds_of(a), bounds_of(b))[0], *areas])
    possible = most > floor * (sum(areas) - most)
    result = np.zeros(len(a))
    result[possible] = rotated_iou(a[possible], b[possible])
    return np.where(result > floor, result, 0)


def _clipped(polygon: np.ndarray, size: Size) -> np.ndarray:
    """Returns the part of a convex polygon that is inside an image."""
    for axis, sign, edge in ((0, 1, 0), (1, 1, 0), (0, -1, size[1]), (1, -1, size[0])):
        points = []
        for start, end in zip(polygon, np.roll(polygon, -1, 0), strict=True):
            before, after = sign * (start[axis] - edge), sign * (end[axis] - edge)
            points += [start] * bool(before >= 0)
            points += [start + (end - start) * before / (before - after)] if before * after < 0 else []
        polygon = np.reshape(points, (-1, 2))
    return polygon
