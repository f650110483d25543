"""An image's boxes and classes before NMS."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jdl._base.detector import DetectorSpec
from jdl._base.errors import JdlError
from jdl.inference._detections import Detections
from jdl.inference._nms import nms_on_host

_MAX_FRACTION = 1e30  # a larger one could overflow in pixels


class NotFiniteError(JdlError):
    def __str__(self) -> str:
        return "detect: the network gave NaN or infinity; its weights are damaged or its training diverged"


class Candidates(NamedTuple):
    """Each candidate is a row of `boxes`, in fractions of the image, with a class and a score."""

    boxes: np.ndarray
    row: np.ndarray
    class_id: np.ndarray
    score: np.ndarray
    spec: DetectorSpec
    names: Sequence[str] | None

    @classmethod
    def above(
        cls, floor: float, boxes: np.ndarray, scores: np.ndarray, spec: DetectorSpec, names: Sequence[str] | None
    ) -> "Candidates":
        """Takes boxes [K, 4] and scores [K, classes]."""
        passed = np.flatnonzero(scores > floor)
        index, class_id = np.divmod(passed, scores.shape[1])
        is_new = np.ones(len(index), bool)
        is_new[1:] = index[1:] > index[:-1]
        return cls(boxes[index[is_new]], np.cumsum(is_new) - 1, class_id, scores.ravel()[passed], spec, names)

    def where(self, chosen: np.ndarray) -> "Candidates":
        """Takes a mask or indices."""
        return self._replace(row=self.row[chosen], class_id=self.class_id[chosen], score=self.score[chosen])

    def select(
        self, score_threshold: float | np.ndarray, iou_threshold: float, across_classes: bool = False
    ) -> Detections:
        """Applies one threshold, or one for each class, and then NMS. The boxes stay in fractions."""
        least = score_threshold[self.class_id] if isinstance(score_threshold, np.ndarray) else score_threshold
        found = self.where(self.score > least)
        found = found.where(np.lexsort((found.row, found.class_id, -found.score)))
        if not (np.abs(self.boxes) < _MAX_FRACTION).all(1)[found.row].all():
            raise NotFiniteError
        if self.spec.nms or across_classes:
            group = np.zeros_like(found.class_id) if across_classes else found.class_id
            found = found.where(nms_on_host(self.boxes, found.row, group, iou_threshold, self.spec.distance_exponent))
        return Detections(self.boxes[found.row], found.score, found.class_id, self.names)
