"""Decoding and training an anchor-free head that predicts rotated boxes."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.dtypes import widen
from jdl._backend.overlaps import columns
from jdl._backend.rotated import gaussian_iou, turned
from jdl._backend.sharding import per_shard, replicated_result
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl.ops._aligned_assignment import Assignment, assign_by_overlap, checked_counts
from jdl.ops._aligned_loss import GAINS, Positives, class_error, side_error
from jdl.ops._anchor_free import RULES, checked_head, decode_distribution, grid_points
from jdl.ops._rotated_boxes import checked_rotated
from jdl.ops._targets import checked_truths, nan_unless

_ANGLE_GAIN = 1.0
_LEAST_SIDE = 2.0  # In pixels. Thinner truths take no cells.
_ADDED_VARIANCE = 0.01  # In strides squared. It keeps the box term's gradient bounded for thin boxes.


class RotatedLoss(NamedTuple):
    box: jax.Array
    classes: jax.Array
    distribution: jax.Array
    angle: jax.Array


def decode_angles(logits: jax.Array, *, rule: str = "yolov8") -> jax.Array:
    """Turns the logits of a rotated head's angles into radians.

    Args:
        logits: an array of any shape.
        rule: "yolov8", which YOLO11 shares, is (sigmoid(logits) - 0.25) * pi. In "yolo26" the logit is the angle.

    Example:
        >>> print(jdl.ops.decode_angles(jnp.zeros(1)) / jnp.pi)
        [0.25]
    """
    checks.choice("decode_angles", "rule", rule, RULES)
    logits = widen(checks.floats("decode_angles", "logits", logits))
    return (jax.nn.sigmoid(logits) - 0.25) * math.pi if rule == "yolov8" else logits


def decode_rotated(
    box_logits: jax.Array,
    class_logits: jax.Array,
    angles: jax.Array,
    input_size: Size,
    *,
    strides: Sequence[int] = (8, 16, 32),
) -> tuple[jax.Array, jax.Array]:
    """Decodes an anchor-free head whose distances to the four sides are measured in the box's own frame.

    Args:
        box_logits: [N, K, 4 * bins], which `decode_distribution` turns into distances in strides.
        class_logits: [N, K, classes]. The K cells are in the order of `grid_points`.
        angles: [N, K], in radians, from `decode_angles`.
        input_size: (height, width) of the network's input.
        strides: each map's stride, the finest first.

    Returns:
        Boxes [N, K, 5] as (x, y, width, height, angle) in pixels of the input, and scores [N, K, classes]. The boxes
        are not clipped, and keep their angles.

    Example:
        >>> distances, angles = jnp.array([[[0, 0.25, 1, 0.25]]]), jnp.array([[jnp.pi / 2]])
        >>> boxes, scores = jdl.ops.decode_rotated(distances, jnp.zeros((1, 1, 1)), angles, 8, strides=[8])
        >>> print(np.round(boxes.tolist(), 2))
        [[[4.   8.   8.   4.   1.57]]]
    """
    box_logits, class_logits, _ = checked_head("decode_rotated", box_logits, class_logits, input_size, strides)
    angles = _checked_angles("decode_rotated", angles, box_logits)
    points, steps = (each[None].astype(angles.dtype) for each in grid_points(input_size, strides))
    return _placed(decode_distribution(box_logits) * steps[..., None], angles, points), jax.nn.sigmoid(class_logits)


@overload
def rotated_aligned_loss(
    box_logits: jax.Array,
    class_logits: jax.Array,
    angles: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    input_size: Size,
    *,
    strides: Sequence[int] = ...,
    top_k: int = ...,
    keep: int | None = ...,
    return_assignment: Literal[False] = ...,
) -> RotatedLoss: ...
@overload
def rotated_aligned_loss(
    box_logits: jax.Array,
    class_logits: jax.Array,
    angles: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    input_size: Size,
    *,
    strides: Sequence[int] = ...,
    top_k: int = ...,
    keep: int | None = ...,
    return_assignment: Literal[True],
) -> tuple[RotatedLoss, jax.Array]: ...
def rotated_aligned_loss(
    box_logits: jax.Array,
    class_logits: jax.Array,
    angles: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    input_size: Size,
    *,
    strides: Sequence[int] = (8, 16, 32),
    top_k: int = 10,
    keep: int | None = None,
    return_assignment: bool = False,
) -> RotatedLoss | tuple[RotatedLoss, jax.Array]:
    """Computes `task_aligned_loss` for rotated boxes, as the scalars (`box`, `classes`, `distribution`, `angle`).

    A truth's candidates are the cells inside or on it, the overlap is `probabilistic_iou`, and the true distances to
    the sides are measured in the truth's frame. `angle` is w * exp(-ln(width / height)^2 / 9) * sin(2 * error)^2, which
    teaches the angle of nearly square boxes, where ProbIoU cannot. Truths with a side under 2 pixels are left out.
    A label that is no class, a negative size, or a batch of boxes in fractions makes the loss NaN.

    Args:
        box_logits: [N, K, 4 * bins], with the cells in the order of `grid_points`.
        class_logits: [N, K, classes].
        angles: [N, K], in radians, from `decode_angles`.
        boxes: the truths, [N, T, 5], as (x, y, width, height, angle) in pixels of the input.
        labels: their classes, [N, T], from 0. Label -1 marks padding.
        input_size: (height, width) of the network's input.
        strides: each map's stride, the finest first.
        top_k: the number of cells that each truth takes.
        keep: the number that it keeps; by default all. A head that needs no NMS has `top_k=7, keep=1`.
        return_assignment: also return each cell's truth or -1, [N, K].

    Example:
        >>> logits, angles = (jnp.full((1, 1, 4), 0.25), jnp.zeros((1, 1, 1))), jnp.array([[jnp.pi / 8]])
        >>> loss = jdl.ops.rotated_aligned_loss(*logits, angles, jnp.array([[[4, 4, 4, 4, 0]]]), [[0]], 8, strides=[8])
        >>> print(f"{loss.box:.1f} {loss.angle:.1f}")
        0.0 0.5
    """
    op = "rotated_aligned_loss"
    box_logits, class_logits, _ = checked_head(op, box_logits, class_logits, input_size, strides)
    angles = _checked_angles(op, angles, box_logits)
    boxes, labels = checked_truths(op, class_logits.shape[0], checked_rotated(op, "boxes", boxes), labels)
    top_k, keep = checked_counts(op, top_k, keep)
    size = checks.per_axis(op, "input_size", input_size, 2)
    terms = functools.partial(_terms, size=size, strides=tuple(strides), top_k=top_k, keep=keep)
    loss, assigned = replicated_result(terms, box_logits, class_logits, angles, boxes, labels)
    return (loss, assigned) if return_assignment else loss


@functools.partial(jax.jit, static_argnames=("size", "strides", "top_k", "keep"))
def _terms(
    box_logits: jax.Array,
    class_logits: jax.Array,
    angles: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    *,
    size: tuple[int, ...],
    strides: tuple[int, ...],
    top_k: int,
    keep: int,
) -> tuple[RotatedLoss, jax.Array]:
    points, steps = (each.astype(angles.dtype) for each in grid_points(size, strides))
    extent = np.array(size[::-1] * 2, angles.dtype, ndmin=3)
    assign = functools.partial(_assign, points=points, top_k=top_k, keep=keep, min_size=strides[:2][-1])
    real = labels[..., None] >= 0
    boxes = jnp.where(real, jax.lax.stop_gradient(boxes), 1).astype(angles.dtype)
    every_box = _placed(decode_distribution(box_logits) * steps[None, :, None], angles, points[None])
    every_box, scores = jax.lax.stop_gradient((every_box, jax.nn.sigmoid(class_logits)))
    assignment = per_shard(jax.vmap(assign), every_box, scores, boxes, labels, batched=range(4))

    positives = Positives.of(assignment, labels.shape[1] * top_k)
    centres, step = jnp.asarray(points)[positives.cell], jnp.asarray(steps)[positives.cell][..., None]
    box_logits, angles = positives.take(box_logits), positives.take(angles)
    # A cell with no weight may point at a truth with no area, whose logarithm would make the gradient NaN.
    wanted = jnp.where(positives.weight[..., None] > 0, positives.take_truths(boxes), 1)
    predicted = _placed(decode_distribution(box_logits) * step, angles, centres)
    squareness = jnp.exp(-(jnp.log(wanted[..., 2] / wanted[..., 3]) ** 2) / 9)
    sums = (
        positives.sum(1 - gaussian_iou(_in_strides(predicted, step), _in_strides(wanted, step))),
        class_error(class_logits, assignment, labels),
        positives.sum(side_error(box_logits, _distances(wanted, centres) / step, step / extent)),
        positives.sum(squareness * jnp.sin(2 * (angles - wanted[..., 4])) ** 2),
    )
    in_fractions = real.any() & (boxes[..., :4] <= 1.5).all()
    are_sound = jnp.isfinite(boxes).all() & (boxes[..., 2:4] >= 0).all() & ~jnp.isnan(every_box).any()
    total = nan_unless(are_sound & ~in_fractions, jnp.maximum(positives.weight.sum(), 1))
    gains = (*GAINS, _ANGLE_GAIN)
    return RotatedLoss(*(gain * each / total for gain, each in zip(gains, sums, strict=True))), assignment.truth


def _checked_angles(op: str, angles: jax.Array, box_logits: jax.Array) -> jax.Array:
    angles = checks.floats(op, "angles", angles)
    if angles.shape != box_logits.shape[:2]:
        raise ShapeError(f"{op}: angles must have shape {box_logits.shape[:2]}, one for each cell, not {angles.shape}")
    return angles.astype(box_logits.dtype)


def _placed(distances: jax.Array, angles: jax.Array, points: jax.Array | np.ndarray) -> jax.Array:
    """Returns the boxes [..., 5] whose sides lie at these distances [..., 4] from the points."""
    left, top, right, bottom = columns(distances)
    x, y = turned((right - left) / 2, (bottom - top) / 2, angles)
    return jnp.stack([x + points[..., 0], y + points[..., 1], left + right, top + bottom, angles], -1)


def _distances(boxes: jax.Array, points: jax.Array) -> jax.Array:
    """The inverse of `_placed`."""
    x, y, width, height, angle = columns(boxes)
    across, down = turned(points[..., 0] - x, points[..., 1] - y, -angle)
    return jnp.stack([width / 2 + across, height / 2 + down, width / 2 - across, height / 2 - down], -1)


def _in_strides(boxes: jax.Array, step: jax.Array) -> jax.Array:
    size = jnp.sqrt((boxes[..., 2:4] / step) ** 2 + 12 * _ADDED_VARIANCE)
    return jnp.concatenate([boxes[..., :2] / step, size, boxes[..., 4:]], -1)


def _assign(
    predicted: jax.Array,
    scores: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    *,
    points: np.ndarray,
    top_k: int,
    keep: int,
    min_size: float,
) -> Assignment:
    """Assigns the cells of one image. Its matrices are [T, K]."""
    x, y, width, height, angle = columns(boxes[:, None])
    across, down = turned(-x + points[None, :, 0], -y + points[None, :, 1], -angle)
    inside = (2 * abs(across) <= jnp.maximum(width, min_size)) & (2 * abs(down) <= jnp.maximum(height, min_size))
    candidate = inside & (labels[:, None] >= 0) & (jnp.minimum(width, height) >= _LEAST_SIDE)
    # A head with one bin can predict a negative side. Only its square enters the Gaussian.
    predicted = predicted.at[:, 2:4].set(abs(predicted[:, 2:4]))
    overlap = jnp.where(candidate, jnp.maximum(gaussian_iou(boxes[:, None], predicted[None]), 0), 0)
    return assign_by_overlap(overlap, scores, labels, top_k, keep)
