"""How far rounding moves an image's masks, keypoints or rotated boxes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdl import ops

_SIGMA = 0.03  # of every keypoint; it is that of COCO's eyes and ears


class Objects(NamedTuple):
    boxes: jax.Array  # [T, 4], in fractions of the input
    values: jax.Array  # [T, ...]: their rows of the decoder's third array
    shared: Sequence[jax.Array]  # its further arrays
    size: tuple[int, int]  # of the input

    def areas(self) -> jax.Array:
        """In the input's pixels."""
        return jnp.maximum(ops.box_area(self.boxes) * self.size[0] * self.size[1], 1)


class Measure(NamedTuple):
    subject: str
    overlaps: Callable[[Objects, Objects], jax.Array]  # [T], from 0 to 1, of the original's and their counterparts
    errors: Callable[[Objects], jax.Array]  # [T, ...]; the length of a row's change estimates the overlap that it loses


def _masks(objects: Objects, boxes: jax.Array) -> jax.Array:
    return ops.assemble_masks(objects.values[None], objects.shared[0][None], boxes[None])[0]


def _mask_overlaps(wanted: Objects, got: Objects) -> jax.Array:
    a, b = (_masks(each, wanted.boxes) for each in (wanted, got))
    return jnp.where((a | b).any((1, 2)), ops.mask_iou(a, b), 1)


def _mask_errors(objects: Objects) -> jax.Array:
    """Rounding moves a mask's whole edge at once, so the error grows with the edge's length."""
    [prototypes] = objects.shared
    inside = _masks(
        objects._replace(values=jnp.ones_like(objects.values), shared=[jnp.ones_like(prototypes)]), objects.boxes
    )
    soft = jax.nn.sigmoid(jnp.einsum("tm,hwm->thw", objects.values, prototypes)) * inside
    edge, area = (each.sum((1, 2), keepdims=True) for each in (4 * soft * (1 - soft), soft))
    return soft * jax.lax.stop_gradient(jnp.sqrt(edge) / (area + 1))


def _points(objects: Objects) -> tuple[jax.Array, jax.Array]:
    """Returns the keypoints in pixels, and their confidences."""
    pixels = objects.values[..., :2] * np.array([[objects.size[::-1]]], np.float32)
    return pixels, objects.values[..., 2] if objects.values.shape[2] == 3 else jnp.ones_like(pixels[..., 0])


def _keypoint_overlaps(wanted: Objects, got: Objects) -> jax.Array:
    """Each point's own OKS, less the change in its confidence. Points that neither model sees count for little."""
    (a, seen), (b, seen_too) = _points(wanted), _points(got)
    areas = jnp.broadcast_to(wanted.areas()[:, None], seen.shape)
    similarity = ops.keypoint_similarity(b[:, :, None], a[:, :, None], areas, sigmas=[_SIGMA])
    return jnp.average(similarity * (1 - abs(seen - seen_too)), 1, jnp.maximum(seen, seen_too) + 1e-6)


def _keypoint_errors(objects: Objects) -> jax.Array:
    pixels, seen = _points(objects)
    weights = jax.lax.stop_gradient(jnp.sqrt(seen / (seen.sum(1, keepdims=True) + 1e-6)))[..., None]
    unit = jax.lax.stop_gradient(10 * _SIGMA * jnp.sqrt(objects.areas()))[:, None, None]
    return jnp.concatenate([pixels / unit, seen[..., None]], 2) * weights


def _rotated_errors(objects: Objects) -> jax.Array:
    """A thin box loses its overlap after a small turn, or a small step sideways."""
    sides = jnp.maximum(jax.lax.stop_gradient(objects.values[:, 2:4]), 1)
    short, long = sides.min(1, keepdims=True), sides.max(1, keepdims=True)
    return objects.values / jnp.concatenate([short, short, sides, 2 * short / long], 1)


MEASURES = {
    "segment": Measure("masks", _mask_overlaps, _mask_errors),
    "pose": Measure("keypoints", _keypoint_overlaps, _keypoint_errors),
    "obb": Measure("angles", lambda wanted, got: ops.rotated_box_iou(wanted.values, got.values), _rotated_errors),
}
