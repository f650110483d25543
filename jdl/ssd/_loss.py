"""The MultiBox loss, with hard negative mining."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jdl._backend.dtypes import widen
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl.ssd._coding import VARIANCES, Priors, Variances, encode_boxes
from jdl.ssd._matching import from_one, match_priors


class MultiBoxLoss(NamedTuple):
    location: jax.Array
    confidence: jax.Array


def multibox_loss(
    codes: jax.Array,
    logits: jax.Array,
    priors: Priors,
    boxes: jax.Array,
    labels: jax.Array,
    *,
    padding_label: int,
    iou_threshold: float = 0.5,
    negative_ratio: float = 3.0,
    contested: str = "greedy",
    variances: Variances = VARIANCES,
) -> MultiBoxLoss:
    """Computes SSD's loss as the scalars (`location`, `confidence`). Train on their sum.

    `location` is smooth L1 on the codes of the matched priors. `confidence` is cross-entropy on those and on
    each image's hardest background priors, `negative_ratio` for each match. Both are divided by the matches
    in the whole batch. An image with no truths adds nothing. A label that is no class makes the loss NaN.

    Args:
        codes: [N, K, 4], from a `MultiBoxHead`.
        logits: [N, K, classes], with the background first.
        priors: [K, 4], as (x1, y1, x2, y2) in fractions of the input.
        boxes: the truths, [N, T, 4], as (x1, y1, x2, y2) in fractions of the input.
        labels: their classes, [N, T].
        padding_label: -1 takes labels as `jdl.data.Batch` and the other losses have them: classes count from 0, and
            class 0 is logit 1. With 0, classes count from 1, as the logits do.
        iou_threshold: a prior that overlaps a truth by at least this is matched to it.
        negative_ratio: the number of hard background priors for each match.
        contested: "greedy" (Caffe) or "last" (PyTorch), for truths that share a best prior. See `match_priors`.
        variances: the divisors of the centre's code and of the size's code.

    Example:
        >>> priors = jnp.array([[0, 0, 0.5, 1], [0.5, 0, 1, 1]])
        >>> loss = jdl.ssd.multibox_loss(
        ...     jnp.zeros((1, 2, 4)), jnp.zeros((1, 2, 2)), priors, priors[None, :1], jnp.array([[0]]),
        ...     padding_label=-1,
        ... )
        >>> print(f"{loss.location:.3f} {loss.confidence:.3f}")
        0.000 1.386
    """
    codes = checks.floats("multibox_loss", "codes", codes, "NK4")
    logits = checks.floats("multibox_loss", "logits", logits, "NKC")
    boxes = checks.array("multibox_loss", "boxes", boxes, "NT4")
    labels = checks.array("multibox_loss", "labels", labels, "NT")
    if boxes.shape != (*labels.shape, 4):
        raise ShapeError(
            f"multibox_loss: needs boxes [N, T, 4] and labels [N, T], not {boxes.shape} and {labels.shape}"
        )
    labels = from_one("multibox_loss", labels, padding_label)
    matches = match_priors(priors, boxes, labels, iou_threshold=iou_threshold, contested=contested, padding_label=0)
    if codes.shape != (*matches.shape, 4) or logits.shape[:2] != matches.shape:
        raise ShapeError(
            f"multibox_loss: {len(boxes)} images and {len(priors)} priors need codes {(*matches.shape, 4)} and "
            f"logits {(*matches.shape, 'classes')}, not {codes.shape} and {logits.shape}"
        )
    # The background takes a row after the truths, so that nothing is ever read from padding.
    positive = matches >= 0
    rows = jnp.where(matches >= 0, matches, boxes.shape[1])
    targets = jnp.take_along_axis(jnp.pad(boxes, ((0, 0), (0, 1), (0, 0))), rows[..., None], 1)
    classes = jnp.take_along_axis(jnp.pad(labels, ((0, 0), (0, 1))), rows, 1)

    error = jnp.abs(widen(codes) - encode_boxes(targets, priors, variances=variances))
    location = jnp.where(error < 1, error**2 / 2, error - 0.5).sum(-1)
    entropy = -jnp.take_along_axis(jax.nn.log_softmax(widen(logits)), classes[..., None], -1, mode="fill")[..., 0]
    hardness_rank = jnp.argsort(jnp.argsort(jnp.where(positive, jnp.inf, -jax.lax.stop_gradient(entropy))))
    wanted = jnp.floor(negative_ratio * positive.sum(1, keepdims=True, dtype=entropy.dtype))
    chosen = positive | (hardness_rank < wanted.astype(hardness_rank.dtype))
    count = jnp.maximum(positive.sum(dtype=entropy.dtype), 1) * jnp.where((labels < 0).any(), jnp.nan, 1)
    return MultiBoxLoss(jnp.where(positive, location, 0).sum() / count, jnp.where(chosen, entropy, 0).sum() / count)
