"""Instance masks as linear combinations of prototypes (Bolya et al., 2019, arXiv:1904.02689)."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jdl._backend.dtypes import widen
from jdl._backend.overlaps import area, columns, ratio
from jdl._backend.sharding import per_shard, varying_alike
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl.ops._boxes import paired
from jdl.ops._resize import resize
from jdl.ops._targets import checked_assignment, cross_entropy, is_sound_assignment, nan_unless

_GAIN = 7.5
_CELLS_AT_ONCE = 16

_State = TypeVar("_State")


def assemble_masks(
    coefficients: jax.Array, prototypes: jax.Array, boxes: jax.Array, size: Size | None = None
) -> jax.Array:
    """Builds each detection's mask from its coefficients and its image's prototypes.

    A mask's logits are coefficients . prototypes. They are resized bilinearly, as PyTorch does it, and the mask is
    where they are above 0 and x1 <= column < x2 and y1 <= row < y2. Every mask is held whole, so select the detections
    first.

    Args:
        coefficients: [N, D, M].
        prototypes: [N, h, w, M], which cover the whole input.
        boxes: [N, D, 4], as (x1, y1, x2, y2) in fractions of the input.
        size: the masks' (height, width), usually the input's. None keeps the prototypes' size.

    Returns:
        Booleans [N, D, height, width].

    Example:
        >>> prototypes = jnp.array([1.0, -1, 1, 1]).reshape(1, 1, 4, 1)
        >>> print(jdl.ops.assemble_masks(jnp.ones((1, 1, 1)), prototypes, jnp.array([[[0, 0, 0.75, 1]]])))
        [[[[ True False  True False]]]]
    """
    op = "assemble_masks"
    coefficients, prototypes = _checked_head(op, coefficients, prototypes)
    boxes = checks.boxes(op, "boxes", boxes)
    if boxes.shape[:-1] != coefficients.shape[:2]:
        raise ShapeError(f"{op}: coefficients of shape {coefficients.shape} need boxes [N, D, 4], not {boxes.shape}")
    height, width = prototypes.shape[1:3] if size is None else checks.per_axis(op, "size", size, 2)

    def assemble(coefficients: jax.Array, prototypes: jax.Array, boxes: jax.Array) -> jax.Array:
        logits = jnp.einsum("ndm,nhwm->nhwd", coefficients, prototypes)
        logits = resize(logits, (height, width), method="bilinear", rule="pytorch")
        return (logits > 0).transpose(0, 3, 1, 2) & _inside(boxes, height, width)

    return per_shard(assemble, coefficients, prototypes, boxes, batched=range(3))


def mask_iou(a: jax.Array, b: jax.Array) -> jax.Array:
    """Computes the intersection over union of masks. Two empty masks have an IoU of 0.

    For all pairs, pass `a[:, None]` and `b[None]`: that is one matrix product, and the pairs' pixels are never held.

    Args:
        a: [..., H, W], as booleans, as integers that are 0 outside the mask, or as probabilities for a differentiable
            IoU: sum(a b) / sum(a + b - a b).
        b: [..., H, W]. Its leading axes broadcast against those of `a`.

    Example:
        >>> print(jdl.ops.mask_iou(jnp.array([[True, True, False]]), jnp.array([[True, False, False]])))
        0.5
    """
    a, b = _checked_masks("mask_iou", "a", a), _checked_masks("mask_iou", "b", b)
    if min(a.ndim, b.ndim) < 2 or a.shape[-2:] != b.shape[-2:]:
        raise ShapeError(f"mask_iou: masks must be [..., H, W] with the same H and W, not {a.shape} and {b.shape}")
    dtype = jnp.float64 if jnp.float64 in (a.dtype, b.dtype) else jnp.float32
    a, b = paired("mask_iou", a.astype(dtype), b.astype(dtype), 2)
    shared = jnp.einsum("...hw,...hw->...", a, b, precision="highest")
    return ratio(shared, a.sum((-2, -1)) + b.sum((-2, -1)) - shared)


def mask_loss(
    coefficients: jax.Array, prototypes: jax.Array, masks: jax.Array, boxes: jax.Array, assigned: jax.Array
) -> jax.Array:
    """Computes the mask term of YOLOv8-seg, one scalar to add to `task_aligned_loss`.

    Each assigned cell's logits, coefficients . prototypes, have a binary cross-entropy against its truth's mask. That
    is summed inside the truth's box and divided by the box's area. The loss is 7.5 times the mean over the batch's
    assigned cells, or 0 if there are none. Its time grows with the number of assigned cells, not with K or the padding.
    An index that is no truth, or an assigned box with its centre outside the image, makes it NaN.

    Args:
        coefficients: [N, K, M].
        prototypes: [N, h, w, M], which cover the whole input.
        masks: the truths' masks at the prototypes' size, [N, T, h, w], as `mask_iou` takes them.
        boxes: the truths' boxes, [N, T, 4], as (x1, y1, x2, y2) in fractions of the input.
        assigned: [N, K], each cell's truth or -1, from `task_aligned_loss(..., return_assignment=True)`.

    Example:
        >>> coefficients, prototypes = jnp.zeros((1, 2, 8)), jnp.ones((1, 4, 4, 8))
        >>> masks, boxes = jnp.ones((1, 1, 4, 4), bool), jnp.array([[[0, 0, 0.5, 1]]])
        >>> print(f"{jdl.ops.mask_loss(coefficients, prototypes, masks, boxes, [[-1, 0]]) / 7.5:.3f}")
        0.693
    """
    op = "mask_loss"
    coefficients, prototypes = _checked_head(op, coefficients, prototypes)
    masks = _checked_masks(op, "masks", masks, "NTHW")
    boxes, assigned = checked_assignment(op, coefficients.shape[:2], boxes, assigned)
    if masks.shape != (*boxes.shape[:2], *prototypes.shape[1:3]):
        raise ShapeError(
            f"{op}: boxes of shape {boxes.shape} and prototypes of shape {prototypes.shape} need masks of shape "
            f"{(*boxes.shape[:2], *prototypes.shape[1:3])}, not {masks.shape}"
        )
    if not boxes.shape[1]:
        return nan_unless((assigned < 0).all(), jnp.zeros((), prototypes.dtype))
    masks, boxes = lax.stop_gradient((masks, boxes.astype(prototypes.dtype)))
    sums = per_shard(_sum_each_image, coefficients, prototypes, masks, boxes, assigned, batched=range(5))
    return _GAIN * sums.sum() / jnp.maximum((assigned >= 0).sum(), 1).astype(sums.dtype)


def _checked_masks(op: str, name: str, masks: jax.Array, axes: str | None = None) -> jax.Array:
    """A mask that was read from an image holds 255 where others hold 1."""
    masks = checks.array(op, name, masks, axes)
    return masks != 0 if jnp.issubdtype(masks.dtype, jnp.integer) else masks


def _checked_head(op: str, coefficients: jax.Array, prototypes: jax.Array) -> tuple[jax.Array, jax.Array]:
    coefficients = checks.floats(op, "coefficients", coefficients, "NKM")
    prototypes = widen(checks.floats(op, "prototypes", prototypes, "NHWM"))
    if coefficients.shape[::2] != prototypes.shape[::3]:
        raise ShapeError(
            f"{op}: needs coefficients [N, K, M] and prototypes [N, h, w, M], with the channels last, not "
            f"{coefficients.shape} and {prototypes.shape}"
        )
    return coefficients.astype(prototypes.dtype), prototypes


def _inside(boxes: jax.Array, height: int, width: int) -> jax.Array:
    """Marks the pixels [..., height, width] that lie in boxes [..., 4], which are in fractions."""
    x1, y1, x2, y2 = columns(boxes[..., None, None, :])
    x = lax.broadcasted_iota(boxes.dtype, (1,) * (x1.ndim - 1) + (width,), x1.ndim - 1)
    y = lax.broadcasted_iota(boxes.dtype, (1,) * (x1.ndim - 2) + (height, 1), x1.ndim - 2)
    return ((x >= x1 * width) & (x < x2 * width)) & ((y >= y1 * height) & (y < y2 * height))


class _Truths(NamedTuple):
    """One image's truths. Its assigned cells come first, in groups of B."""

    masks: jax.Array  # [T, h, w]
    boxes: jax.Array  # [T, 4]
    assigned: jax.Array  # [groups, B]


@jax.jit
def _sum_each_image(
    coefficients: jax.Array, prototypes: jax.Array, masks: jax.Array, boxes: jax.Array, assigned: jax.Array
) -> jax.Array:
    cells = assigned.shape[1]
    groups = -(-cells // _CELLS_AT_ONCE)

    def of_image(arrays: tuple[jax.Array, ...]) -> jax.Array:
        coefficients, prototypes, masks, boxes, assigned = arrays
        [order] = jnp.nonzero(assigned >= 0, size=groups * _CELLS_AT_ONCE, fill_value=cells)
        order = order.reshape(groups, _CELLS_AT_ONCE)
        truths = _Truths(masks, boxes, assigned.at[order].get(mode="fill", fill_value=-1))
        return _sum_groups(coefficients.at[order].get(mode="fill", fill_value=0), prototypes, truths)

    sums = lax.map(of_image, (coefficients, prototypes, masks, boxes, assigned))
    return nan_unless(is_sound_assignment(boxes, assigned), sums)


def _group_loss(coefficients: jax.Array, prototypes: jax.Array, truths: _Truths, group: jax.Array) -> jax.Array:
    height, width, _ = prototypes.shape
    assigned = truths.assigned[group]
    boxes = jnp.where(assigned[:, None] >= 0, truths.boxes[assigned], 0)
    inside = _inside(boxes, height, width)
    targets = jnp.where(inside, truths.masks[assigned].astype(boxes.dtype), 0)
    errors = cross_entropy(jnp.einsum("bm,hwm->bhw", coefficients, prototypes), targets)
    return ratio(jnp.where(inside, errors, 0).sum((1, 2)), area(boxes) * (height * width)).sum()


def _fold_groups(step: Callable[[jax.Array, _State], _State], state: _State, truths: _Truths) -> _State:
    """Runs `step` on the groups that have an assigned cell. Unlike a while loop, this can be differentiated."""

    def visit(group: jax.Array, state: _State) -> _State:
        return lax.cond(truths.assigned[group, 0] >= 0, step, lambda _, state: state, group, state)

    return lax.fori_loop(0, len(truths.assigned), visit, state)


@jax.custom_jvp
def _sum_groups(coefficients: jax.Array, prototypes: jax.Array, truths: _Truths) -> jax.Array:
    zero, *_ = varying_alike([jnp.zeros((), prototypes.dtype), coefficients, prototypes, *truths])
    return _fold_groups(lambda i, total: total + _group_loss(coefficients[i], prototypes, truths, i), zero, truths)


@_sum_groups.defjvp
def _sum_groups_jvp(
    primals: tuple[jax.Array, jax.Array, _Truths], tangents: tuple[jax.Array, jax.Array, _Truths]
) -> tuple[jax.Array, jax.Array]:
    """Accumulates the gradients along with the value. JAX's own rule would store every group's logits."""
    coefficients, prototypes, truths = primals

    def step(group: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
        loss, slopes = jax.value_and_grad(_group_loss, (0, 1))(coefficients[group], prototypes, truths, group)
        return [state[0] + loss, state[1].at[group].set(slopes[0]), state[2] + slopes[1]]

    zeros = [jnp.zeros(shape, prototypes.dtype) for shape in ((), coefficients.shape, prototypes.shape)]
    total, *slopes = _fold_groups(step, varying_alike([*zeros, coefficients, prototypes, *truths])[:3], truths)
    return total, (slopes[0] * tangents[0]).sum() + (slopes[1] * tangents[1]).sum()
