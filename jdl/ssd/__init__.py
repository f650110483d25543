"""The single-shot detector. Boxes and priors are (x1, y1, x2, y2) in fractions; class 0 is the background."""

from jdl.ssd._coding import decode_boxes, encode_boxes
from jdl.ssd._head import MultiBoxHead
from jdl.ssd._loss import multibox_loss
from jdl.ssd._matching import match_priors
from jdl.ssd._output import detection_output, detector_spec
from jdl.ssd._priors import PriorMap, prior_boxes, ssd300_priors
from jdl.ssd._ssd300 import SSD300
from jdl.ssd._ssdlite import SSDLite

__all__ = [
    "SSD300",
    "MultiBoxHead",
    "PriorMap",
    "SSDLite",
    "decode_boxes",
    "detection_output",
    "detector_spec",
    "encode_boxes",
    "match_priors",
    "multibox_loss",
    "prior_boxes",
    "ssd300_priors",
]
