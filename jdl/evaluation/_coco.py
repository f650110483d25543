"""COCO's protocol, computed by faster-coco-eval."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jdl._base.errors import JdlError
from jdl._base.extras import require
from jdl._images.resizing import Size
from jdl._tasks import Instances, Task
from jdl.data import Example, ignored_of, objects_of

# Darknet's `detector valid` uses these for its published figures.
MIN_SCORE = 0.001
NMS_OVERLAP = 0.6


class CocoScores(NamedTuple):
    map: float
    map50: float
    map75: float
    ap: tuple[float | None, ...]
    protocol: str


def counted_by_coco(labels: np.ndarray, task: Task) -> np.ndarray:
    """Returns the indices of the best detections of each class, as an image has thousands. They come best first."""
    by_class = np.argsort(labels, kind="stable")
    classes = labels[by_class]
    return by_class[np.arange(len(labels)) - np.searchsorted(classes, classes) < task.coco_detections]


class CocoScorer:
    """Gathers the images' objects as COCO's annotations and results."""

    def __init__(self, task: Task, names: Sequence[str]) -> None:
        if task.coco_type is None:
            raise JdlError(f"COCO has no protocol for {task.noun}; leave out --coco (coco=True)")
        self._library = require("faster_coco_eval", "train")
        self._task = task
        self._categories = [{"id": index, "name": name} for index, name in enumerate(names, 1)]
        self._images: list[dict[str, Any]] = []
        self._truths: list[dict[str, Any]] = []
        self._results: list[dict[str, Any]] = []

    def add(self, example: Example, found: Instances, size: Size) -> None:
        self._images.append({"id": len(self._images) + 1, "height": size[0], "width": size[1]})
        self._truths += self._entries(objects_of(example, self._task, size), size, is_crowd=False)
        self._truths += self._entries(ignored_of(example, self._task, size), size, is_crowd=True)
        self._results += self._entries(found.replace(boxes=found.boxes.clip(0, size[::-1] * 2)), size, is_crowd=False)

    def _entries(self, objects: Instances, size: Size, is_crowd: bool) -> list[dict[str, Any]]:
        task = objects.task
        entries = []
        for at, area in enumerate(task.areas(objects).tolist()):
            x1, y1, x2, y2 = objects.boxes[at].tolist()
            entry: dict[str, Any] = {
                "image_id": len(self._images),
                "category_id": int(objects.labels[at]) + 1,
                "iscrowd": int(is_crowd),
            }
            entry |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": area, "score": float(objects.scores[at])}
            has_shape = task.name == self._task.name
            entries.append(
                entry | (task.to_coco(objects.shapes[at], size) if has_shape else self._task.coco_stand_in(entry))
            )
        return entries

    def scores(self) -> CocoScores:
        def collection(entries: list[dict[str, Any]]) -> Any:
            annotations = [entry | {"id": index} for index, entry in enumerate(entries, 1)]
            content = {"images": self._images, "categories": self._categories, "annotations": annotations}
            return self._library.COCO(content, print_function=_silent)

        task = self._task
        sides = collection(self._truths), collection(self._results)
        evaluator = self._library.COCOeval_faster(*sides, task.coco_type, print_function=_silent, **task.coco_options())
        evaluator.params.maxDets = [task.coco_detections]
        evaluator.evaluate()
        evaluator.accumulate()
        precision = evaluator.eval["precision"][..., 0, -1].mean(1)  # [IoU, class], over objects of any size
        by_overlap = precision[:, precision[0] >= 0].mean(1)
        by_class = tuple(float(each) if each >= 0 else None for each in precision.mean(0))
        protocol = (
            f"COCO's protocol: {task.overlap_name} 0.50 to 0.95, 101 recalls, the best {task.coco_detections} "
            f"detections of each class in an image, classes without objects left out, scores above {MIN_SCORE}, "
            f"NMS at {NMS_OVERLAP}, boxes clipped"
        )
        return CocoScores(float(by_overlap.mean()), float(by_overlap[0]), float(by_overlap[5]), by_class, protocol)


def _silent(*_: object) -> None:
    pass
