"""What went wrong in each image at one threshold."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jdl.evaluation._darknet import FALSE, Judged

# An object's class and that of its detection. None stands for no object, or for no detection.
Pair = tuple[int | None, int | None]


class Outcome(NamedTuple):
    """An image at one threshold: the matches of the detections above it, and whether each object is missed."""

    image: Judged
    matches: np.ndarray
    missed: np.ndarray

    @classmethod
    def of(cls, image: Judged, threshold: float) -> "Outcome":
        matches = image.matches[image.scores > threshold]
        return cls(image, matches, ~np.isin(np.arange(len(image.truths)), matches))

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
        labels, confusions = self.image.truths, self.image.confusions
        yield from ((label, label) for label in labels[~self.missed].tolist())
        free = self.missed.copy()
        for at in np.flatnonzero(self.false).tolist():
            label = int(self.image.labels[at])
            near = [
                (-overlap, int(truth)) for _, truth, overlap in confusions[confusions[:, 0] == at] if free[int(truth)]
            ]
            if near:
                free[truth := min(near)[1]] = False
                yield int(labels[truth]), label
            else:
                yield None, label
        yield from ((label, None) for label in labels[free].tolist())
