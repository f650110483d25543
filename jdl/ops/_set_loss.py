"""The loss of a detector that predicts a set: each truth is matched with exactly one query."""

from typing import Literal, NamedTuple, overload

import jax
import jax.numpy as jnp

from jdl._backend.dtypes import widen
from jdl._backend.overlaps import generalized_iou, plain_iou
from jdl._backend.sharding import per_shard, replicated_result
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl.ops._boxes import at_least_float32, convert_boxes
from jdl.ops._focal_loss import sigmoid_focal_loss, varifocal_loss
from jdl.ops._targets import are_fractions, checked_assignment, checked_truths, nan_unless, take_rows

# RT-DETR's gains. The first two also weigh the matching's costs.
_BOX_GAIN = 5.0
_OVERLAP_GAIN = 2.0
_CLASS_COST = 2.0


class SetLoss(NamedTuple):
    box: jax.Array
    overlap: jax.Array
    classes: jax.Array


def hungarian_match(costs: jax.Array, real: jax.Array | None = None) -> jax.Array:
    """Pairs queries with truths one to one, at the least total cost, with Optax's solver. It passes no gradient.

    It makes as many pairs as it can, as SciPy's `linear_sum_assignment` does. A pair whose cost is not finite is never
    made.

    Args:
        costs: [N, Q, T], for each query and each truth.
        real: booleans [N, T], which are False for padding, such as `labels >= 0`. None takes all the truths.

    Returns:
        [N, Q], each query's truth or -1.

    Example:
        >>> print(jdl.ops.hungarian_match(jnp.array([[[1, 2], [2, 9], [5, 5]]])))
        [[ 1  0 -1]]
    """
    costs = at_least_float32(checks.array("hungarian_match", "costs", costs, "NQT"))
    images, queries, truths = costs.shape
    real = jnp.ones((images, truths), bool) if real is None else checks.array("hungarian_match", "real", real)
    if real.shape != (images, truths) or real.dtype != bool:
        raise ShapeError(
            f"hungarian_match: real must be booleans of shape {(images, truths)}, not {real.dtype} {real.shape}"
        )
    if not costs.size:
        return jnp.full((images, queries), -1)
    return per_shard(_match, jax.lax.stop_gradient(costs), real, batched=(0, 1), check_vma=False)


@jax.jit
@jax.vmap
def _match(costs: jax.Array, real: jax.Array) -> jax.Array:
    queries, truths = costs.shape
    allowed = real[:, None] & jnp.isfinite(costs.T)
    costs = jnp.where(allowed, costs.T, 0)
    costs /= jnp.maximum(jnp.abs(costs).max() * 2.0**-64, 1)  # This leaves the penalties room below infinity.
    # Each truth gets a further column that means "unmatched". Padding takes it in one step of the solver. For a real
    # truth it costs more than any pairs can save.
    unmatched = 2 * truths * jnp.where(costs.any(), jnp.abs(costs).max(), 1)
    spare = jnp.where(jnp.eye(truths, dtype=bool), jnp.where(real, unmatched, 0)[:, None], 2 * unmatched)
    # Truths beyond the number of queries go unmatched for free, since that penalty would round small costs away.
    surplus = jnp.where(real[:, None] & (jnp.arange(queries, truths)[None] < real.sum()), 0, 2 * unmatched)
    rows, columns = _solve(jnp.hstack([jnp.where(allowed, costs, 2 * unmatched), spare, surplus]))
    return jnp.full(queries, -1, rows.dtype).at[columns].set(rows, mode="drop")


def _solve(costs: jax.Array) -> tuple[jax.Array, jax.Array]:
    from optax.assignment import hungarian_algorithm  # Optax is slow to import, and detection does not need it.

    axes = tuple(jax.typeof(costs).manual_axis_type.varying)
    if not axes:
        return hungarian_algorithm(costs)
    # In a caller's shard_map, Optax's loops refuse costs that differ between devices, so each device solves them all.
    own = jax.lax.axis_index(axes)
    shared = jax.lax.psum(jnp.zeros((jax.lax.axis_size(axes), *costs.shape), costs.dtype).at[own].set(costs), axes)
    rows, columns = jax.vmap(hungarian_algorithm)(shared)
    return rows[own], columns[own]


@overload
def set_loss(
    predicted_boxes: jax.Array,
    class_logits: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    *,
    assigned: jax.Array | None = ...,
    return_assignment: Literal[False] = ...,
) -> SetLoss: ...
@overload
def set_loss(
    predicted_boxes: jax.Array,
    class_logits: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    *,
    assigned: jax.Array | None = ...,
    return_assignment: Literal[True],
) -> tuple[SetLoss, jax.Array]: ...
def set_loss(
    predicted_boxes: jax.Array,
    class_logits: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    *,
    assigned: jax.Array | None = None,
    return_assignment: bool = False,
) -> SetLoss | tuple[SetLoss, jax.Array]:
    """Computes RT-DETR's loss as the scalars (`box`, `overlap`, `classes`) (Zhao et al., 2023, arXiv:2304.08069).

    Train on their sum. `box` is 5 * the L1 distance of a matched pair's centres and sizes, and `overlap` is
    2 * (1 - GIoU). `hungarian_match` chooses the pairs by those two, plus 2 * the focal loss that the query would gain
    by being a positive. `classes` is the `varifocal_loss` of all queries, against the IoU for a matched truth's class.
    Each is summed over the batch, and divided by max(the number of truths, 1). A label that is no class, a centre
    outside the image, or corners in the wrong order make the loss NaN.

    For a decoder's auxiliary losses, stack its layers' predictions and apply `jax.vmap`.

    Args:
        predicted_boxes: [N, Q, 4], as (x1, y1, x2, y2) in fractions of the input. `convert_boxes` makes them from a
            DETR's centres and sizes.
        class_logits: [N, Q, classes], with no class for the background.
        boxes: the truths, [N, T, 4], in the same form.
        labels: their classes, [N, T], from 0. Label -1 marks padding.
        assigned: [N, Q], each query's truth or -1, in place of the matching. Use it for denoising queries, or for
            costs of your own.
        return_assignment: also return each query's truth or -1, [N, Q].

    Example:
        >>> predicted = jnp.array([[[0, 0, 0.2, 0.2], [0.5, 0.5, 1, 0.9]]])
        >>> truths = jnp.array([[[0.5, 0.5, 1, 1]]]), jnp.array([[0]])
        >>> loss, assigned = jdl.ops.set_loss(predicted, jnp.zeros((1, 2, 1)), *truths, return_assignment=True)
        >>> print(assigned, f"{loss.box:.2f} {loss.overlap:.2f}")
        [[-1  0]] 0.75 0.40
    """
    op = "set_loss"
    class_logits = widen(checks.floats(op, "class_logits", class_logits, "NQC"))
    predicted = checks.boxes(op, "predicted_boxes", predicted_boxes).astype(class_logits.dtype)
    if predicted.shape[:-1] != class_logits.shape[:2]:
        raise ShapeError(
            f"{op}: needs predicted_boxes [N, Q, 4] and class_logits [N, Q, classes], not {predicted.shape} and "
            f"{class_logits.shape}"
        )
    boxes, labels = checked_truths(op, class_logits.shape[0], checks.boxes(op, "boxes", boxes), labels)
    given = [] if assigned is None else [checked_assignment(op, class_logits.shape[:2], boxes, assigned)[1]]
    loss, assigned = replicated_result(_terms, predicted, class_logits, boxes.astype(predicted.dtype), labels, *given)
    return (loss, assigned) if return_assignment else loss


@jax.jit
def _terms(
    predicted: jax.Array, logits: jax.Array, boxes: jax.Array, labels: jax.Array, assigned: jax.Array | None = None
) -> tuple[SetLoss, jax.Array]:
    real = labels >= 0
    boxes = jnp.where(real[..., None], jax.lax.stop_gradient(boxes), 0.5)
    if assigned is None:
        assigned = hungarian_match(_costs(*jax.lax.stop_gradient((predicted, logits)), boxes, labels), real)
    matched, wanted = assigned >= 0, take_rows(boxes, assigned)
    positive = matched[..., None] & jax.nn.one_hot(take_rows(labels, assigned), logits.shape[2], dtype=bool)
    targets = jnp.where(positive, jax.lax.stop_gradient(plain_iou(predicted, wanted))[..., None], 0)
    sums = [jnp.where(matched, each, 0).sum() for each in _box_terms(predicted, wanted)]
    sums.append(varifocal_loss(logits, targets, positive=positive, reduction="sum"))

    are_sound = are_fractions(boxes).all() & (labels < logits.shape[2]).all() & jnp.isfinite(predicted).all()
    are_sound &= (assigned < labels.shape[1]).all() & (take_rows(real, assigned) == matched).all()
    total = nan_unless(are_sound, jnp.maximum(real.sum(), 1).astype(logits.dtype))
    return SetLoss(*(each / total for each in sums)), assigned


def _box_terms(predicted: jax.Array, truths: jax.Array) -> tuple[jax.Array, jax.Array]:
    errors = convert_boxes(predicted, "xyxy", "cxcywh") - convert_boxes(truths, "xyxy", "cxcywh")
    return _BOX_GAIN * jnp.abs(errors).sum(-1), _OVERLAP_GAIN * (1 - generalized_iou(predicted, truths))


def _costs(predicted: jax.Array, logits: jax.Array, boxes: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns [N, Q, T]."""
    logits = jnp.take_along_axis(logits, labels[:, None], 2, mode="clip")
    classes = sigmoid_focal_loss(logits, jnp.ones_like(logits)) - sigmoid_focal_loss(logits, jnp.zeros_like(logits))
    return sum(_box_terms(predicted[:, :, None], boxes[:, None]), _CLASS_COST * classes)
