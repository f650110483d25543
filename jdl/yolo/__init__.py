"""The anchor-free YOLOs. Each returns box logits [N, K, 4 * bins], class logits, and its task's arrays."""

from jdl.yolo import state_dicts as state_dicts  # registers their originals' names
from jdl.yolo._spec import detector_spec
from jdl.yolo._yolo11 import YOLO11, YOLO26
from jdl.yolo._yolov8 import YOLOv8
from jdl.yolo._yolox import YOLOX

__all__ = ["YOLO11", "YOLO26", "YOLOX", "YOLOv8", "detector_spec"]
