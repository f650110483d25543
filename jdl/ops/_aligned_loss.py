"""The loss of an anchor-free head."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.sharding import replicated_result
from jdl._backend.windows import Size
from jdl.ops._aligned_assignment import task_aligned_assignment
from jdl.ops._anchor_free import boxes_to_distances, checked_head, decode_distribution, distances_to_boxes, grid_points
from jdl.ops._boxes import box_iou
from jdl.ops._targets import checked_truths, cross_entropy

_GAINS = (7.5, 0.5, 1.5)


class AlignedLoss(NamedTuple):
    box: jax.Array
    classes: jax.Array
    distribution: jax.Array


def task_aligned_loss(
    box_logits: jax.Array,
    class_logits: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    input_size: Size,
    *,
    strides: Sequence[int] = (8, 16, 32),
    top_k: int = 10,
    keep: int | None = None,
) -> AlignedLoss:
    """Computes the loss of YOLOv8 and its successors as the scalars (`box`, `classes`, `distribution`).

    Train on their sum. `task_aligned_assignment` gives each cell its truth and its weight w. `box` is
    7.5 * w * (1 - CIoU). `classes` is 0.5 * the binary cross-entropy of all cells, against w for the truth's class and
    0 for the others. `distribution` is 1.5 * w * the distribution focal loss (Li et al., 2020, arXiv:2006.04388); with
    one bin, the mean absolute error of the sides in fractions of the input. Each is summed over the batch, and divided
    by max(sum of w, 1). A label that is no class, a centre outside the image, or corners in the wrong order make the
    loss NaN.

    Args:
        box_logits: [N, K, 4 * bins], with the cells in the order of `grid_points`.
        class_logits: [N, K, classes].
        boxes: the truths, [N, T, 4], as (x1, y1, x2, y2) in fractions of the input.
        labels: their classes, [N, T], from 0. Label -1 marks padding.
        input_size: (height, width) of the network's input.
        strides: each map's stride, the finest first. Truths narrower than the second are widened to it when they look
            for cells.
        top_k: the number of cells that each truth takes.
        keep: the number that it keeps; by default all. A head that needs no NMS has `top_k=7, keep=1`.

    Example:
        >>> box_logits, class_logits = jnp.full((1, 1, 4), 0.25), jnp.zeros((1, 1, 1))
        >>> boxes, labels = jnp.array([[[0.25, 0.25, 0.75, 0.75]]]), jnp.array([[0]])
        >>> loss = jdl.ops.task_aligned_loss(box_logits, class_logits, boxes, labels, (8, 8), strides=[8])
        >>> print(f"{loss.box:.3f} {loss.classes:.3f} {loss.distribution:.3f}")
        0.000 0.347 0.000
    """
    box_logits, class_logits, extent = checked_head("task_aligned_loss", box_logits, class_logits, input_size, strides)
    boxes, labels = checked_truths("task_aligned_loss", class_logits.shape[0], boxes, labels)
    points, steps = grid_points(input_size, strides)
    assign = functools.partial(task_aligned_assignment, top_k=top_k, keep=keep, min_size=strides[:2][-1])

    def terms(box_logits: jax.Array, class_logits: jax.Array, boxes: jax.Array, labels: jax.Array) -> AlignedLoss:
        step = jnp.asarray(steps[None, :, None], box_logits.dtype)
        sides = extent.astype(box_logits.dtype)
        fractions = jnp.where(labels[..., None] >= 0, jax.lax.stop_gradient(boxes), 0.5).astype(box_logits.dtype)
        every_box = distances_to_boxes(decode_distribution(jax.lax.stop_gradient(box_logits)) * step, points)
        truth, weight = assign(every_box, jax.nn.sigmoid(class_logits), points, fractions * sides, labels)
        truth = jnp.maximum(truth, 0)
        classes = jnp.take_along_axis(labels, truth, 1)
        targets = jax.nn.one_hot(classes, class_logits.shape[2], dtype=weight.dtype) * weight[..., None]

        # At most `top_k` cells for each truth have a weight, so only so many need their boxes' terms and gradients.
        weight, cells = jax.lax.top_k(weight, min(labels.shape[1] * top_k, weight.shape[1]))
        box_logits = jnp.take_along_axis(box_logits, cells[..., None], 1)
        centres, step = (jnp.asarray(each)[cells] for each in (points, step[0]))
        wanted = jnp.take_along_axis(fractions * sides, jnp.take_along_axis(truth, cells, 1)[..., None], 1)
        distances = decode_distribution(box_logits)
        predicted = jax.vmap(distances_to_boxes)(distances * step, centres)
        true_distances = jax.vmap(boxes_to_distances)(wanted, centres) / step
        if box_logits.shape[2] == 4:
            side_errors = jnp.abs(distances - true_distances) * (step / sides)
        else:
            side_errors = _distribution_error(box_logits, true_distances)
        sums = (
            (weight * (1 - box_iou(predicted, wanted, kind="ciou"))).sum(),
            cross_entropy(class_logits, targets).sum(),
            (weight * side_errors.mean(-1)).sum(),
        )
        # Nothing can be raised under jit, and a finite loss would hide the mistake.
        are_sound = (jnp.abs(fractions[..., :2] + fractions[..., 2:] - 1) <= 1).all()
        are_sound &= (fractions[..., 2:] >= fractions[..., :2]).all() & ~jnp.isnan(every_box).any()
        total = jnp.where(are_sound & (labels < class_logits.shape[2]).all(), jnp.maximum(weight.sum(), 1), jnp.nan)
        return AlignedLoss(*(gain * each / total for gain, each in zip(_GAINS, sums, strict=True)))

    return replicated_result(terms, box_logits, class_logits, boxes, labels)


def _distribution_error(logits: jax.Array, distances: jax.Array) -> jax.Array:
    """Returns each side's cross-entropy against the two bins around its true distance, [N, K, 4]."""
    bins = logits.shape[2] // 4
    centres = np.array(range(bins), logits.dtype, ndmin=4)
    shares = jnp.maximum(1 - jnp.abs(distances.clip(0, bins - 1.01)[..., None] - centres), 0)
    return -(shares * jax.nn.log_softmax(logits.reshape(*distances.shape, bins))).sum(-1)
