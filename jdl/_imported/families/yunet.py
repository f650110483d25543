"""YuNet, from 2023 on, as libfacedetection and OpenCV's zoo publish it."""

import dataclasses

import jax.numpy as jnp

from jdl._imported.columns import Decoded, Levels, Outputs, corners_in_fractions, expect_only, landmarks, levels
from jdl._imported.evidence import Evidence, Size
from jdl._imported.family import BYTES, Family, Reading


@dataclasses.dataclass(frozen=True)
class YuNet:
    """Centres and landmarks are offsets from the cells' corners, and sizes are logarithms, all in strides."""

    scores: Levels
    objectness: Levels
    codes: Levels
    points: Levels

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        cells, strides = self.codes.cells(size)
        codes = self.codes(outputs, size)
        boxes = corners_in_fractions(cells + codes[..., :2] * strides, jnp.exp(codes[..., 2:]) * strides, size)
        scores = self.scores(outputs, size) * self.objectness(outputs, size)
        return boxes, scores, landmarks(self.points(outputs, size), cells, strides, size)


def read(evidence: Evidence) -> Reading:
    parts = levels(evidence, "s"), levels(evidence, "s", 1), levels(evidence, "llll"), levels(evidence, "(?:ll){4,}")
    expect_only(evidence, *parts)
    return Reading(YuNet(*parts), names=("face",))


FAMILY = Family(
    read,
    "two scores [1, cells, 1], codes [1, cells, 4] and landmarks [1, cells, 10] for each stride",
    {"task": "pose", "letterbox": "top_left", "pad_value": 0.0, "bgr": True, **BYTES},
)
