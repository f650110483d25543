"""PaddleDetection's PicoDet, without its post-processing."""

from jdl._imported.distributions import distributions
from jdl._imported.family import IMAGENET_RGB, Family, Reading

FAMILY = Family(
    lambda evidence: Reading(distributions(evidence, "s+", "l+")),
    "scores [1, cells, classes] and logits [1, cells, 4 * bins] for each stride",
    {"cubic": True, **IMAGENET_RGB},
    deviation=(0.005, 1000),
)
