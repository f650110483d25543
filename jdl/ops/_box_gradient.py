"""Darknet's gradient for the IoU losses. It is not their derivative, and cfgs' normalizers are tuned for it."""

import math

import jax
import jax.numpy as jnp


def darknet_ascent(predicted: jax.Array, truth: jax.Array, kind: str) -> jax.Array:
    """The direction [..., 4] in which Darknet moves boxes (cx, cy, w, h) towards their truths."""

    def weighted(*weights: float) -> jax.Array:
        return jnp.broadcast_to(jnp.array(weights, predicted.dtype), predicted.shape)

    def gradient(name: str) -> jax.Array:
        return jax.grad(lambda boxes: _measures(boxes, truth)[name].sum())(predicted)

    value = {name: each[..., None] for name, each in _measures(predicted, truth).items()}
    ascent = weighted(1, 1, 2, 2) * gradient("iou")
    if kind == "iou":
        return ascent
    ascent = jnp.where(value["least_overlap"] > 0, ascent, 0)
    if kind == "giou":
        return ascent + weighted(1, 1, 2, 2) * gradient("filled")
    ascent -= gradient("distance") / value["diagonal"]
    ascent += weighted(-1, -1, 1, 1) * gradient("diagonal") * value["distance"] / value["diagonal"] ** 2
    if kind == "diou":
        return ascent
    alpha = value["aspect"] / (1 - value["iou"] + value["aspect"] + 1e-6)
    return ascent - alpha * (predicted[..., 2:] ** 2).sum(-1, keepdims=True) * gradient("aspect")


def _measures(box: jax.Array, truth: jax.Array) -> dict[str, jax.Array]:
    size = box[..., 2:]
    true_size = truth[..., 2:]
    overlap = jnp.minimum(box[..., :2] + size / 2, truth[..., :2] + true_size / 2)
    overlap -= jnp.maximum(box[..., :2] - size / 2, truth[..., :2] - true_size / 2)
    shared = overlap[..., 0] * overlap[..., 1]  # Darknet does not clamp the sides at 0, so this is not `plain_iou`.
    union = size[..., 0] * size[..., 1] + true_size.prod(-1) - shared
    hull = size + true_size - overlap
    angle = jnp.arctan2(true_size[..., 0], true_size[..., 1]) - jnp.arctan2(size[..., 0], size[..., 1])
    return {
        "least_overlap": overlap.min(-1),
        "iou": shared / union,
        "filled": union / (hull[..., 0] * hull[..., 1]),
        "distance": ((box[..., :2] - truth[..., :2]) ** 2).sum(-1),
        "diagonal": (hull**2).sum(-1),
        "aspect": 4 / math.pi**2 * angle**2,
    }
