"""RetinaFace, as its PyTorch port exports it: an SSD with five landmarks."""

import dataclasses

import jax
import numpy as np

from jdl import ssd
from jdl._imported.columns import Decoded, Levels, Outputs, expect_only, find_levels, levels
from jdl._imported.evidence import Evidence, Size, expect
from jdl._imported.family import Family, Reading

_SIDES = {8: (16, 32), 16: (64, 128), 32: (256, 512)}  # of the priors at each stride


@dataclasses.dataclass(frozen=True)
class RetinaFace:
    codes: Levels
    scores: Levels
    points: Levels
    has_logits: bool

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        maps = [ssd.PriorMap([-(-side // step) for side in size], sides, step=step) for step, sides in _SIDES.items()]
        priors = ssd.prior_boxes(size, maps)
        first, second = np.split(priors[None, :, None], 2, -1)
        offsets = self.points(outputs, size).reshape(-1, len(priors), self.points.count // 2, 2)
        scores = self.scores(outputs, size)
        scores = jax.nn.softmax(scores) if self.has_logits else scores
        boxes = ssd.decode_boxes(self.codes(outputs, size), priors)
        return boxes, scores[..., 1:], (first + second) / 2 + offsets * 0.1 * (second - first)


def read(evidence: Evidence) -> Reading:
    shares = find_levels(evidence, "pp")
    codes, scores, points = levels(evidence, "llll"), shares or levels(evidence, "ll"), levels(evidence, "(?:ll){4,}")
    expect_only(evidence, codes, scores, points)
    expect(codes.grid == tuple((stride, len(sides)) for stride, sides in _SIDES.items()))
    return Reading(RetinaFace(codes, scores, points, shares is None), names=("face",))


FAMILY = Family(
    read,
    "codes [1, K, 4], scores [1, K, 2] and landmarks [1, K, 10], for two priors a cell at three strides",
    {
        "task": "pose",
        "letterbox": "top_left",
        "pad_value": 0.0,
        "bgr": True,
        "mean": (104 / 255, 117 / 255, 123 / 255),
        "std": 1 / 255,
    },
)
