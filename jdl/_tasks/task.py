"""An image's objects, and the task that says what goes with their boxes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from PIL import Image

from jdl._backend.overlaps import area, intersection_and_union, plain_iou
from jdl._images.drawing import Colour, draw_boxes
from jdl._images.resizing import Framing, Size
from jdl._tasks.nms import nms_on_host

Box = tuple[float, ...]  # (x1, y1, x2, y2)
Pair = Sequence[float] | np.ndarray  # (x, y)


@dataclasses.dataclass(frozen=True, eq=False)
class Instances:
    """Labelled or detected objects, in the pixels of their image."""

    task: "Task"
    boxes: np.ndarray  # [T, 4], as (x1, y1, x2, y2)
    labels: np.ndarray
    scores: np.ndarray
    shapes: np.ndarray  # [T, ...]: the task's masks, keypoints or rotated boxes
    areas: np.ndarray | None = None  # if the labels state them

    def __len__(self) -> int:
        return len(self.labels)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def take(self, chosen: np.ndarray | slice) -> "Instances":
        """Takes a mask, indices or a slice."""
        arrays = (self.boxes[chosen], self.labels[chosen], self.scores[chosen], self.shapes[chosen])
        return Instances(self.task, *arrays, None if self.areas is None else self.areas[chosen])

    def transform(self, scale: Pair = (1, 1), offset: Pair = (0, 0)) -> Self:
        """Moves each point p to p * scale + offset. A negative scale mirrors."""
        scale, offset = np.asarray(scale, float), np.asarray(offset, float)
        return self.replace(
            boxes=np.sort(self.boxes.reshape(-1, 2, 2) * scale + offset, 1).reshape(-1, 4),
            shapes=self.task.moved(self.shapes, scale, offset),
            areas=None if self.areas is None else self.areas * abs(scale.prod()),
        )

    def only_boxes(self) -> "Instances":
        return Instances(Task(), self.boxes, self.labels, self.scores, no_shapes(len(self)))

    @staticmethod
    def concatenate(parts: Sequence["Instances"]) -> "Instances":
        columns = zip(*((part.boxes, part.labels, part.scores, part.shapes) for part in parts), strict=True)
        return Instances(parts[0].task, *map(np.concatenate, columns))


def no_shapes(count: int) -> np.ndarray:
    return np.zeros((count, 0), np.float32)


class Task:
    """Detection with upright boxes. Another task overrides what its shapes change."""

    name: ClassVar[str] = "detect"
    noun: ClassVar[str] = "boxes"
    example_field: ClassVar[str] = ""  # holds the shapes in a jdl.data.Example
    result_field: ClassVar[str] = ""  # and in a jdl.Detections
    batch: ClassVar[Any] = None  # a NamedTuple with one field more than a Batch

    # Decoding

    extras: ClassVar[str] = ""  # what `decode` gives after boxes and scores, for messages

    def fits(self, extras: Sequence[tuple[int, ...]]) -> bool:
        """Whether `decode` gave arrays of the right shapes. These lack the batch axis, and the first also K."""
        return not extras

    def suppress(
        self,
        boxes: np.ndarray,
        shapes: np.ndarray,
        index: np.ndarray,
        group: np.ndarray,
        threshold: float,
        exponent: float | None,
    ) -> np.ndarray:
        """Says which candidates NMS keeps. Each is an `index` into the boxes and a `group`, best first."""
        return nms_on_host(boxes, index, group, threshold, exponent)

    def decoded(self, found: Instances, shared: Sequence[np.ndarray], view: Framing) -> Instances:
        """Turns the decoder's rows in `found.shapes`, and its further arrays, into shapes in the image's pixels."""
        return found

    def joined(self, pieces: Instances) -> Instances:
        """Returns the one object that several tiles saw parts of. The best piece comes first."""
        return pieces.take(slice(1)).replace(boxes=np.array([extent(pieces.boxes.reshape(-1, 2))]))

    def shared_and_united(self, one: Instances, others: Instances) -> tuple[np.ndarray, np.ndarray]:
        """Returns the areas of the intersection and the union of one object's box with each other's."""
        return intersection_and_union(one.boxes, others.boxes)

    # Geometry

    def moved(self, shapes: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> np.ndarray:
        return shapes

    def in_view(self, objects: Instances, size: Size) -> Instances:
        """Cuts off what lies outside an image of this size. An object that is out of view gets a box with no area."""
        return objects.replace(boxes=objects.boxes.clip(0, size[::-1] * 2))

    def can_mirror(self) -> bool:
        return True

    def targets(self, objects: Instances, size: Size) -> np.ndarray:
        """Returns the shapes as the loss takes them."""
        return objects.shapes

    def from_targets(self, targets: np.ndarray, size: Size) -> np.ndarray:
        return targets

    # Scoring

    overlap_name: ClassVar[str] = "IoU"
    coco_type: ClassVar[str | None] = "bbox"
    coco_detections: ClassVar[int] = 100  # of each class in an image

    def overlaps(self, found: Instances, truths: Instances, size: Size) -> np.ndarray:
        """Returns [D, T], from 0 to 1."""
        return plain_iou(found.boxes[:, None], truths.boxes[None])

    def areas(self, objects: Instances) -> np.ndarray:
        return area(objects.boxes) if objects.areas is None else objects.areas

    def is_scored(self, truths: Instances) -> np.ndarray:
        return np.ones(len(truths), bool)

    def coco_options(self) -> dict[str, Any]:
        return {}

    def coco_stand_in(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what stands for the shape of an ignored object that has only a box."""
        return {}

    # Drawing

    def draw(self, canvas: Image.Image, objects: Instances, labels: Sequence[str], colours: Sequence[Colour]) -> None:
        draw_boxes(canvas, objects.boxes, labels, colours)

    # Labels. A label's shape is in fractions of the image, in the form that an Example holds. Faults raise DataError.

    may_stick_out: ClassVar[bool] = False  # of the image, without being clipped

    def from_line(self, values: Sequence[float]) -> tuple[Box, Any]:
        """Reads the numbers after the class in a line of YOLO's format."""
        x, y, width, height = values
        return (x - width / 2, y - height / 2, x + width / 2, y + height / 2), None

    def from_coco(self, entry: Mapping[str, Any], corners: np.ndarray, size: Pair) -> Any:
        """Reads an annotation. `corners` [4, 2] are those of its box, after any rotation."""
        return None

    def checked(self, shapes: Any) -> Any:
        """Returns what an Example holds of the shapes that it was given."""
        return shapes

    def from_example(self, shapes: Any, size: Size) -> np.ndarray:
        return shapes

    def to_lines(self, found: Instances, size: Size) -> list[np.ndarray]:
        """Returns the numbers of each object's line in YOLO's format."""
        near, far = (found.boxes / (size[::-1] * 2)).clip(0, 1).reshape(-1, 2, 2).swapaxes(0, 1)
        return list(np.c_[(near + far) / 2, far - near])

    def to_coco(self, shape: Any, size: Size) -> dict[str, Any]:
        """Returns the keys of a COCO annotation or result for one shape in pixels."""
        return {}

    def to_json(self, shape: Any, size: Size) -> dict[str, Any]:
        return {self.result_field: short(shape)} if self.result_field else {}


def short(values: Any) -> Any:
    """Returns nested lists in which a float32 has its own digits and no more."""
    return np.asarray(values, np.float32).astype(str).astype(float).tolist()


def extent(points: np.ndarray) -> Box:
    return (*points.min(0).tolist(), *points.max(0).tolist())
