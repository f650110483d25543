"""The overlap of upright boxes, for JAX and NumPy arrays alike, since NMS and evaluation also run on the host.

Boxes are [..., 4], as (x1, y1, x2, y2). Two arrays of them must have the same rank, and broadcast. Each coordinate is
computed separately, so that a table of all pairs vectorises along the boxes.
"""

import math
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array = TypeVar("Array", np.ndarray, jax.Array)


class Selection(NamedTuple):
    """What NMS keeps, best first. Entries that are not `valid` hold zeros, and -1 as class and index."""

    boxes: jax.Array
    scores: jax.Array
    class_id: jax.Array
    box_index: jax.Array
    valid: jax.Array


def namespace(*arrays: np.ndarray | jax.Array) -> ModuleType:
    return jnp if any(isinstance(each, jax.Array) for each in arrays) else np


def columns(values: Array) -> list[Array]:
    return [values[..., index] for index in range(values.shape[-1])]


def ratio(part: Array, whole: Array) -> Array:
    """Returns part / whole, or 0 where `whole` is so small that the gradient would overflow."""
    xp = namespace(part, whole)
    empty = whole < 1e-18
    return xp.where(empty, 0, part / xp.where(empty, 1, whole))


def area(boxes: Array) -> Array:
    x1, y1, x2, y2 = columns(boxes)
    return _product(x2 - x1, y2 - y1)


def intersection_and_union(a: Array, b: Array) -> tuple[Array, Array]:
    xp = namespace(a, b)
    width, height = (xp.minimum(a[..., i + 2], b[..., i + 2]) - xp.maximum(a[..., i], b[..., i]) for i in (0, 1))
    shared = _product(width, height)
    return shared, area(a) + area(b) - shared


def plain_iou(a: Array, b: Array) -> Array:
    return ratio(*intersection_and_union(a, b))


def generalized_iou(a: Array, b: Array) -> Array:
    shared, union = intersection_and_union(a, b)
    hull = _product(*_hull_size(a, b))
    return ratio(shared, union) - ratio(hull - union, hull)


def distance_iou(a: Array, b: Array) -> Array:
    return plain_iou(a, b) - _centre_distance(a, b)


def complete_iou(a: jax.Array, b: jax.Array) -> jax.Array:
    iou = plain_iou(a, b)
    mismatch = 4 / math.pi**2 * (_aspect_angle(a) - _aspect_angle(b)) ** 2
    return iou - _centre_distance(a, b) - jax.lax.stop_gradient(ratio(mismatch, 1 - iou + mismatch)) * mismatch


def suppresses(best: Array, others: Array, threshold: float, exponent: float | None) -> Array:
    overlap = plain_iou(best, others)
    return (overlap if exponent is None else overlap - _centre_distance(best, others) ** exponent) > threshold


def _product(width: Array, height: Array) -> Array:
    xp = namespace(width, height)
    return xp.maximum(width, 0) * xp.maximum(height, 0)


def _hull_size(a: Array, b: Array) -> list[Array]:
    """Returns the width and the height of the smallest box that holds both."""
    xp = namespace(a, b)
    return [xp.maximum(a[..., i + 2], b[..., i + 2]) - xp.minimum(a[..., i], b[..., i]) for i in (0, 1)]


def _centre_distance(a: Array, b: Array) -> Array:
    """Returns the squared distance between the centres, divided by the hull's squared diagonal."""
    x, y = ((a[..., i] + a[..., i + 2] - b[..., i] - b[..., i + 2]) / 2 for i in (0, 1))
    width, height = _hull_size(a, b)
    return ratio(x**2 + y**2, width**2 + height**2)


def _aspect_angle(boxes: jax.Array) -> jax.Array:
    x1, y1, x2, y2 = columns(boxes)
    width, height = jnp.maximum(x2 - x1, 0), jnp.maximum(y2 - y1, 0)
    return jnp.arctan2(width, jnp.where(width + height < 1e-9, 1, height))
