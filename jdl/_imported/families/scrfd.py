"""InsightFace's SCRFD, with or without landmarks."""

import dataclasses

from jdl import ops
from jdl._imported.columns import Decoded, Levels, Outputs, expect_only, find_levels, in_fractions, landmarks, levels
from jdl._imported.evidence import Evidence, Size
from jdl._imported.family import Family, Reading


@dataclasses.dataclass(frozen=True)
class Scrfd:
    """Distances and landmarks are in strides, from the cells' corners."""

    scores: Levels
    distances: Levels
    points: Levels | None

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        cells, strides = self.scores.cells(size)
        boxes = in_fractions(ops.distances_to_boxes(self.distances(outputs, size) * strides, cells[0]), size)
        points = [landmarks(self.points(outputs, size), cells, strides, size)] if self.points else []
        return boxes, self.scores(outputs, size), *points


def read(evidence: Evidence) -> Reading:
    scores, distances, points = levels(evidence, "s"), levels(evidence, "llll"), find_levels(evidence, "(?:ll){4,}")
    expect_only(evidence, scores, distances, points)
    return Reading(Scrfd(scores, distances, points), {"task": "pose" if points else "detect"}, ("face",))


FAMILY = Family(
    read,
    "scores [K, 1], distances [K, 4] and perhaps landmarks [K, 10] for each stride",
    {"letterbox": "top_left", "pad_value": 0.0, "mean": 0.5, "std": 128 / 255},
)
