"""An image's boxes and classes before NMS."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jdl._base.detector import DetectorSpec
from jdl._base.errors import NotFiniteError
from jdl._images.resizing import Framing
from jdl._tasks import Instances, no_shapes, task_named

_MAX_FRACTION = 1e30  # a larger one could overflow in pixels


class Candidates(NamedTuple):
    """Each candidate is a row of `boxes` and of `shapes`, with a class and a score."""

    boxes: np.ndarray  # in fractions of the image
    shapes: np.ndarray  # as the decoder gave them
    shared: Sequence[np.ndarray]  # the decoder's further arrays, such as prototypes
    row: np.ndarray
    class_id: np.ndarray
    score: np.ndarray
    spec: DetectorSpec
    view: Framing

    @classmethod
    def above(cls, floor: float, decoded: Sequence[np.ndarray], spec: DetectorSpec, view: Framing) -> "Candidates":
        """Takes one image's boxes [K, 4], scores [K, classes], and the arrays of its task."""
        boxes, scores, *extras = decoded
        passed = np.flatnonzero(scores > floor)
        index, class_id = np.divmod(passed, scores.shape[1])
        is_new = np.ones(len(index), bool)
        is_new[1:] = index[1:] > index[:-1]
        rows = index[is_new]
        shapes = extras[0][rows] if extras else no_shapes(len(rows))
        boxes = view.to_fractions(boxes[rows])
        return cls(boxes, shapes, extras[1:], np.cumsum(is_new) - 1, class_id, scores.ravel()[passed], spec, view)

    def where(self, chosen: np.ndarray) -> "Candidates":
        """Takes a mask or indices."""
        return self._replace(row=self.row[chosen], class_id=self.class_id[chosen], score=self.score[chosen])

    def best_classes(self) -> "Candidates":
        order = np.argsort(-self.score, kind="stable")
        return self.where(order[np.unique(self.row[order], return_index=True)[1]])

    def select(
        self, score_threshold: float | np.ndarray, iou_threshold: float, across_classes: bool = False
    ) -> "Candidates":
        """Applies one threshold, or one for each class, and then NMS. The best come first."""
        least = score_threshold[self.class_id] if isinstance(score_threshold, np.ndarray) else score_threshold
        order = np.flatnonzero(self.score > least)
        order = order[np.lexsort((self.row[order], self.class_id[order], -self.score[order]))]
        row = self.row[order]
        if not (np.abs(self.boxes[row]) < _MAX_FRACTION).all() or not np.isfinite(self.shapes[row]).all():
            raise NotFiniteError
        if self.spec.nms or across_classes:
            group = np.zeros_like(row) if across_classes else self.class_id[order]
            rule = iou_threshold, self.spec.distance_exponent
            order = order[task_named(self.spec.task).suppress(self.boxes, self.shapes, row, group, *rule)]
        return self.where(order)

    def in_pixels(self) -> Instances:
        task = task_named(self.spec.task)
        boxes = self.boxes[self.row] * np.array(self.view.image[::-1] * 2, np.float32)
        found = Instances(task, boxes, self.class_id, self.score, self.shapes[self.row])
        return task.decoded(found, self.shared, self.view)
