"""Greedy non-maximum suppression, with a result of fixed size for jit."""

import functools

import chex
import jax
import jax.numpy as jnp

from jdl._backend.overlaps import Selection, suppresses
from jdl._backend.rotated import rotated_iou
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl.ops._rotated_boxes import checked_rotated


def nms(
    boxes: jax.Array,
    scores: jax.Array,
    *,
    labels: jax.Array | None = None,
    across_classes: bool = False,
    max_detections: int = 100,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
    distance_exponent: float | None = None,
) -> Selection:
    """Greedy non-maximum suppression with a result of fixed size, for use under jit and vmap.

    The result is exactly the best `max_detections` of a full NMS: no candidates are dropped beforehand.
    With a score for each class, one box may be reported under several classes, and ties go to the lower class and
    then the lower box. With `labels` or `across_classes`, a box is reported at most once, and ties go to the lower box.

    Args:
        boxes: [..., K, 4], with any batch axes.
        scores: [..., K, classes], or [..., K] for one score a box.
        labels: [..., K], the class of each box when it has one score. A negative one marks padding, which is never
            kept. None puts such boxes in class 0.
        across_classes: let a box suppress those of other classes too. Each box then takes only its best class.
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
        >>> scores = jnp.array([0.8, 0.9, 0.5])
        >>> print(jdl.ops.nms(boxes, scores, labels=jnp.array([7, 2, 2]), max_detections=3).class_id)
        [2 7 2]
    """
    limits = max_detections, score_threshold, iou_threshold
    return _nms("nms", checks.boxes("nms", "boxes", boxes), scores, labels, across_classes, *limits, distance_exponent)


def rotated_nms(
    boxes: jax.Array,
    scores: jax.Array,
    *,
    labels: jax.Array | None = None,
    across_classes: bool = False,
    max_detections: int = 100,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
) -> Selection:
    """`nms` for rotated boxes. It is greedy, and uses their exact IoU.

    Args:
        boxes: [..., K, 5], as (x, y, width, height, angle) in pixels and radians.
        scores: [..., K, classes], or [..., K] for one score a box.
        labels: [..., K], the class of each box when it has one score. A negative one marks padding.
        across_classes: let a box suppress those of other classes too. Each box then takes only its best class.
        max_detections: the length of the result.
        score_threshold: only scores above this count.
        iou_threshold: a box is suppressed if it overlaps a better one that was kept by more than this.

    Returns:
        The same named tuple as `nms`, with `boxes` [..., M, 5].

    Example:
        >>> boxes = jnp.array([[0, 0, 40, 10, 0.8], [0, 0, 40, 10, 0.7], [0, 0, 40, 10, -0.8]])
        >>> print(jdl.ops.rotated_nms(boxes, jnp.array([0.8, 0.9, 0.5]), max_detections=3).box_index)
        [ 1  2 -1]
    """
    boxes = checked_rotated("rotated_nms", "boxes", boxes)
    return _nms("rotated_nms", boxes, scores, labels, across_classes, max_detections, score_threshold, iou_threshold)


def _nms(
    op: str,
    boxes: jax.Array,
    scores: jax.Array,
    labels: jax.Array | None,
    across_classes: bool,
    max_detections: int,
    score_threshold: float,
    iou_threshold: float,
    distance_exponent: float | None = None,
) -> Selection:
    scores = checks.floats(op, "scores", scores)
    one_score = scores.shape == boxes.shape[:-1]
    if boxes.ndim < 2 or not (one_score or (scores.shape[:-1] == boxes.shape[:-1] and scores.shape[-1] != 0)):
        raise ShapeError(
            f"{op}: boxes must be [..., K, {boxes.shape[-1]}] and scores [..., K, classes] or [..., K], not "
            f"{boxes.shape} and {scores.shape}"
        )
    if labels is not None:
        labels = checks.array(op, "labels", labels)
        if not one_score or labels.shape != scores.shape or not jnp.issubdtype(labels.dtype, jnp.integer):
            raise ShapeError(
                f"{op}: boxes of shape {boxes.shape} need scores and integer labels of shape {boxes.shape[:-1]}, not "
                f"scores {scores.shape} and {labels.dtype} labels {labels.shape}"
            )
        labels = labels.astype(jnp.int32)
    if one_score:
        scores = scores[..., None]
    elif across_classes:
        scores, labels = _best_class(scores)
    count = checks.positive(op, "max_detections", max_detections)
    selection = _select(boxes, scores, labels, score_threshold, iou_threshold, count, distance_exponent, across_classes)
    chex.assert_shape(selection.boxes, (*boxes.shape[:-2], count, boxes.shape[-1]))
    return selection


def _best_class(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each box's best score, [..., K, 1], and its class. A NaN must not hide the box's other scores."""
    scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
    return scores.max(-1, keepdims=True), scores.argmax(-1)


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _select(
    boxes: jax.Array,
    scores: jax.Array,
    labels: jax.Array | None,
    min_score: float,
    overlap: float,
    count: int,
    exponent: float | None,
    across_classes: bool,
) -> Selection:
    """With labels, `scores` has one column, and the labels say which boxes compete and what they are reported as."""
    if boxes.ndim > 2:
        options = (min_score, overlap, count, exponent, across_classes)
        return jax.vmap(lambda *arrays: _select(*arrays, *options))(boxes, scores, labels)
    # Adds a candidate that is never chosen, so that K = 0 needs no special case.
    boxes = jnp.pad(boxes, ((0, 1), (0, 0)))
    scores = jnp.pad(scores, ((0, 1), (0, 0)), constant_values=-jnp.inf)
    if labels is not None:
        labels = jnp.pad(labels, (0, 1))
        scores = jnp.where(labels[:, None] < 0, -jnp.inf, scores)
    fixed_boxes, fixed_scores = jax.lax.stop_gradient((boxes, scores))

    def pick(state: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, ...]]:
        remaining, best_of_class = state
        class_id = best_of_class.argmax()
        row = remaining[class_id]
        index = row.argmax()
        pairs = fixed_boxes[index][None], fixed_boxes
        suppressed = rotated_iou(*pairs) > overlap if boxes.shape[1] == 5 else suppresses(*pairs, overlap, exponent)
        if labels is not None and not across_classes:
            suppressed &= labels == labels[index]
        rest = jnp.where(suppressed | (jnp.arange(row.size) == index), -jnp.inf, row)
        state = remaining.at[class_id].set(rest), best_of_class.at[class_id].set(rest.max())
        return state, (class_id, index, row[index] > -jnp.inf)

    remaining = jnp.where(fixed_scores > min_score, fixed_scores, -jnp.inf).T
    class_id, index, valid = jax.lax.scan(pick, (remaining, remaining.max(1)), length=count)[1]
    return Selection(
        jnp.where(valid[:, None], boxes[index], 0),
        jnp.where(valid, scores[index, class_id], 0),
        jnp.where(valid, class_id if labels is None else labels[index], -1),
        jnp.where(valid, index, -1),
        valid,
    )
