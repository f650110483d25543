"""What went wrong in each image at one threshold."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jdl._backend.overlaps import plain_iou
from jdl.data import Example
from jdl.evaluation._darknet import FALSE, MIN_OVERLAP, match
from jdl.inference import Detections

# An object's class and that of its detection. None stands for no object, or for no detection.
Pair = tuple[int | None, int | None]


class Outcome(NamedTuple):
    """One image's detections above the threshold, with what `match` says of each, and whether each object is missed."""

    position: int
    example: Example
    found: Detections
    matches: np.ndarray
    missed: np.ndarray

    @classmethod
    def of(cls, position: int, example: Example, found: Detections, threshold: float) -> "Outcome":
        kept = found.confidence > threshold
        found = Detections(found.xyxy[kept], found.confidence[kept], found.class_id[kept])
        matches = match(found, example)
        return cls(position, example, found, matches, ~np.isin(np.arange(len(example.labels)), matches))

    @property
    def false(self) -> np.ndarray:
        return self.matches == FALSE

    @property
    def errors(self) -> int:
        return int(self.false.sum() + self.missed.sum())

    def pairs(self) -> Iterator[Pair]:
        """The entries of the confusion matrix. Every object and every detection that counts is in exactly one.

        Hits are paired first. Then each false detection, best first, takes the missed object of another class that it
        overlaps most, if it overlaps one as a hit must.
        """
        labels = self.example.labels
        yield from ((label, label) for label in labels[~self.missed].tolist())
        free = self.missed.copy()
        for box, label in zip(self.found.xyxy[self.false], self.found.class_id[self.false].tolist(), strict=True):
            overlaps = np.where(free & (labels != label), plain_iou(box[None], self.example.boxes), 0)
            if overlaps.max(initial=0) > MIN_OVERLAP:
                free[overlaps.argmax()] = False
                yield int(labels[overlaps.argmax()]), label
            else:
                yield None, label
        yield from ((label, None) for label in labels[free].tolist())
