"""The loss of an anchor-free head."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self, overload

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.sharding import replicated_result
from jdl._backend.windows import Size
from jdl._base import checks
from jdl.ops._aligned_assignment import Assignment, task_aligned_assignment
from jdl.ops._anchor_free import boxes_to_distances, checked_head, decode_distribution, distances_to_boxes, grid_points
from jdl.ops._boxes import box_iou
from jdl.ops._targets import are_fractions, checked_truths, cross_entropy, nan_unless, take_rows

GAINS = (7.5, 0.5, 1.5)


class AlignedLoss(NamedTuple):
    box: jax.Array
    classes: jax.Array
    distribution: jax.Array


@overload
def task_aligned_loss(
    box_logits: jax.Array,
    class_logits: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    input_size: Size,
    *,
    strides: Sequence[int] = ...,
    top_k: int = ...,
    keep: int | None = ...,
    return_assignment: Literal[False] = ...,
) -> AlignedLoss: ...
@overload
def task_aligned_loss(
    box_logits: jax.Array,
    class_logits: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    input_size: Size,
    *,
    strides: Sequence[int] = ...,
    top_k: int = ...,
    keep: int | None = ...,
    return_assignment: Literal[True],
) -> tuple[AlignedLoss, jax.Array]: ...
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
    return_assignment: bool = False,
) -> AlignedLoss | tuple[AlignedLoss, jax.Array]:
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
            for positives.
        top_k: the number of cells that each truth takes.
        keep: the number that it keeps; by default all. A head that needs no NMS has `top_k=7, keep=1`.
        return_assignment: also return each cell's truth or -1, [N, K], for a further term such as `mask_loss`.

    Example:
        >>> box_logits, class_logits = jnp.full((1, 1, 4), 0.25), jnp.zeros((1, 1, 1))
        >>> boxes, labels = jnp.array([[[0.25, 0.25, 0.75, 0.75]]]), jnp.array([[0]])
        >>> loss = jdl.ops.task_aligned_loss(box_logits, class_logits, boxes, labels, (8, 8), strides=[8])
        >>> print(f"{loss.box:.3f} {loss.classes:.3f} {loss.distribution:.3f}")
        0.000 0.347 0.000
    """
    op = "task_aligned_loss"
    box_logits, class_logits, extent = checked_head(op, box_logits, class_logits, input_size, strides)
    boxes, labels = checked_truths(op, class_logits.shape[0], checks.boxes(op, "boxes", boxes), labels)
    points, steps = (each.astype(box_logits.dtype) for each in grid_points(input_size, strides))
    sides = extent.astype(box_logits.dtype)
    assign = functools.partial(task_aligned_assignment, top_k=top_k, keep=keep, min_size=strides[:2][-1])

    def terms(
        box_logits: jax.Array, class_logits: jax.Array, boxes: jax.Array, labels: jax.Array
    ) -> tuple[AlignedLoss, jax.Array]:
        fractions = jnp.where(labels[..., None] >= 0, jax.lax.stop_gradient(boxes), 0.5).astype(box_logits.dtype)
        every_distance = decode_distribution(jax.lax.stop_gradient(box_logits))
        every_box = distances_to_boxes(every_distance * steps[None, :, None], points)
        assignment = assign(every_box, jax.nn.sigmoid(class_logits), points, fractions * sides, labels)

        positives = Positives.of(assignment, labels.shape[1] * top_k)
        centres, step = jnp.asarray(points)[positives.cell], jnp.asarray(steps)[positives.cell][..., None]
        box_logits, wanted = positives.take(box_logits), positives.take_truths(fractions * sides)
        predicted = jax.vmap(distances_to_boxes)(decode_distribution(box_logits) * step, centres)
        sums = (
            positives.sum(1 - box_iou(predicted, wanted, kind="ciou")),
            class_error(class_logits, assignment, labels),
            positives.sum(side_error(box_logits, jax.vmap(boxes_to_distances)(wanted, centres) / step, step / sides)),
        )
        are_sound = are_fractions(fractions).all() & ~jnp.isnan(every_box).any()
        total = nan_unless(are_sound, jnp.maximum(positives.weight.sum(), 1))
        return AlignedLoss(*(gain * each / total for gain, each in zip(GAINS, sums, strict=True))), assignment.truth

    loss, assigned = replicated_result(terms, box_logits, class_logits, boxes, labels)
    return (loss, assigned) if return_assignment else loss


class Positives(NamedTuple):
    """The cells [N, count] of highest weight. Only they need their boxes' terms and gradients."""

    cell: jax.Array
    truth: jax.Array
    weight: jax.Array

    @classmethod
    def of(cls, assignment: Assignment, most_assigned: int) -> Self:
        weight, index = jax.lax.top_k(assignment.weight, min(most_assigned, assignment.weight.shape[1]))
        return cls(index, jnp.take_along_axis(assignment.truth, index, 1), weight)

    def take(self, values: jax.Array) -> jax.Array:
        return jnp.take_along_axis(values, jnp.expand_dims(self.cell, range(2, values.ndim)), 1)

    def take_truths(self, values: jax.Array) -> jax.Array:
        return take_rows(values, self.truth)

    def sum(self, values: jax.Array) -> jax.Array:
        return (self.weight * values).sum()


def class_error(logits: jax.Array, assignment: Assignment, labels: jax.Array) -> jax.Array:
    """Sums the cross-entropy of all cells, against each one's weight for its truth's class and 0 for the others."""
    targets = jax.nn.one_hot(take_rows(labels, assignment.truth), logits.shape[2], dtype=assignment.weight.dtype)
    return cross_entropy(logits, targets * assignment.weight[..., None]).sum()


def side_error(logits: jax.Array, distances: jax.Array, stride_fractions: jax.Array) -> jax.Array:
    """Returns the mean over the sides of the cross-entropy against the two bins around the true distance, [N, K].

    With one bin it is the mean absolute error, which `stride_fractions` takes from strides to fractions of the input.
    """
    bins = logits.shape[2] // 4
    if bins == 1:
        return (jnp.abs(logits - distances) * stride_fractions).mean(-1)
    centres = np.array(range(bins), logits.dtype, ndmin=4)
    shares = jnp.maximum(1 - jnp.abs(distances.clip(0, bins - 1.01)[..., None] - centres), 0)
    return -(shares * jax.nn.log_softmax(logits.reshape(*distances.shape, bins))).sum(-1).mean(-1)
