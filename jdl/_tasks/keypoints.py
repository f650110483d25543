"""Keypoints. An object's shape is [P, 2], or [P, 3] with a confidence or a label's visibility."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from jdl._base.errors import DataError
from jdl._base.skeleton import Skeleton, oks_sigmas
from jdl._images.drawing import Colour, class_colour
from jdl._images.resizing import Framing, Size
from jdl._tasks.task import Box, Instances, Pair, Task, short

_FILLED = 0.53  # the share of its box that a person covers, which Ultralytics takes where labels state no area
_SEEN = 0.5  # the confidence from which a point is drawn or saved as a label
_COCO_LIMBS = [(0, 1), (0, 2), (1, 3), (2, 4), (5, 6), (5, 7), (7, 9), (6, 8), (8, 10), (5, 11), (6, 12), (11, 12)]
_COCO_LIMBS += [(11, 13), (13, 15), (12, 14), (14, 16)]


class PoseBatch(NamedTuple):
    images: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    keypoints: np.ndarray


class Pose(Task):
    name = "pose"
    noun = "keypoints"
    example_field = "keypoints"
    result_field = "keypoints"
    batch = PoseBatch
    extras = ", and keypoints [N, K, P, 2 or 3]"
    overlap_name = "OKS"
    coco_type = "keypoints"
    coco_detections = 20

    def __init__(self, skeleton: Skeleton | None = None) -> None:
        self._skeleton = skeleton  # Only labels have one.

    @property
    def skeleton(self) -> Skeleton:
        if self._skeleton is None:
            raise DataError("keypoints need a data.yaml with `kpt_shape: [POINTS, 2]` or `kpt_shape: [POINTS, 3]`")
        return self._skeleton

    def fits(self, extras: Sequence[tuple[int, ...]]) -> bool:
        return [*map(len, extras)] == [2] and extras[0][1] in (2, 3)

    def decoded(self, found: Instances, shared: Sequence[np.ndarray], view: Framing) -> Instances:
        points = found.shapes.copy()
        points[..., :2] = view.to_fractions(points[..., :2]) * np.array(view.image[::-1], np.float32)
        return found.replace(shapes=points)

    def joined(self, pieces: Instances) -> Instances:
        """Each point comes from the piece that is surest of it."""
        surest = _with_flags(pieces.shapes)[..., 2].argmax(0)
        return super().joined(pieces).replace(shapes=pieces.shapes[surest, np.arange(len(surest))][None])

    def moved(self, shapes: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> np.ndarray:
        points = shapes[:, list(self.skeleton.flip or ())] if scale.prod() < 0 else shapes
        return np.concatenate([points[..., :2] * scale + offset, points[..., 2:]], -1)

    def in_view(self, objects: Instances, size: Size) -> Instances:
        points = objects.shapes.copy()
        points[..., 2:] *= ((points[..., :2] >= 0) & (points[..., :2] <= size[::-1])).all(-1, keepdims=True)
        return super().in_view(objects, size).replace(shapes=points)

    def can_mirror(self) -> bool:
        return self.skeleton.flip is not None

    def targets(self, objects: Instances, size: Size) -> np.ndarray:
        return (objects.shapes / (*size[::-1], 1)).astype(np.float32)

    def from_targets(self, targets: np.ndarray, size: Size) -> np.ndarray:
        return targets * (*size[::-1], 1)

    def overlaps(self, found: Instances, truths: Instances, size: Size) -> np.ndarray:
        if found.shapes.shape[1] != truths.shapes.shape[1]:
            raise DataError(
                f"the labels have {truths.shapes.shape[1]} keypoints, but {found.shapes.shape[1]} are found"
            )
        squared = ((found.shapes[:, None, :, :2] - truths.shapes[None, :, :, :2]) ** 2).sum(-1)
        spread = 8 * np.square(oks_sigmas(self.skeleton)) * (self.areas(truths)[:, None] + np.spacing(1))
        is_labelled = truths.shapes[..., 2] > 0
        return (np.exp(-squared / spread) * is_labelled).sum(-1) / np.maximum(is_labelled.sum(-1), 1)

    def areas(self, objects: Instances) -> np.ndarray:
        return _FILLED * super().areas(objects) if objects.areas is None else objects.areas

    def is_scored(self, truths: Instances) -> np.ndarray:
        return truths.shapes[..., 2].max(1, initial=0) > 0

    def coco_options(self) -> dict[str, Any]:
        return {"kpt_oks_sigmas": list(oks_sigmas(self.skeleton))}

    def coco_stand_in(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        return self.to_coco(np.zeros((self.skeleton.points, 3)), (0, 0))

    def draw(self, canvas: Image.Image, objects: Instances, labels: Sequence[str], colours: Sequence[Colour]) -> None:
        """Each point has its own colour, so that a swap of two shows. Seventeen are joined as COCO's people."""
        super().draw(canvas, objects, labels, colours)
        pen = ImageDraw.Draw(canvas)
        scale = max(canvas.size) / 640
        for points, box, colour in zip(_with_flags(objects.shapes), objects.boxes, colours, strict=True):
            radius = float(np.clip(max(box[2:] - box[:2]) / 30, 1.5, max(2.5, 4 * scale)))
            is_seen = (points[:, 2] > _SEEN) & (np.abs(points[:, :2]) < 4 * max(canvas.size)).all(1)
            for limb in map(list, _COCO_LIMBS if len(points) == 17 else ()):
                if is_seen[limb].all():
                    pen.line(points[limb, :2].ravel().tolist(), colour, max(1, round(radius / 2)))
            for at in np.flatnonzero(is_seen).tolist():
                pen.circle(points[at, :2].tolist(), radius, class_colour(at + 1), "black")

    def from_line(self, values: Sequence[float]) -> tuple[Box, Any]:
        count, width = self.skeleton.points, 2 + self.skeleton.has_visibility
        if len(values) != 4 + count * width:
            raise DataError(f"expected `class cx cy w h` and {count} keypoints of {width} numbers, as kpt_shape says")
        return super().from_line(values[:4])[0], self.checked([np.reshape(values[4:], (count, width))])[0]

    def from_coco(self, entry: Mapping[str, Any], corners: np.ndarray, size: Pair) -> Any:
        try:
            points = np.array(entry["keypoints"], float).reshape(self.skeleton.points, 3)
        except (KeyError, ValueError, TypeError):
            raise DataError(f"needs keypoints: x, y and visibility for each of {self.skeleton.points} points") from None
        return self.checked([points / (*size, 1)])[0]

    def checked(self, shapes: Any) -> Any:
        if not len(shapes):
            return np.zeros((0, 0, 3))
        if len({np.shape(each) for each in shapes}) > 1 or np.shape(shapes[0])[1:] not in ((2,), (3,)):
            raise DataError("keypoints must be [T, P, 2], or [T, P, 3] with a visibility")
        points = np.array(shapes, float)
        flagged = _with_flags(points)
        if not np.isin(flagged[..., 2], (0, 1, 2)).all():
            raise DataError("a keypoint's visibility must be 0 (unlabelled), 1 (hidden) or 2 (seen)")
        if not (np.abs(flagged[flagged[..., 2] > 0, :2] - 0.5) < 2).all():
            raise DataError("a keypoint lies far outside the image; are they in the same unit as the box?")
        return np.nan_to_num(points, posinf=0, neginf=0)

    def from_example(self, shapes: Any, size: Size) -> np.ndarray:
        if not len(shapes):
            return np.zeros((0, self.skeleton.points, 3))
        if shapes.shape[2] == 2:  # With no visibility, tools write a missing point as (-1, -1), in pixels or fractions.
            shapes = np.concatenate([shapes, (shapes >= 0).any(2, keepdims=True)], 2)
        return shapes * (*size[::-1], 1)

    def to_lines(self, found: Instances, size: Size) -> list[np.ndarray]:
        points = self.in_view(found, size).shapes.astype(float)
        points[..., :2] = (points[..., :2] / size[::-1]).clip(0, 1)
        points[..., 2:] = 2 * (points[..., 2:] > _SEEN)
        return [np.r_[box, each.ravel()] for box, each in zip(super().to_lines(found, size), points, strict=True)]

    def to_coco(self, shape: Any, size: Size) -> dict[str, Any]:
        points = _with_flags(shape)
        return {"keypoints": short(points.ravel()), "num_keypoints": int(np.count_nonzero(points[:, 2]))}


def _with_flags(points: np.ndarray) -> np.ndarray:
    return points if points.shape[-1] == 3 else np.concatenate([points, np.ones_like(points[..., :1])], -1)
