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
    """Returns boxes [N, T, 4] and labels [N, T], with one row of padding if there are no truths."""
    boxes = checks.boxes(op, "boxes", boxes)
    labels = checks.array(op, "labels", labels, "NT")
    if boxes.shape != (*labels.shape, 4) or labels.shape[0] != images or labels.dtype.kind != "i":
        raise ShapeError(
            f"{op}: {images} images need boxes [{images}, T, 4] and signed integer labels "
            f"[{images}, T], not {boxes.shape} and {labels.dtype} {labels.shape}"
        )
    if labels.shape[1] == 0:
        boxes = jnp.zeros((images, 1, 4))
        labels = jnp.full((images, 1), -1)
    return boxes, labels


def sum_over_images(
    op: str, loss: Callable[..., HeadLoss], entries: jax.Array, boxes: jax.Array, labels: jax.Array, *shared: ArrayLike
) -> HeadLoss:
    """Sums `loss(entries, truths, *shared)` over the images. `loss` must not close over a JAX array."""
    boxes, labels = checked_truths(op, entries.shape[0], boxes, labels)
    return replicated_result(functools.partial(_summed, loss), entries, boxes, labels, *map(jnp.asarray, shared))


def _summed(
    loss: Callable[..., HeadLoss], entries: jax.Array, boxes: jax.Array, labels: jax.Array, *shared: jax.Array
) -> HeadLoss:
    centred = convert_boxes(jax.lax.stop_gradient(boxes), "xyxy", "cxcywh").astype(entries.dtype)
    real = (labels >= 0) & ~(centred[..., 2:] <= 0).any(-1)
    truths = Truths(jnp.where(real[..., None], centred, 0.5), jnp.where(real, labels, 0), real)
    # Nothing can be raised under jit, and a finite loss would hide the mistake.
    wrong = (truths.labels >= entries.shape[-1] - 5) | ~(jnp.abs(truths.boxes[..., :2] - 0.5) <= 0.5).all(-1)
    terms = jax.vmap(lambda *image: loss(*image, *shared))(entries, truths)
    return HeadLoss(*(term.sum() * jnp.where(wrong.any(), jnp.nan, 1) for term in terms))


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
