"""MediaPipe's BlazeFace, for short and full range."""

import dataclasses

import jax

from jdl._imported.columns import Decoded, Levels, Outputs, corners_in_fractions, expect_only, landmarks, levels
from jdl._imported.evidence import Evidence, Size
from jdl._imported.family import Family, Reading


@dataclasses.dataclass(frozen=True)
class BlazeFace:
    """The box's centre, its size and the landmarks are in pixels, from the cells' centres."""

    logits: Levels
    codes: Levels

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        cells, strides = self.codes.cells(size)
        centres = cells + strides / 2
        codes = self.codes(outputs, size)
        boxes = corners_in_fractions(centres + codes[..., :2], codes[..., 2:4], size)
        return boxes, jax.nn.sigmoid(self.logits(outputs, size)), landmarks(codes[..., 4:], centres, 1, size)


def read(evidence: Evidence) -> Reading:
    logits, codes = levels(evidence, "l"), levels(evidence, "llll(?:ll)+")
    expect_only(evidence, logits, codes)
    return Reading(BlazeFace(logits, codes), names=("face",) if codes.count == 16 else None)


FAMILY = Family(
    read,
    "codes [1, K, 16] and logits [1, K, 1]",
    {"task": "pose", "letterbox": "centred", "pad_value": 0.0, "mean": 0.5, "std": 0.5, "iou_threshold": 0.3},
)
