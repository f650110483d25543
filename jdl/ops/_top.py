"""The best detections of a head that needs no NMS."""

import chex
import jax
import jax.numpy as jnp

from jdl._backend.overlaps import Selection
from jdl._backend.sharding import per_shard
from jdl._base import checks
from jdl._base.errors import ShapeError


def top_detections(
    boxes: jax.Array, scores: jax.Array, *, max_detections: int = 300, score_threshold: float = 0.0
) -> Selection:
    """Selects the best pairs of a box and a class, for a one-to-one head (Wang et al., 2024, arXiv:2405.14458).

    Nothing is suppressed, and one box may be reported under several classes.

    Args:
        boxes: [N, K, 4].
        scores: [N, K, classes].
        max_detections: the length of the result.
        score_threshold: only scores above this count.

    Returns:
        The same named tuple as `nms`: `boxes` [N, M, 4], and `scores`, `class_id`, `box_index` and `valid` [N, M],
        best first. Entries that are not valid hold zeros, and -1 as class and index.

    Example:
        >>> scores = jnp.array([[[0.1, 0.8], [0.9, 0.2]]])
        >>> kept = jdl.ops.top_detections(jnp.zeros((1, 2, 4)), scores, max_detections=3, score_threshold=0.25)
        >>> print(kept.box_index, kept.class_id)
        [[ 1  0 -1]] [[ 0  1 -1]]
    """
    boxes = checks.boxes("top_detections", "boxes", boxes)
    scores = checks.floats("top_detections", "scores", scores, "NKC")
    if boxes.shape[:-1] != scores.shape[:-1] or 0 in scores.shape[1:]:
        raise ShapeError(
            f"top_detections: boxes must be [N, K, 4] and scores [N, K, classes], not {boxes.shape} and {scores.shape}"
        )
    count = checks.positive("top_detections", "max_detections", max_detections)
    cells, classes = scores.shape[1:]

    def select(boxes: jax.Array, scores: jax.Array) -> Selection:
        scores = jnp.where(scores > score_threshold, scores, -jnp.inf)  # A NaN would rank first.
        # The best pairs lie in the cells with the best maxima, and sorting those alone is far cheaper.
        rows = jax.lax.top_k(scores.max(2), min(count, cells))[1]
        pairs = jnp.take_along_axis(scores, rows[..., None], 1).reshape(scores.shape[0], rows.shape[1] * classes)
        pairs = jnp.pad(pairs, ((0, 0), (0, max(count - pairs.shape[1], 0))), constant_values=-jnp.inf)
        best, place = jax.lax.top_k(pairs, count)
        valid = best > score_threshold
        index = jnp.take_along_axis(rows, jnp.where(valid, place // classes, 0), 1)
        return Selection(
            jnp.where(valid[..., None], jnp.take_along_axis(boxes, index[..., None], 1), 0),
            jnp.where(valid, best, 0),
            jnp.where(valid, place % classes, -1),
            jnp.where(valid, index, -1),
            valid,
        )

    selection = per_shard(select, boxes, scores, batched=(0, 1))
    chex.assert_shape(selection.boxes, (boxes.shape[0], count, 4))
    return selection
