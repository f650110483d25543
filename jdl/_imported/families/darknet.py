"""The raw maps of YOLOv3 and YOLOv4, as converters from Darknet leave them in ONNX and Caffe files."""

from jdl._imported.family import Family, Reading
from jdl._imported.raw_maps import raw_maps

FAMILY = Family(
    lambda evidence: Reading(raw_maps(evidence, new_coords=False)),
    "a map [1, anchors * (5 + classes), H, W] of logits for each stride",
    {},
)
