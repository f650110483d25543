"""Precision and recall at each score threshold, and the threshold with the best F1."""

from typing import NamedTuple

import numpy as np

from jdl.evaluation._darknet import MIN_SCORE


class OperatingPoint(NamedTuple):
    """How the detections with a score above `threshold` fare. It is None if no threshold gives a hit."""

    threshold: float | None
    precision: float
    recall: float
    f1: float
    hits: int
    false: int
    missed: int


class Curve(NamedTuple):
    """For each distinct score, from the highest: the counts among the detections that score at least so much."""

    scores: np.ndarray
    hits: np.ndarray
    detections: np.ndarray
    objects: int

    @classmethod
    def of(cls, rows: np.ndarray, objects: int) -> "Curve":
        """Takes rows of (class, score, 1 for a hit). No threshold parts equal scores, so they make one point."""
        rows = rows[np.argsort(-rows[:, 1])]
        last = np.flatnonzero(np.diff(rows[:, 1], append=-np.inf))
        return cls(rows[last, 1], rows[:, 2].astype(int).cumsum()[last], last + 1, objects)

    @property
    def precision(self) -> np.ndarray:
        return self.hits / self.detections

    @property
    def recall(self) -> np.ndarray:
        return self.hits / max(self.objects, 1)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.hits / (self.detections + self.objects)

    def best(self) -> OperatingPoint:
        """The point with the best F1. Of several, it is the one with the highest threshold."""
        if not self.hits.any():
            return OperatingPoint(None, 0.0, 0.0, 0.0, 0, 0, self.objects)
        at = int(self.f1.argmax())
        threshold = _between(np.append(self.scores, np.float32(MIN_SCORE))[at + 1], self.scores[at])
        precision, recall, f1 = (float(each[at]) for each in (self.precision, self.recall, self.f1))
        hits = int(self.hits[at])
        false = int(self.detections[at]) - hits
        return OperatingPoint(threshold, precision, recall, f1, hits, false, self.objects - hits)


def _between(dropped: np.float32, kept: np.float32) -> float:
    """A short decimal near the middle of two scores, so that it parts them exactly as it is printed."""
    middle = (float(dropped) + float(kept)) / 2
    decimals = (round(middle, digits) for digits in range(2, 12))
    return next((each for each in decimals if dropped < np.float32(each) < kept), float(dropped))
