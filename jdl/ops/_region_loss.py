"""The loss of YOLOv2's [region] head."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.grids import Anchors, place_on_grid, split_anchors
from jdl._base import checks
from jdl._base.dialects import DIALECTS, WARM_UP_IMAGES
from jdl.ops._boxes import box_iou
from jdl.ops._targets import HeadLoss, Truths, corners, cross_entropy, half_square, size_overlap, sum_over_images


@dataclasses.dataclass(frozen=True, kw_only=True)
class RegionOptions:
    """The keys of a [region] section that shape its loss, with Darknet's defaults.

    Attributes:
        softmax: score the classes with a softmax.
        bias_match: assign a truth by its overlap with the anchors, and not with the predicted boxes.
        rescore: a positive's objectness learns the IoU of its box instead of 1.
        thresh: a box that overlaps a truth by more than this is not taught that it is empty.
        coord_scale: the weight of the box term.
        object_scale: the weight of the positives' objectness.
        noobject_scale: the weight of the other boxes' objectness.
        class_scale: the weight of the class term.
        dialect: "alexeyab" squares the error of each sigmoid. "pjreddie" takes its cross-entropy, and weights small
            boxes more.

    Example:
        >>> jdl.ops.RegionOptions(softmax=True, object_scale=5.0).thresh
        0.5
    """

    softmax: bool = False
    bias_match: bool = False
    rescore: bool = False
    thresh: float = 0.5
    coord_scale: float = 1.0
    object_scale: float = 1.0
    noobject_scale: float = 1.0
    class_scale: float = 1.0
    dialect: str = "alexeyab"


def region_loss(
    raw: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    anchors: Anchors,
    *,
    seen: jax.Array | int = WARM_UP_IMAGES,
    options: RegionOptions | None = None,
) -> HeadLoss:
    """Computes the loss of a [region] head as the scalars (`box`, `objectness`, `classes`), summed over the batch.

    The gradient of the terms' sum is exactly minus Darknet's `delta`.

    Args:
        raw: [N, H, W, A * (5 + classes)], the head's input.
        boxes: the truths, [N, T, 4], as (x1, y1, x2, y2) in fractions of the input.
        labels: their classes, [N, T], from 0. Label -1 marks padding.
        anchors: [A, 2], as (width, height) in cells of the grid.
        seen: the images trained on so far. Below 12800, boxes without a truth are drawn to their anchors.
        options: the section's keys; by default Darknet's defaults.

    Example:
        >>> boxes, labels = jnp.array([[[0.25, 0.25, 0.75, 0.75]]]), jnp.array([[1]])
        >>> options = jdl.ops.RegionOptions(softmax=True)
        >>> loss = jdl.ops.region_loss(jnp.zeros((1, 1, 1, 7)), boxes, labels, [(0.5, 0.5)], options=options)
        >>> print(f"{loss.box:.3f} {loss.objectness:.3f} {loss.classes:.3f}")
        0.000 0.125 0.693
    """
    options = options or RegionOptions()
    checks.choice("region_loss", "dialect", options.dialect, DIALECTS)
    entries, sizes = split_anchors("region_loss", raw, anchors, 5)
    sizes /= np.array([entries.shape[2:0:-1]], sizes.dtype)
    loss = functools.partial(_image_loss, options=options)
    return sum_over_images("region_loss", loss, entries, boxes, labels, sizes, seen < WARM_UP_IMAGES)


def _image_loss(
    entries: jax.Array, truths: Truths, anchors: jax.Array, warming: jax.Array, options: RegionOptions
) -> HeadLoss:
    pjreddie = options.dialect == "pjreddie"

    def error(logits: jax.Array, targets: jax.Array | float) -> jax.Array:
        return cross_entropy(logits, targets) if pjreddie else half_square(jax.nn.sigmoid(logits), targets)

    def box_error(raw: jax.Array, offsets: jax.Array | float, growth: jax.Array | float) -> jax.Array:
        return (error(raw[..., :2], offsets) + half_square(raw[..., 2:4], growth)).sum(-1)

    fixed = jax.lax.stop_gradient(entries)[None]
    predicted = place_on_grid(jax.nn.sigmoid(fixed[..., :2]), jnp.exp(fixed[..., 2:4]), anchors, (1, 1))[0]
    row, column, offsets = truths.cells(*entries.shape[:2])
    rivals = anchors[None] if options.bias_match else predicted[row, column, :, 2:]
    slot = size_overlap(truths.boxes[:, None, 2:], rivals).argmax(1)
    index = (row, column, slot)
    numbers = jnp.arange(len(slot))
    last = jnp.full(entries.shape[:3], -1).at[index].max(jnp.where(truths.real, numbers, -1))
    own = entries[index]
    counted = last[index] == numbers
    free = last < 0

    box = options.coord_scale * box_error(own, offsets, jnp.log(truths.boxes[:, 2:] / anchors[slot]))
    box *= 2 - truths.boxes[:, 2:].prod(-1) if pjreddie else 1
    wanted = box_iou(corners(predicted[index]), corners(truths.boxes)) if options.rescore else 1.0
    objectness = options.object_scale * error(own[:, 4], wanted)
    scores = own[:, 5:]
    one_hot = jax.nn.one_hot(truths.labels, own.shape[1] - 5, dtype=own.dtype)
    if options.softmax:
        classes = -one_hot * jax.nn.log_softmax(scores)
    else:
        classes = (cross_entropy if pjreddie else half_square)(scores, one_hot)

    empty = free & (truths.best_overlap(predicted) <= options.thresh)
    return HeadLoss(
        jnp.where(counted, box, 0).sum() + 0.01 * jnp.where(free & warming, box_error(entries, 0.5, 0), 0).sum(),
        jnp.where(counted, objectness, 0).sum()
        + options.noobject_scale * jnp.where(empty, error(entries[..., 4], 0), 0).sum(),
        options.class_scale * jnp.where(counted, classes.sum(-1), 0).sum(),
    )
