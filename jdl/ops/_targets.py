"""What the losses share: checked truths, their overlaps with predictions, and cross-entropy."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jdl._backend.overlaps import plain_iou
from jdl._backend.sharding import replicated_result
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl.ops._boxes import convert_boxes


class HeadLoss(NamedTuple):
    box: jax.Array
    objectness: jax.Array
    classes: jax.Array


class Truths(NamedTuple):
    boxes: jax.Array  # [T, 4] as (cx, cy, w, h). Padding holds a finite box.
    labels: jax.Array  # [T]
    real: jax.Array  # [T]

    def cells(self, rows: int, columns: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The row [T] and the column [T] of each centre, and its offset [T, 2] in that cell."""
        grid = jnp.array([[columns, rows]], self.boxes.dtype)
        position = self.boxes[:, :2] * grid
        cell = jnp.floor(position).clip(0, grid - 1)
        return cell[:, 1].astype(int), cell[:, 0].astype(int), position - cell

    def best_overlap(self, predicted: jax.Array) -> jax.Array:
        """The highest IoU of each box [..., 4], as (cx, cy, w, h), with any truth."""
        overlaps = plain_iou(corners(self.boxes)[:, None], corners(predicted).reshape(1, -1, 4))
        overlaps = jnp.where(self.real[:, None], overlaps, 0)
        return overlaps.max(0).reshape(predicted.shape[:-1])


def checked_truths(op: str, images: int, boxes: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns upright or rotated boxes [N, T, ...] and labels [N, T], with a row of padding if there are no truths."""
    labels = checks.array(op, "labels", labels, "NT")
    if boxes.shape[:-1] != labels.shape or labels.shape[0] != images or labels.dtype.kind != "i":
        raise ShapeError(
            f"{op}: {images} images need boxes [{images}, T, {boxes.shape[-1]}] and signed integer labels "
            f"[{images}, T], not {boxes.shape} and {labels.dtype} {labels.shape}"
        )
    if labels.shape[1] == 0:
        boxes = jnp.zeros((images, 1, boxes.shape[-1]))
        labels = jnp.full((images, 1), -1)
    return boxes, labels


def checked_assignment(
    op: str, cells: tuple[int, ...], boxes: jax.Array, assigned: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns boxes [N, T, 4], and the assignment, whose shape must be `cells`."""
    boxes = checks.boxes(op, "boxes", boxes)
    assigned = checks.array(op, "assigned", assigned)
    if boxes.shape[:-2] != cells[:1] or assigned.shape != cells or assigned.dtype.kind != "i":
        raise ShapeError(
            f"{op}: needs boxes [{cells[0]}, T, 4], and `assigned` as signed integers of shape {cells}, not "
            f"{boxes.shape} and {assigned.dtype} {assigned.shape}"
        )
    return boxes, assigned


def take_rows(truths: jax.Array, assigned: jax.Array) -> jax.Array:
    """Gives each cell [N, K] its row of truths [N, T, ...], or zeros if its index is negative."""
    padded = jnp.pad(truths, [(0, 0), (1, 0), *[(0, 0)] * (truths.ndim - 2)])
    return jax.vmap(lambda rows, index: jnp.take(rows, index + 1, 0, mode="clip"))(padded, assigned)


def are_fractions(boxes: jax.Array) -> jax.Array:
    """Whether each box [..., 4] has its corners in order, and its centre in the image."""
    return ((jnp.abs(boxes[..., :2] + boxes[..., 2:] - 1) <= 1) & (boxes[..., 2:] >= boxes[..., :2])).all(-1)


def is_sound_assignment(boxes: jax.Array, assigned: jax.Array) -> jax.Array:
    """Whether all the cells of each image are assigned to boxes that exist, and that are in fractions."""
    return ((assigned < boxes.shape[1]) & ~take_rows(~are_fractions(boxes), assigned)).all(1)


def nan_unless(is_sound: jax.Array, value: jax.Array) -> jax.Array:
    """Nothing can be raised under jit, and a finite loss or gradient would hide a mistake in the truths."""
    return value * jnp.where(is_sound, 1, jnp.nan)


def sum_over_images(
    op: str, loss: Callable[..., HeadLoss], entries: jax.Array, boxes: jax.Array, labels: jax.Array, *shared: ArrayLike
) -> HeadLoss:
    """Sums `loss(entries, truths, *shared)` over the images. `loss` must not close over a JAX array."""
    boxes, labels = checked_truths(op, entries.shape[0], checks.boxes(op, "boxes", boxes), labels)
    return replicated_result(functools.partial(_summed, loss), entries, boxes, labels, *map(jnp.asarray, shared))


def _summed(
    loss: Callable[..., HeadLoss], entries: jax.Array, boxes: jax.Array, labels: jax.Array, *shared: jax.Array
) -> HeadLoss:
    centred = convert_boxes(jax.lax.stop_gradient(boxes), "xyxy", "cxcywh").astype(entries.dtype)
    real = (labels >= 0) & ~(centred[..., 2:] <= 0).any(-1)
    truths = Truths(jnp.where(real[..., None], centred, 0.5), jnp.where(real, labels, 0), real)
    wrong = (truths.labels >= entries.shape[-1] - 5) | ~(jnp.abs(truths.boxes[..., :2] - 0.5) <= 0.5).all(-1)
    terms = jax.vmap(lambda *image: loss(*image, *shared))(entries, truths)
    return HeadLoss(*(nan_unless(~wrong.any(), term.sum()) for term in terms))


def size_overlap(a: jax.Array, b: jax.Array) -> jax.Array:
    """The IoU of sizes [..., 2] that share their centre."""
    return plain_iou(*(jnp.concatenate([jnp.zeros_like(size), size], -1) for size in (a, b)))


def corners(centred: jax.Array) -> jax.Array:
    return convert_boxes(centred, "cxcywh", "xyxy")


def cross_entropy(logits: jax.Array, targets: jax.Array | float) -> jax.Array:
    return _softplus(logits) - targets * logits


@jax.custom_jvp
def _softplus(x: jax.Array) -> jax.Array:
    """XLA's log1p is slow on a CPU, so this sums seven terms of log1p(e) = 2 atanh(e / (2 + e)), exact in float32."""
    if x.dtype != jnp.float32:
        return jax.nn.softplus(x)
    e = jnp.exp(-jnp.abs(x))
    z = e / (2 + e)
    series: jax.Array | float = 1 / 13
    for n in range(11, 0, -2):
        series = series * (z * z) + 1 / n
    return jnp.maximum(x, 0) + 2 * z * series


_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


def half_square(values: jax.Array, targets: jax.Array | float) -> jax.Array:
    return (values - targets) ** 2 / 2
