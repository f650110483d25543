"""Decoding, comparing and training the keypoints of an anchor-free head."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.dtypes import widen
from jdl._backend.overlaps import area, ratio
from jdl._backend.sharding import replicated_result
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError
from jdl.ops._anchor_free import RULES, checked_grid
from jdl.ops._boxes import at_least_float32, paired
from jdl.ops._targets import checked_assignment, cross_entropy, is_sound_assignment, nan_unless, take_rows

Sigmas = jax.Array | np.ndarray | Sequence[float]

_KEYPOINT_GAIN = 12.0
_CONFIDENCE_GAIN = 1.0


class KeypointLoss(NamedTuple):
    keypoints: jax.Array
    confidence: jax.Array


def decode_keypoints(
    keypoint_logits: jax.Array, input_size: Size, *, strides: Sequence[int] = (8, 16, 32), rule: str = "yolov8"
) -> jax.Array:
    """Decodes each cell's keypoints. They are not clipped.

    Args:
        keypoint_logits: [N, K, P, 2 or 3]: x, y, and optionally a confidence. The K cells are in the order of
            `grid_points`.
        input_size: (height, width) of the network's input.
        strides: each map's stride, the finest first.
        rule: how a logit v becomes pixels. "yolov8", which YOLO11 shares, is (2 v + column) * stride, and "yolo26" is
            (v + column + 0.5) * stride.

    Returns:
        The same shape: x and y in fractions of the input, and the confidence from 0 to 1.

    Example:
        >>> print(jdl.ops.decode_keypoints(jnp.array([[[[0.25, 0.5, 0.0]]]]), 8, strides=[8]))
        [[[[0.5 1.  0.5]]]]
    """
    logits, scale, origin = _checked_head("decode_keypoints", keypoint_logits, input_size, strides, rule)
    places = logits[..., :2] * scale + origin
    return places if logits.shape[3] == 2 else jnp.concatenate([places, jax.nn.sigmoid(logits[..., 2:])], -1)


def keypoint_similarity(predicted: jax.Array, truths: jax.Array, areas: jax.Array, *, sigmas: Sigmas) -> jax.Array:
    """Computes COCO's object keypoint similarity (OKS).

    It is the mean over the labelled points of exp(-distance^2 / (8 sigma^2 area)), or 0 if none is labelled. The
    leading axes broadcast, so for all pairs pass `predicted[:, None]`, `truths[None]` and `areas[None]`.

    Args:
        predicted: [..., P, 2 or 3], as (x, y) in pixels. A confidence is ignored.
        truths: [..., P, 3], as (x, y, visibility), where 0 is unlabelled. With [..., P, 2] all points are labelled.
        areas: the truths' areas in square pixels, with the truths' leading axes.
        sigmas: [P], each point's tolerance relative to the object's size.

    Example:
        >>> predicted, truths = jnp.array([[3, 4], [9, 9]]), jnp.array([[0, 0, 2], [0, 0, 0]])
        >>> print(f"{jdl.ops.keypoint_similarity(predicted, truths, 312.5, sigmas=[0.1, 0.1]):.3f}")
        0.368
    """
    op = "keypoint_similarity"
    predicted = at_least_float32(checks.array(op, "predicted", predicted))
    truths = checks.array(op, "truths", truths).astype(predicted.dtype)
    areas = checks.array(op, "areas", areas).astype(predicted.dtype)
    points = predicted.shape[-2] if predicted.ndim > 1 else None
    if not {predicted.shape[-2:], truths.shape[-2:]} <= {(points, 2), (points, 3)} or areas.shape != truths.shape[:-2]:
        raise ShapeError(
            f"{op}: needs predicted [..., P, 2 or 3], truths [..., P, 2 or 3] and one area for each truth, not "
            f"{predicted.shape}, {truths.shape} and {areas.shape}"
        )
    predicted, truths = paired(op, predicted, truths, 2)
    labelled = truths[..., 2] > 0 if truths.shape[-1] == 3 else jnp.ones_like(truths[..., 0], bool)
    offsets = jnp.where(labelled[..., None], predicted[..., :2] - truths[..., :2], 0)
    areas = jnp.expand_dims(areas, range(truths.ndim - 2 - areas.ndim))
    return _labelled_mean(jnp.exp(-_error(offsets, areas, _checked_sigmas(op, sigmas, predicted))), labelled)


def keypoint_loss(
    keypoint_logits: jax.Array,
    keypoints: jax.Array,
    boxes: jax.Array,
    assigned: jax.Array,
    input_size: Size,
    *,
    sigmas: Sigmas,
    strides: Sequence[int] = (8, 16, 32),
    rule: str = "yolov8",
) -> KeypointLoss:
    """Computes the terms of YOLOv8-pose as the scalars (`keypoints`, `confidence`), to add to `task_aligned_loss`.

    `keypoints` is 12 * (1 - `keypoint_similarity`), with the area of the truth's box, or 0 for a truth with no labelled
    point. `confidence` is the mean binary cross-entropy of the confidences against "is labelled", or 0 for a head that
    has none. Each is a mean over the batch's assigned cells, or 0 if there are none. An index that is no truth, or
    truths in pixels, make the loss NaN.

    Args:
        keypoint_logits: [N, K, P, 2 or 3], as `decode_keypoints` takes them.
        keypoints: the truths' points, [N, T, P, 3]: x and y in fractions of the input, and a visibility that is 0 for
            an unlabelled point. With [N, T, P, 2] all points are labelled.
        boxes: the truths' boxes, [N, T, 4], as (x1, y1, x2, y2) in fractions of the input.
        assigned: [N, K], each cell's truth or -1, from `task_aligned_loss(..., return_assignment=True)`.
        input_size: (height, width) of the network's input.
        sigmas: [P], each point's tolerance relative to the object's size. 1 / P is usual where none are known.
        strides: each map's stride, the finest first.
        rule: "yolov8" or "yolo26", as in `decode_keypoints`.

    Example:
        >>> logits, keypoints = jnp.array([[[[0.25, 0.25, 0.0]]]]), jnp.array([[[[0.5, 0.5, 2]]]])
        >>> loss = jdl.ops.keypoint_loss(logits, keypoints, [[[0, 0, 1, 1]]], [[0]], 8, sigmas=[0.1], strides=[8])
        >>> print(f"{loss.keypoints:.3f} {loss.confidence:.3f}")
        0.000 0.693
    """
    op = "keypoint_loss"
    logits, scale, origin = _checked_head(op, keypoint_logits, input_size, strides, rule)
    keypoints = checks.array(op, "keypoints", keypoints).astype(logits.dtype)
    boxes, assigned = checked_assignment(op, logits.shape[:2], boxes, assigned)
    if keypoints.shape == (*boxes.shape[:2], logits.shape[2], 2):
        keypoints = jnp.concatenate([keypoints, jnp.ones_like(keypoints[..., :1])], -1)
    if keypoints.shape != (*boxes.shape[:2], logits.shape[2], 3):
        raise ShapeError(
            f"{op}: boxes of shape {boxes.shape} and logits of shape {logits.shape} need keypoints of shape "
            f"{(*boxes.shape[:2], logits.shape[2], 3)}, not {keypoints.shape}"
        )
    terms = functools.partial(_terms, size=checks.per_axis(op, "input_size", input_size, 2))
    arrays = logits, keypoints, boxes, assigned, _checked_sigmas(op, sigmas, logits)
    return replicated_result(terms, *arrays, jnp.asarray(scale), jnp.asarray(origin))


@functools.partial(jax.jit, static_argnames="size")
def _terms(
    logits: jax.Array,
    keypoints: jax.Array,
    boxes: jax.Array,
    assigned: jax.Array,
    sigmas: jax.Array,
    scale: jax.Array,
    origin: jax.Array,
    *,
    size: tuple[int, ...],
) -> KeypointLoss:
    height, width = size
    are_sound = is_sound_assignment(boxes, assigned).all()
    keypoints, areas = jax.lax.stop_gradient((keypoints, area(boxes).astype(logits.dtype) * (height * width)))
    wanted, areas = take_rows(keypoints, assigned), take_rows(areas, assigned)
    labelled = wanted[..., 2] > 0
    offsets = jnp.where(labelled[..., None], logits[..., :2] * scale + origin - wanted[..., :2], 0)
    errors = _error(offsets * np.array([width, height], logits.dtype, ndmin=4), areas, sigmas)
    misses = _labelled_mean(1 - jnp.exp(-errors), labelled).sum()
    doubts = cross_entropy(logits[..., 2:], labelled[..., None].astype(logits.dtype))
    doubts = jnp.where(assigned[..., None, None] >= 0, doubts, 0).sum() / logits.shape[2]
    # Points may lie off the image, but in pixels they all lie far from it.
    is_near = labelled & (jnp.abs(wanted[..., 0] - 0.5) < 1) & (jnp.abs(wanted[..., 1] - 0.5) < 1)
    are_sound &= is_near.any() | ~labelled.any()
    cells = nan_unless(are_sound, jnp.maximum((assigned >= 0).sum(), 1).astype(logits.dtype))
    return KeypointLoss(_KEYPOINT_GAIN * misses / cells, _CONFIDENCE_GAIN * doubts / cells)


def _checked_head(
    op: str, logits: jax.Array, input_size: Size, strides: Sequence[int], rule: str
) -> tuple[jax.Array, np.ndarray, np.ndarray]:
    """Returns the logits, and the scale and the origin [1, K, 1, 2] that take them to fractions of the input."""
    checks.choice(op, "rule", rule, RULES)
    logits = widen(checks.floats(op, "keypoint_logits", logits))
    points, steps, extent = checked_grid(op, input_size, strides)
    if logits.ndim != 4 or logits.shape[1] != len(points) or logits.shape[3] not in (2, 3):
        raise ShapeError(
            f"{op}: an input of {extent[1]:.0f}x{extent[0]:.0f} with strides {tuple(strides)} needs keypoint_logits "
            f"[N, {len(points)}, P, 2 or 3], not {logits.shape}"
        )
    scale, origin = (2 * steps[:, None], points - steps[:, None] / 2) if rule == "yolov8" else (steps[:, None], points)
    return (
        logits,
        (scale / extent)[None, :, None].astype(logits.dtype),
        (origin / extent)[None, :, None].astype(logits.dtype),
    )


def _checked_sigmas(op: str, sigmas: Sigmas, points: jax.Array) -> jax.Array:
    values = checks.array(op, "sigmas", sigmas).astype(points.dtype)
    if values.shape != points.shape[-2:-1]:
        raise ShapeError(f"{op}: sigmas must have shape ({points.shape[-2]},), one for each point, not {values.shape}")
    if not isinstance(sigmas, jax.Array) and not all(each > 0 for each in sigmas):
        raise JdlError(f"{op}: sigmas must be positive, not {sigmas}")
    return values


def _error(offsets: jax.Array, areas: jax.Array, sigmas: jax.Array) -> jax.Array:
    """Returns the exponent of OKS, [..., P], for offsets [..., P, 2] and areas [...]."""
    spread = 8 * jnp.expand_dims(sigmas, range(areas.ndim)) ** 2 * (areas[..., None] + 1e-9)
    return (offsets[..., 0] ** 2 + offsets[..., 1] ** 2) / spread


def _labelled_mean(values: jax.Array, labelled: jax.Array) -> jax.Array:
    return ratio(jnp.where(labelled, values, 0).sum(-1), labelled.sum(-1).astype(values.dtype))
