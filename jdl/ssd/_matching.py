"""Which truth each prior should predict."""

import chex
import jax
import jax.numpy as jnp

from jdl._backend.sharding import mesh_of
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError
from jdl.ops import box_iou
from jdl.ssd._coding import Priors


def match_priors(
    priors: Priors,
    boxes: jax.Array,
    labels: jax.Array,
    *,
    padding_label: int,
    iou_threshold: float = 0.5,
    contested: str = "greedy",
) -> jax.Array:
    """Returns [..., K]: the index of each prior's truth, or -1 for the background.

    Each truth is forced onto its best prior. Any other prior takes its best truth if their IoU is at least
    `iou_threshold`. Ties go to the lower index.

    Args:
        priors: [K, 4], as (x1, y1, x2, y2) in fractions of the input.
        boxes: [..., T, 4], the truths.
        labels: [..., T]. Padding is left out, and so is a box that overlaps no prior.
        padding_label: the label that marks padding: -1 if classes count from 0, and 0 if they count from 1.
        iou_threshold: a prior that overlaps a truth by at least this is matched to it.
        contested: what happens when truths share a best prior. With "greedy" the better overlap takes it and the
            other takes its next best, as in Caffe. With "last" the later truth takes it and the earlier has no forced
            prior, as in amdegroot and torchvision.

    Example:
        >>> priors = jnp.array([[0, 0, 0.5, 1], [0.5, 0, 1, 1]])
        >>> print(jdl.ssd.match_priors(priors, jnp.array([[0.6, 0.1, 0.7, 0.2]]), jnp.array([3]), padding_label=-1))
        [-1  0]
    """
    checks.choice("match_priors", "contested", contested, ("greedy", "last"))
    priors = checks.boxes("match_priors", "priors", priors)
    boxes = checks.boxes("match_priors", "boxes", boxes)
    labels = checks.array("match_priors", "labels", labels)
    if priors.ndim != 2 or boxes.ndim < 2 or labels.shape != boxes.shape[:-1] or labels.dtype.kind not in "iu":
        raise ShapeError(
            "match_priors: needs priors [K, 4], boxes [..., T, 4] and integer labels [..., T], "
            f"not {priors.shape}, {boxes.shape} and {labels.dtype} {labels.shape}"
        )
    labels = from_one("match_priors", labels, padding_label)

    def match(boxes: jax.Array, labels: jax.Array) -> jax.Array:
        if boxes.ndim > 2:
            return jax.vmap(match)(boxes, labels)
        if not len(boxes):
            return jnp.full(len(priors), -1)
        overlaps = jnp.where(labels[:, None] > 0, box_iou(boxes[:, None], priors[None]), -1)
        forced = (_force_greedily if contested == "greedy" else _force_the_last)(overlaps)
        return jnp.where(forced >= 0, forced, jnp.where(overlaps.max(0) >= iou_threshold, overlaps.argmax(0), -1))

    with mesh_of(boxes, labels):
        matches = match(jax.lax.stop_gradient(boxes), labels)
    chex.assert_shape(matches, (*labels.shape[:-1], len(priors)))
    return matches


def from_one(op: str, labels: jax.Array, padding_label: int) -> jax.Array:
    """Returns labels that count from 1, with 0 for padding."""
    if padding_label not in (0, -1):
        raise JdlError(f"{op}: padding_label must be -1 or 0, not {padding_label!r}")
    return labels - padding_label


def _force_the_last(overlaps: jax.Array) -> jax.Array:
    truths, priors = jnp.indices(overlaps.shape, sparse=True)
    return jnp.where((overlaps.argmax(1, keepdims=True) == priors) & (overlaps > 0), truths, -1).max(0)


def _force_greedily(overlaps: jax.Array) -> jax.Array:
    truths, priors = jnp.indices(overlaps.shape, sparse=True)

    def take_best_pair(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        free, forced = state
        truth, prior = jnp.unravel_index(free.argmax(), free.shape)
        return jnp.where((truths == truth) | (priors == prior), -1, free), jnp.where(priors[0] == prior, truth, forced)

    none = jnp.full_like(overlaps[0], -1, int)
    return jax.lax.while_loop(lambda state: state[0].max() > 0, take_best_pair, (overlaps, none))[1]
