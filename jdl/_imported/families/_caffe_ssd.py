"""The three inputs of Caffe's DetectionOutput layer."""

import math

from jdl import ssd
from jdl._imported.columns import Decoded, Outputs
from jdl._imported.evidence import Evidence, Size, expect
from jdl._imported.family import BYTES, Family, Reading
from jdl._imported.tables import without_background


def decode(outputs: Outputs, size: Size) -> Decoded:
    codes, probabilities, table = outputs
    priors, variances = table[0].reshape(2, -1, 4)
    boxes = ssd.decode_boxes(codes.reshape(len(codes), -1, 4) * variances[None], priors, variances=(1, 1))
    return boxes, without_background(probabilities.reshape(*boxes.shape[:2], -1))


def read(evidence: Evidence) -> Reading:
    """The layer itself has said what its inputs are, so only their sizes are checked."""
    expect(len(evidence.shapes) == 3)
    codes, scores = (math.prod(shape[1:]) for shape in evidence.shapes[:2])
    expect(evidence.shapes[2][1:] == (2, codes) and codes and codes % 4 == 0)
    expect(4 * scores % codes == 0 and 4 * scores > codes)
    return Reading(decode)


FAMILY = Family(
    read, "codes [1, 4K], scores [1, K * classes] and priors [1, 2, 4K]", {**BYTES, "background": True}, deviation=None
)
