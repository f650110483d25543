"""The head of Generalized Focal Loss, which NanoDet and PicoDet share."""

import dataclasses

from jdl import ops
from jdl._imported.columns import Decoded, Levels, Outputs, expect_only, in_fractions, levels
from jdl._imported.evidence import Evidence, Size, expect


@dataclasses.dataclass(frozen=True)
class Distributions:
    """Scores, and for each side of a box the logits of its distance in strides."""

    scores: Levels
    logits: Levels
    offset: float  # where in its cell the distances start

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        cells, strides = self.logits.cells(size)
        distances = ops.decode_distribution(self.logits(outputs, size)) * strides
        boxes = ops.distances_to_boxes(distances, (cells + self.offset * strides)[0])
        return in_fractions(boxes, size).clip(0, 1), self.scores(outputs, size)


def distributions(evidence: Evidence, score_kinds: str, logit_kinds: str, offset: float = 0.5) -> Distributions:
    scores, logits = levels(evidence, score_kinds), levels(evidence, logit_kinds)
    expect_only(evidence, scores, logits)
    expect(logits.count % 4 == 0 and logits.count >= 8 and {level.anchors for level in logits.grid} == {1})
    return Distributions(scores, logits, offset)
