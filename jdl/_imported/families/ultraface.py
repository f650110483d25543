"""Ultra-Light-Fast-Generic-Face-Detector, with or without the decoding in the graph."""

import dataclasses

import jax

from jdl import ssd
from jdl._imported.columns import Columns, Decoded, Levels, Outputs, expect_only, find_levels, levels
from jdl._imported.evidence import Evidence, Size, expect
from jdl._imported.family import Family, Reading
from jdl._imported.tables import table_of, without_background

_SIDES = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}  # of the priors at each stride


@dataclasses.dataclass(frozen=True)
class Encoded:
    codes: Levels
    scores: Levels
    has_logits: bool

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        maps = [ssd.PriorMap([-(-side // stride) for side in size], sides) for stride, sides in _SIDES.items()]
        boxes = ssd.decode_boxes(self.codes(outputs, size), ssd.prior_boxes(size, maps, clip="centres_and_sizes"))
        scores = self.scores(outputs, size)
        return boxes, without_background(jax.nn.softmax(scores) if self.has_logits else scores)


def read(evidence: Evidence) -> Reading:
    expect(len(evidence.shapes) == len(evidence.sheets) == 2)
    shares = find_levels(evidence, "pp+")
    scores = shares or levels(evidence, "ll")
    names = ("background", "face") if scores.count == 2 else None
    if codes := find_levels(evidence, "llll"):
        expect_only(evidence, codes, scores)
        expect(codes.grid == tuple((stride, len(sides)) for stride, sides in _SIDES.items()))
        return Reading(Encoded(codes, scores, shares is None), names=names)
    first, boxes = evidence.sheets
    expect(shares and set(first.kinds) == {"p"} and (boxes.rows, boxes.width) == (first.rows, 4))
    return Reading(table_of(evidence, boxes, 0, Columns.of(first), has_background=True), names=names)


FAMILY = Family(
    read,
    "scores [1, K, 2] from a softmax and boxes [1, K, 4]",
    {"mean": 127 / 255, "std": 128 / 255, "background": True},
)
