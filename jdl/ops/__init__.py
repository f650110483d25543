"""Pure functions for detectors. Images are NHWC, kernels HWIO, boxes (x1, y1, x2, y2).

A rotated box is (x, y, width, height, angle), in pixels and radians.
"""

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
from jdl.ops._deformable_attention import deformable_attention
from jdl.ops._deformable_convolution import deform_conv2d
from jdl.ops._focal_loss import sigmoid_focal_loss, varifocal_loss
from jdl.ops._grid_sample import grid_sample
from jdl.ops._heads import decode_region, decode_yolo
from jdl.ops._keypoints import decode_keypoints, keypoint_loss, keypoint_similarity
from jdl.ops._masks import assemble_masks, mask_iou, mask_loss
from jdl.ops._merge import concat, merge_sum
from jdl.ops._nms import nms, rotated_nms
from jdl.ops._normalization import batch_norm, batch_statistics, l2_normalize
from jdl.ops._pooling import avg_pool, max_pool
from jdl.ops._quantization import fake_quantize
from jdl.ops._queries import select_queries, sine_position_embedding
from jdl.ops._region_loss import RegionOptions, region_loss
from jdl.ops._reorg import depth_to_space, reorg, space_to_depth
from jdl.ops._resample import crop, upsample
from jdl.ops._resize import resize
from jdl.ops._roi_align import roi_align
from jdl.ops._rotated_boxes import (
    corners_to_rotated,
    probabilistic_iou,
    rotated_bounds,
    rotated_box_iou,
    rotated_to_corners,
)
from jdl.ops._rotated_head import decode_angles, decode_rotated, rotated_aligned_loss
from jdl.ops._set_loss import hungarian_match, set_loss
from jdl.ops._top import top_detections
from jdl.ops._transposed_convolution import conv_transpose2d
from jdl.ops._yolo_loss import YoloOptions, yolo_loss

__all__ = [
    "RegionOptions",
    "YoloOptions",
    "activate",
    "assemble_masks",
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
    "corners_to_rotated",
    "crop",
    "decode_anchor_free",
    "decode_angles",
    "decode_distribution",
    "decode_keypoints",
    "decode_region",
    "decode_rotated",
    "decode_yolo",
    "deform_conv2d",
    "deformable_attention",
    "depth_to_space",
    "distances_to_boxes",
    "fake_quantize",
    "grid_points",
    "grid_sample",
    "hungarian_match",
    "keypoint_loss",
    "keypoint_similarity",
    "l2_normalize",
    "mask_iou",
    "mask_loss",
    "max_pool",
    "merge_sum",
    "nms",
    "probabilistic_iou",
    "region_loss",
    "reorg",
    "resize",
    "roi_align",
    "rotated_aligned_loss",
    "rotated_bounds",
    "rotated_box_iou",
    "rotated_nms",
    "rotated_to_corners",
    "select_queries",
    "set_loss",
    "sigmoid_focal_loss",
    "sine_position_embedding",
    "space_to_depth",
    "task_aligned_assignment",
    "task_aligned_loss",
    "top_detections",
    "upsample",
    "varifocal_loss",
    "yolo_loss",
]
