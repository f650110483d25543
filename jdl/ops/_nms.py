"""Greedy non-maximum suppression, class by class, with a result of fixed size for jit."""

import functools

import chex
import jax
import jax.numpy as jnp

from jdl._backend.overlaps import Selection, suppresses
from jdl._base import checks
from jdl._base.errors import ShapeError


def nms(
    boxes: jax.Array,
    scores: jax.Array,
    *,
    max_detections: int = 100,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
    distance_exponent: float | None = None,
) -> Selection:
    """Per-class greedy NMS with a fixed-size result, for use under jit and vmap.

    The result is exactly the best `max_detections` of a full NMS: no candidates are dropped beforehand.
    One box may be reported under several classes. Ties go to the lower class, then the lower box.

    Args:
        boxes: [..., K, 4], with any batch axes.
        scores: [..., K, classes].
        max_detections: the length of the result.
        score_threshold: only scores above this count.
        iou_threshold: a box is suppressed if it overlaps a better one of its class by more than this.
        distance_exponent: a box is suppressed when IoU - (d^2 / c^2) ** distance_exponent is above `iou_threshold`,
            with d and c as in DIoU. None is plain IoU. Darknet's `greedynms` is 0.6, and its `diounms` is `beta_nms`.

    Returns:
        A named tuple of `boxes` [..., M, 4] and `scores`, `class_id`, `box_index` and `valid` [..., M], where
        M is `max_detections`. Entries that are not valid hold zeros, and -1 as class and index.

    Example:
        >>> boxes = jnp.array([[0, 0, 10, 10], [1, 0, 10, 10], [20, 0, 30, 10]])
        >>> print(jdl.ops.nms(boxes, jnp.array([[0.8], [0.9], [0.5]]), max_detections=3).box_index)
        [ 1  2 -1]
    """
    boxes = checks.boxes("nms", "boxes", boxes)
    scores = checks.floats("nms", "scores", scores)
    if boxes.ndim < 2 or scores.shape[:-1] != boxes.shape[:-1] or scores.shape[-1] == 0:
        raise ShapeError(
            f"nms: boxes must be [..., K, 4] and scores [..., K, classes], not {boxes.shape} and {scores.shape}"
        )
    count = checks.positive("nms", "max_detections", max_detections)
    selection = _select(boxes, scores, score_threshold, iou_threshold, count, distance_exponent)
    chex.assert_shape(selection.boxes, (*boxes.shape[:-2], count, 4))
    return selection


@functools.partial(jax.jit, static_argnums=(4, 5))
def _select(
    boxes: jax.Array, scores: jax.Array, min_score: float, overlap: float, count: int, exponent: float | None
) -> Selection:
    if boxes.ndim > 2:
        return jax.vmap(lambda b, s: _select(b, s, min_score, overlap, count, exponent))(boxes, scores)
    # A candidate that is never chosen, so that K = 0 needs no case of its own.
    boxes = jnp.pad(boxes, ((0, 1), (0, 0)))
    scores = jnp.pad(scores, ((0, 1), (0, 0)), constant_values=-jnp.inf)
    fixed_boxes, fixed_scores = jax.lax.stop_gradient((boxes, scores))

    def pick(state: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, ...]]:
        remaining, best_of_class = state
        class_id = best_of_class.argmax()
        row = remaining[class_id]
        index = row.argmax()
        suppressed = suppresses(fixed_boxes[index][None], fixed_boxes, overlap, exponent)
        rest = jnp.where(suppressed | (jnp.arange(row.size) == index), -jnp.inf, row)
        state = remaining.at[class_id].set(rest), best_of_class.at[class_id].set(rest.max())
        return state, (class_id, index, row[index] > -jnp.inf)

    remaining = jnp.where(fixed_scores > min_score, fixed_scores, -jnp.inf).T
    class_id, index, valid = jax.lax.scan(pick, (remaining, remaining.max(1)), length=count)[1]
    return Selection(
        jnp.where(valid[:, None], boxes[index], 0),
        jnp.where(valid, scores[index, class_id], 0),
        jnp.where(valid, class_id, -1),
        jnp.where(valid, index, -1),
        valid,
    )
