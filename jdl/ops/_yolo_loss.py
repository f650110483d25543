"""The loss of a [yolo] head."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jdl._backend.grids import Anchors, activate_yolo, place_on_grid, split_anchors
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.dialects import DIALECTS
from jdl._base.errors import ShapeError
from jdl.ops._box_gradient import darknet_ascent
from jdl.ops._boxes import KINDS, box_iou
from jdl.ops._targets import HeadLoss, Truths, corners, cross_entropy, half_square, size_overlap, sum_over_images


@dataclasses.dataclass(frozen=True, kw_only=True)
class YoloOptions:
    """The keys of a [yolo] section that shape its loss, with Darknet's defaults, and three of jdl's own.

    Attributes:
        scale_x_y: stretches the centre's range about the middle of its cell.
        new_coords: use Scaled-YOLOv4's coding of boxes.
        ignore_thresh: a box that overlaps a truth by more than this is not taught that it is empty.
        iou_thresh: besides the best anchor, any whose size overlaps a truth's by more than this is a positive.
        iou_loss: the box term: "mse", "iou", "giou", "diou" or "ciou".
        iou_normalizer: the weight of the box term.
        obj_normalizer: the weight of the objectness term.
        cls_normalizer: the weight of a truth's own class. As in Darknet, it counts only with `counters_per_class`.
        max_delta: the limit on each entry of Darknet's box gradient, and on a rare class's weight.
        label_smooth_eps: the classes' targets are 1 - eps / 2 and eps / 2.
        focal_loss: weight the class term as the focal loss does (Lin et al., 2017, arXiv:1708.02002).
        objectness_smooth: a box above `ignore_thresh` learns its IoU as objectness, and every other box learns 0.
        counters_per_class: how often each class occurs. Rarer classes get more weight.
        exact_box_gradient: differentiate the IoU losses truly. Darknet's gradient for them is tens of times larger,
            so this needs an `iou_normalizer` near 3 where a cfg has 0.07. "mse" is exact either way.
        iou_objectness: a positive's objectness learns the IoU of its box instead of 1.
        dialect: "pjreddie" has no `iou_normalizer`, ignores a good box whatever its class scores, and keeps only the
            last box of a slot.

    Example:
        >>> jdl.ops.YoloOptions(iou_loss="ciou", iou_normalizer=3.0, exact_box_gradient=True).ignore_thresh
        0.5
    """

    scale_x_y: float = 1.0
    new_coords: bool = False
    ignore_thresh: float = 0.5
    iou_thresh: float = 1.0
    iou_loss: Literal["mse", "iou", "giou", "diou", "ciou"] = "mse"
    iou_normalizer: float = 0.75
    obj_normalizer: float = 1.0
    cls_normalizer: float = 1.0
    max_delta: float = math.inf
    label_smooth_eps: float = 0.0
    focal_loss: bool = False
    objectness_smooth: bool = False
    counters_per_class: tuple[int, ...] | None = None
    exact_box_gradient: bool = False
    iou_objectness: bool = False
    dialect: str = "alexeyab"


def yolo_loss(
    raw: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
    anchors: Anchors,
    input_size: Size,
    *,
    mask: Sequence[int] | None = None,
    options: YoloOptions | None = None,
) -> HeadLoss:
    """Computes the loss of a [yolo] head as the scalars (`box`, `objectness`, `classes`), summed over the batch.

    The gradient of the terms' sum is minus Darknet's `delta`. With an IoU loss, `box` has the value of the textbook
    loss and Darknet's own gradient, unless the options ask for the exact one. A label that is no class, or a
    centre outside the image, makes the loss NaN.

    Args:
        raw: [N, H, W, A * (5 + classes)], the head's input.
        boxes: the truths, [N, T, 4], as (x1, y1, x2, y2) in fractions of the input.
        labels: their classes, [N, T], from 0. Label -1 marks padding.
        anchors: [num, 2], those of ALL heads, as (width, height) in pixels of the input.
        input_size: (height, width) of the network's input.
        mask: the A anchors that this head predicts; by default all.
        options: the section's keys; by default Darknet's defaults.

    Example:
        >>> boxes, labels = jnp.array([[[0.25, 0.25, 0.75, 0.75]]]), jnp.array([[0]])
        >>> loss = jdl.ops.yolo_loss(jnp.zeros((1, 1, 1, 6)), boxes, labels, [(16, 16)], (32, 32))
        >>> print(f"{loss.objectness:.3f} {loss.classes:.3f}")
        0.693 0.693
    """
    options = options or YoloOptions()
    anchors = checks.array("yolo_loss", "anchors", anchors, "A2")
    slots = np.arange(len(anchors)) if mask is None else np.asarray(mask, int)
    if slots.ndim != 1 or not np.isin(slots, np.arange(len(anchors))).all():
        raise ShapeError(f"yolo_loss: mask must name anchors from 0 to {len(anchors) - 1}, not {mask}")
    entries, _ = split_anchors("yolo_loss", raw, anchors[slots], 5)
    checks.choice("yolo_loss", "iou_loss", options.iou_loss, ("mse", *KINDS))
    checks.choice("yolo_loss", "dialect", options.dialect, DIALECTS)
    counters = options.counters_per_class
    classes = entries.shape[-1] - 5
    if counters is not None and (len(counters) != classes or min(counters) < 1):
        raise ShapeError(f"yolo_loss: counters_per_class needs {classes} counts of at least 1, not {counters}")
    extent = np.array([checks.per_axis("yolo_loss", "input_size", input_size, 2)[::-1]], entries.dtype)
    loss = functools.partial(_image_loss, slots=slots, options=options)
    return sum_over_images("yolo_loss", loss, entries, boxes, labels, anchors.astype(entries.dtype) / extent)


@dataclasses.dataclass(frozen=True)
class _Pairs:
    """Pairs each truth with each anchor of its cell, [T, A]."""

    index: tuple[jax.Array, jax.Array, jax.Array]  # row, column and slot
    positive: jax.Array
    grid: tuple[int, ...]  # (H, W, A)

    def highest(self, values: jax.Array, otherwise: float) -> jax.Array:
        """For each slot [H, W, A], the highest of the values [T, A] of its positive pairs."""
        values = jnp.where(self.positive, values, otherwise)
        return jnp.full(self.grid, otherwise, values.dtype).at[self.index].max(values)

    @property
    def numbers(self) -> jax.Array:
        return jnp.arange(len(self.positive))[:, None]


def _image_loss(
    entries: jax.Array, truths: Truths, anchors: jax.Array, slots: np.ndarray, options: YoloOptions
) -> HeadLoss:
    row, column, offsets = truths.cells(*entries.shape[:2])
    fit = size_overlap(truths.boxes[:, None, 2:], anchors[None])
    chosen = (fit.argmax(1)[:, None] == slots[None]) | (fit[:, slots] > options.iou_thresh)
    index = row[:, None], column[:, None], jnp.arange(len(slots))[None]
    pairs = _Pairs(index, chosen & truths.real[:, None], entries.shape[:3])
    last = pairs.highest(pairs.numbers, -1)

    counters = np.array(options.counters_per_class or [1] * (entries.shape[-1] - 5))
    rarity = jnp.asarray(np.minimum(counters.max() / counters, options.max_delta), entries.dtype)
    rarity = rarity if options.counters_per_class else jnp.ones_like(rarity)
    classes, claimed = _class_loss(entries[..., 5:], truths, pairs, rarity, options)

    own = jnp.where(pairs.positive[..., None], entries[..., :4][pairs.index], 0.5)
    box, overlap = _box_loss(own, truths, offsets, anchors[slots], rarity[truths.labels], entries.shape[:2], options)
    counted = pairs.positive
    if options.dialect == "pjreddie":
        counted &= last[pairs.index] == pairs.numbers
    if options.iou_thresh < 1:
        box /= jnp.maximum(claimed[pairs.index], 1)

    wanted = pairs.highest(overlap, 0) if options.iou_objectness else 1
    positive_weight = rarity[truths.labels[last]]
    objectness = _objectness_loss(entries, truths, anchors[slots], last >= 0, wanted, positive_weight, options)
    return HeadLoss(jnp.where(counted, box, 0).sum(), objectness, classes)


def _error(values: jax.Array, targets: jax.Array, options: YoloOptions) -> jax.Array:
    """Returns an error whose gradient is the probability minus the target, with or without `new_coords`."""
    return (half_square if options.new_coords else cross_entropy)(values, targets)


def _probability(values: jax.Array, options: YoloOptions) -> jax.Array:
    return stop_gradient(values if options.new_coords else jax.nn.sigmoid(values))


def _offsets_and_growth(entries: jax.Array, options: YoloOptions) -> tuple[jax.Array, jax.Array]:
    active = activate_yolo(entries[..., :4], options.scale_x_y, options.new_coords)
    return active[..., :2], 4 * active[..., 2:] ** 2 if options.new_coords else jnp.exp(active[..., 2:])


def _objectness_loss(
    entries: jax.Array,
    truths: Truths,
    anchors: jax.Array,
    positive: jax.Array,
    wanted: jax.Array | int,
    positive_weight: jax.Array,
    options: YoloOptions,
) -> jax.Array:
    predicted = place_on_grid(*_offsets_and_growth(stop_gradient(entries)[None], options), anchors, (1, 1))[0]
    overlap = truths.best_overlap(predicted)
    good = overlap > options.ignore_thresh
    if options.dialect == "alexeyab":
        good &= _probability(entries[..., 5:].max(-1), options) > 0.25
    if options.objectness_smooth:  # Darknet applies this to the positives too.
        target = jnp.where(good, overlap, 0)
        weight = jnp.ones_like(overlap)
    else:
        target = jnp.where(positive, wanted, 0.0)
        weight = jnp.where(positive, positive_weight, jnp.where(good, 0, 1.0))
    return options.obj_normalizer * (weight * _error(entries[..., 4], target, options)).sum()


def _class_loss(
    scores: jax.Array, truths: Truths, pairs: _Pairs, rarity: jax.Array, options: YoloOptions
) -> tuple[jax.Array, jax.Array]:
    """Returns the class loss, and the number of classes whose score each anchor is taught to raise.

    An anchor's first truth sets the target of every class. Each later truth overwrites only that of its own class.
    """
    first = -pairs.highest(-pairs.numbers, -len(truths.labels))
    first_class = jax.nn.one_hot(truths.labels.at[first].get(mode="clip"), scores.shape[-1], dtype=bool)
    is_later = pairs.positive & (first[pairs.index] != pairs.numbers)
    later_class = jnp.zeros(scores.shape, bool).at[(*pairs.index, truths.labels[:, None])].max(is_later)
    probability = _probability(scores, options)
    rarity = rarity[None, None, None]
    eps = options.label_smooth_eps
    if options.focal_loss:
        p = jnp.where(first_class, probability, 0).sum(-1, keepdims=True) + 1e-15
        target = jnp.where(first_class, 1.0, 0)
        weight = (1 - p) * (1 - p - 2 * p * jnp.log(p)) / 2
    else:
        target = jnp.where(first_class, 1 - eps / 2, eps / 2)
        weight = jnp.where(first_class, rarity * (options.cls_normalizer if options.counters_per_class else 1), 1)
    target = jnp.where(later_class, 1 - eps / 2, target)
    weight = jnp.where(later_class, rarity, weight)
    positive = (first < len(truths.labels))[..., None]
    loss = jnp.where(positive, weight * _error(scores, target, options), 0).sum()
    return loss, (target > probability).sum(-1, dtype=scores.dtype)


def _box_loss(
    own: jax.Array,
    truths: Truths,
    offsets: jax.Array,
    anchors: jax.Array,
    rarity: jax.Array,
    grid: tuple[int, ...],
    options: YoloOptions,
) -> tuple[jax.Array, jax.Array]:
    """The loss [T, A] and the IoU [T, A] of the pairs' entries `own` [T, A, 4]."""
    truth = jnp.broadcast_to(truths.boxes[:, None], own.shape)
    place, growth = _offsets_and_growth(own, options)
    shift = (place - offsets[:, None]) / np.array([[grid[::-1]]], own.dtype)
    predicted = jnp.concatenate([truth[..., :2] + shift, growth * anchors[None]], -1)
    overlap = stop_gradient(box_iou(corners(predicted), corners(truth)))
    weight = rarity[:, None] * (options.iou_normalizer if options.dialect == "alexeyab" else 1)

    if options.iou_loss == "mse":
        scale = options.scale_x_y
        ratio = truth[..., 2:] / anchors[None]
        centre = scale * _error(own[..., :2], (offsets[:, None] + (scale - 1) / 2) / scale, options)
        size = half_square(own[..., 2:], jnp.sqrt(ratio / 4) if options.new_coords else jnp.log(ratio))
        return weight * (2 - truth[..., 2:].prod(-1)) * (centre + size).sum(-1), overlap

    textbook = weight * (1 - box_iou(corners(predicted), corners(truth), kind=options.iou_loss))
    if options.exact_box_gradient:
        return textbook, overlap
    delta = weight[..., None] * darknet_ascent(stop_gradient(predicted), truth, options.iou_loss)
    if not options.new_coords:
        delta = delta.at[..., 2:].multiply(growth)
    delta = jnp.where(jnp.isfinite(delta), delta, 0).clip(-options.max_delta, options.max_delta)
    return stop_gradient(textbook) - (stop_gradient(delta) * (own - stop_gradient(own))).sum(-1), overlap
