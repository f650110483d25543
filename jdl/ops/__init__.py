"""Pure functions for detectors. Images are NHWC, kernels HWIO, boxes (x1, y1, x2, y2)."""

from jdl.ops._activations import activate
from jdl.ops._aligned_assignment import task_aligned_assignment
from jdl.ops._aligned_loss import task_aligned_loss
from jdl.ops._anchor_free import (
    boxes_to_distances,
    decode_anchor_free,
    decode_distribution,
    distances_to_boxes,
    grid_points,
)
from jdl.ops._boxes import box_area, box_iou, clip_boxes, convert_boxes
from jdl.ops._convolution import conv2d, conv3d
from jdl.ops._deformable_convolution import deform_conv2d
from jdl.ops._focal_loss import sigmoid_focal_loss
from jdl.ops._grid_sample import grid_sample
from jdl.ops._heads import decode_region, decode_yolo
from jdl.ops._merge import concat, merge_sum
from jdl.ops._nms import nms
from jdl.ops._normalization import batch_norm, batch_statistics, l2_normalize
from jdl.ops._pooling import avg_pool, max_pool
from jdl.ops._quantization import fake_quantize
from jdl.ops._region_loss import RegionOptions, region_loss
from jdl.ops._reorg import depth_to_space, reorg, space_to_depth
from jdl.ops._resample import crop, upsample
from jdl.ops._resize import resize
from jdl.ops._roi_align import roi_align
from jdl.ops._top import top_detections
from jdl.ops._transposed_convolution import conv_transpose2d
from jdl.ops._yolo_loss import YoloOptions, yolo_loss

__all__ = [
    "RegionOptions",
    "YoloOptions",
    "activate",
    "avg_pool",
    "batch_norm",
    "batch_statistics",
    "box_area",
    "box_iou",
    "boxes_to_distances",
    "clip_boxes",
    "concat",
    "conv2d",
    "conv3d",
    "conv_transpose2d",
    "convert_boxes",
    "crop",
    "decode_anchor_free",
    "decode_distribution",
    "decode_region",
    "decode_yolo",
    "deform_conv2d",
    "depth_to_space",
    "distances_to_boxes",
    "fake_quantize",
    "grid_points",
    "grid_sample",
    "l2_normalize",
    "max_pool",
    "merge_sum",
    "nms",
    "region_loss",
    "reorg",
    "resize",
    "roi_align",
    "sigmoid_focal_loss",
    "space_to_depth",
    "task_aligned_assignment",
    "task_aligned_loss",
    "top_detections",
    "upsample",
    "yolo_loss",
]
