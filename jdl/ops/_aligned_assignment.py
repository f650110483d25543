"""Which truth each cell of a dense head should predict."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.dtypes import widen
from jdl._backend.overlaps import complete_iou
from jdl._backend.sharding import per_shard
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl.ops._targets import checked_truths


class Assignment(NamedTuple):
    truth: jax.Array
    weight: jax.Array


def task_aligned_assignment(
    predicted_boxes: jax.Array,
    scores: jax.Array,
    points: jax.Array | np.ndarray,
    boxes: jax.Array,
    labels: jax.Array,
    *,
    top_k: int = 10,
    keep: int | None = None,
    min_size: float = 0.0,
) -> Assignment:
    """Gives each truth the cells that both classify and locate it best (Feng et al., 2021, arXiv:2108.07755).

    A truth's candidates are the points strictly inside it whose boxes have a CIoU above 0 with it. Each has the metric
    sqrt(score) * CIoU^6, and the truth takes the `top_k` best. A cell that several truths take goes to the one that it
    overlaps most. This needs only decoded boxes and scores, so it can train any dense head. It passes no gradient, and
    its memory grows with T * K.

    Args:
        predicted_boxes: [N, K, 4], as (x1, y1, x2, y2). All boxes and points must be in pixels, or another unit that
            is the same on both axes.
        scores: [N, K, classes], from 0 to 1.
        points: [K, 2], each cell's (x, y).
        boxes: the truths, [N, T, 4].
        labels: their classes, [N, T], from 0. Label -1 marks padding.
        top_k: the number of cells that each truth takes.
        keep: the number that it keeps once shared cells are settled; by default all. 1 trains a head that needs no NMS.
        min_size: a shorter side of a truth is widened to this when candidates are found, so that small ones have some.

    Returns:
        A named tuple of `truth` [N, K], the index of each cell's truth or -1, and `weight` [N, K]. The weight is the
        metric, scaled so that a truth's best cell has the truth's best overlap. It is also the target for its class.
        A label that is no class makes its image's weights NaN.

    Example:
        >>> predicted = jnp.array([[[0, 0, 8, 8], [8, 0, 16, 8]]])
        >>> points, _ = jdl.ops.grid_points((8, 16), [8])
        >>> found = jdl.ops.task_aligned_assignment(predicted, jnp.ones((1, 2, 1)), points, predicted[:, 1:], [[0]])
        >>> print(found.truth, found.weight)
        [[-1  0]] [[0. 1.]]
    """
    op = "task_aligned_assignment"
    predicted = checks.boxes(op, "predicted_boxes", predicted_boxes)
    scores = widen(checks.floats(op, "scores", scores, "NKC"))
    points = checks.array(op, "points", points, "K2").astype(predicted.dtype)
    if predicted.shape[:-1] != scores.shape[:2] or points.shape != (scores.shape[1], 2):
        raise ShapeError(
            f"{op}: needs predicted_boxes [N, K, 4], scores [N, K, classes] and points [K, 2], "
            f"not {predicted.shape}, {scores.shape} and {points.shape}"
        )
    boxes, labels = checked_truths(op, scores.shape[0], checks.boxes(op, "boxes", boxes), labels)
    top_k, keep = checked_counts(op, top_k, keep)
    assign = jax.vmap(functools.partial(_assign, top_k=top_k, keep=keep, min_size=min_size), (0, 0, 0, 0, None))
    arrays = jax.lax.stop_gradient((predicted, scores, boxes.astype(predicted.dtype), labels, points))
    assignment = per_shard(assign, *arrays, batched=(0, 1, 2, 3))
    chex.assert_shape(list(assignment), scores.shape[:2])
    return assignment


def checked_counts(op: str, top_k: int, keep: int | None) -> tuple[int, int]:
    top_k = checks.positive(op, "top_k", top_k)
    return top_k, top_k if keep is None else checks.positive(op, "keep", keep)


def _assign(
    predicted: jax.Array,
    scores: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    points: jax.Array,
    *,
    top_k: int,
    keep: int,
    min_size: float,
) -> Assignment:
    """Assigns the cells of one image. Its matrices are [T, K]."""
    real = (labels >= 0) & (boxes[:, 2:] > boxes[:, :2]).all(1)
    candidate = real[:, None] & _inside(points, boxes, min_size)
    overlap = jnp.where(candidate, jnp.maximum(complete_iou(boxes[:, None], predicted[None]), 0), 0)
    return assign_by_overlap(overlap, scores, labels, top_k, keep)


def assign_by_overlap(overlap: jax.Array, scores: jax.Array, labels: jax.Array, top_k: int, keep: int) -> Assignment:
    """Assigns one image's cells, given their overlaps [T, K] with the truths, which are 0 but for candidates."""
    metric = jnp.sqrt(scores.T.at[labels].get(mode="clip")) * overlap**6
    taken = _best(metric, overlap > 0, top_k)
    truth = jnp.where(taken.sum(0) > 1, overlap.argmax(0), taken.argmax(0))
    owned = taken.any(0)[None] & (truth[None] == jnp.arange(len(labels))[:, None])
    if keep < top_k:
        owned = _best(metric, owned, keep)

    metric = jnp.where(owned, metric, 0)
    scale = jnp.where(owned, overlap, 0).max(1, keepdims=True) / (metric.max(1, keepdims=True) + 1e-9)
    weight = jnp.where((labels < scores.shape[1]).all(), (metric * scale).max(0), jnp.nan)
    return Assignment(jnp.where(owned.any(0), truth, -1), weight)


def _inside(points: jax.Array, boxes: jax.Array, min_size: float) -> jax.Array:
    growth = jnp.maximum(min_size - (boxes[:, 2:] - boxes[:, :2]), 0) / 2
    x1, y1 = (boxes[:, :2] - growth).T[..., None]
    x2, y2 = (boxes[:, 2:] + growth).T[..., None]
    x, y = points.T[:, None]
    return (x > x1) & (x < x2) & (y > y1) & (y < y2)


def _best(values: jax.Array, allowed: jax.Array, count: int) -> jax.Array:
    """Marks the `count` highest allowed values of each row."""
    columns = jax.lax.top_k(jnp.where(allowed, values, -1), min(count, values.shape[1]))[1]
    return jnp.zeros_like(allowed).at[jnp.arange(len(values))[:, None], columns].set(True) & allowed
