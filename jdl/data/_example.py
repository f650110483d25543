"""One labelled image."""

import dataclasses
from typing import Any

import numpy as np

from jdl._base.errors import DataError
from jdl._images.reading import ImageLike
from jdl._images.resizing import Size
from jdl._tasks import ALL, Instances, Task, no_shapes
from jdl._tasks.bitmaps import RunLengths


@dataclasses.dataclass(frozen=True, eq=False)
class Example:
    """One image and its objects.

    Attributes:
        image: a path, a PIL image or an array.
        boxes: [T, 4], as (x1, y1, x2, y2) in fractions of the upright image.
        labels: [T], from 0.
        ignored: [M, 4], VOC's difficult objects and COCO's crowds. They are not trained on, and finding them is
            neither right nor wrong.
        ignored_labels: their classes, [M].
        is_crowd: [M], true for those that hold many objects, each of which may be found. By default none does.
        masks: for each object a boolean [H, W], or an outline [V, 2] in fractions, or a list of outlines.
        keypoints: [T, P, 2] in fractions, or [T, P, 3] with a visibility: 0 if unlabelled, 1 if hidden, 2 if seen.
            Without one, a point whose x and y are both negative is unlabelled.
        corners: [T, 4, 2] in fractions, of rotated boxes. An example has only one of these three.
        ignored_shapes: the masks or corners of the ignored objects. By default their boxes stand for them.
        areas: [T + M], the share of the image that each object, and then each ignored one, covers. OKS uses it, and
            by default takes 0.53 of the box.

    Example:
        >>> jdl.data.Example(np.zeros((48, 64, 3), np.uint8), [[0.1, 0.2, 0.5, 0.9]], [0]).boxes.shape
        (1, 4)
    """

    image: ImageLike
    boxes: Any
    labels: Any
    ignored: Any = ()
    ignored_labels: Any = ()
    is_crowd: Any = ()
    _: dataclasses.KW_ONLY
    masks: Any = None
    keypoints: Any = None
    corners: Any = None
    ignored_shapes: Any = None
    areas: Any = None

    def __post_init__(self) -> None:
        for boxes_name, labels_name in (("boxes", "labels"), ("ignored", "ignored_labels")):
            boxes = np.array(vars(self)[boxes_name], np.float32)
            labels = np.array(vars(self)[labels_name])
            if (boxes.size or labels.size) and (boxes.shape != (*labels.shape[:1], 4) or labels.ndim != 1):
                raise DataError(f"Example: needs {boxes_name} [T, 4] and labels [T], not {boxes.shape}, {labels.shape}")
            boxes = boxes.reshape(-1, 4)
            if not ((boxes >= 0) & (boxes <= 1)).all() or not (boxes[:, 2:] > boxes[:, :2]).all():
                raise DataError(f"Example: {boxes_name} must be (x1, y1, x2, y2) from 0 to 1, each with an area")
            if labels.size and (labels.dtype.kind not in "iu" or labels.min() < 0):
                raise DataError(f"Example: {labels_name} must be integers from 0, not {labels}")
            object.__setattr__(self, boxes_name, boxes)
            object.__setattr__(self, labels_name, labels.reshape(-1).astype(np.int32))
        is_crowd = np.array(self.is_crowd, bool) if np.size(self.is_crowd) else np.zeros(len(self.ignored), bool)
        if is_crowd.shape != self.ignored_labels.shape:
            raise DataError(
                f"Example: needs is_crowd [M] for its {len(self.ignored)} ignored boxes, not {is_crowd.shape}"
            )
        object.__setattr__(self, "is_crowd", is_crowd)
        task = own_task(self)
        for name, count in ((task.example_field, len(self.labels)), ("ignored_shapes", len(self.ignored))):
            if (shapes := vars(self).get(name)) is not None:
                if len(shapes) != count:
                    raise DataError(f"Example: has {count} such boxes, but {len(shapes)} {name}")
                object.__setattr__(self, name, task.checked(shapes))
        if self.areas is not None and np.shape(self.areas) != (count := len(self.labels) + len(self.ignored),):
            raise DataError(f"Example: needs areas for its {count} boxes, not {np.shape(self.areas)}")


def own_task(example: Example) -> Task:
    tasks = [task for task in ALL.values() if vars(example).get(task.example_field) is not None]
    if len(tasks) > 1:
        raise DataError(f"Example: takes only one of {' and '.join(task.example_field for task in tasks)}")
    return tasks[0] if tasks else ALL["detect"]


def objects_of(example: Example, task: Task, size: Size) -> Instances:
    """Returns the objects in the pixels of an image of this size."""
    objects = _instances(example.boxes, example.labels, vars(example).get(task.example_field), task, size)
    return objects.replace(areas=_areas(example, slice(len(objects)), size))


def ignored_of(example: Example, task: Task, size: Size) -> Instances:
    task = ALL["detect"] if example.ignored_shapes is None else task
    objects = _instances(example.ignored, example.ignored_labels, example.ignored_shapes, task, size)
    return objects.replace(areas=_areas(example, slice(len(example.labels), None), size))


def _areas(example: Example, part: slice, size: Size) -> np.ndarray | None:
    return None if example.areas is None else np.multiply(example.areas, size[0] * size[1])[part]


def _instances(boxes: np.ndarray, labels: np.ndarray, shapes: Any, task: Task, size: Size) -> Instances:
    shapes = task.from_example(() if shapes is None else shapes, size) if task.example_field else no_shapes(len(labels))
    return Instances(task, boxes * np.array(size[::-1] * 2, float), labels, np.ones(len(labels), np.float32), shapes)


def shape_bytes(shapes: Any) -> bytes:
    """For telling whether an example's masks, keypoints or corners have changed."""
    if isinstance(shapes, Example):
        return shape_bytes(vars(shapes).get(own_task(shapes).example_field))
    if isinstance(shapes, list | tuple):
        return b"".join(map(shape_bytes, shapes))
    return b"" if shapes is None else (shapes.counts if isinstance(shapes, RunLengths) else shapes).tobytes()
