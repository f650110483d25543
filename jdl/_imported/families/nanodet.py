"""NanoDet, with two outputs for each stride or, from version 1.0 on, one in all, and NanoDet-Plus."""

from jdl._imported.distributions import distributions
from jdl._imported.evidence import Evidence
from jdl._imported.family import IMAGENET_BGR, Family, Reading


def read(evidence: Evidence) -> Reading:
    if len(evidence.shapes) > 1:
        return Reading(distributions(evidence, "s+", "l+"))
    # Plus has a fourth map, measures from the cells' corners, and stretches the image.
    is_plus = len(evidence.maps()) == 4
    decode = distributions(evidence, "(s+)l+", "s+(l+)", 0 if is_plus else 0.5)
    return Reading(decode, {"letterbox": False} if is_plus else {})


FAMILY = Family(
    read,
    "[1, cells, classes + 4 * bins], or its scores and logits apart for each stride",
    {"letterbox": "centred", "pad_value": 0.0, **IMAGENET_BGR},
)
