"""How boxes overlap, for JAX and NumPy arrays alike: NMS and evaluation also run on the host."""

from typing import Any, NamedTuple, TypeAlias

import jax

# A JAX array or a NumPy one. Their types share no `__array_namespace__` that a type checker can use.
Array: TypeAlias = Any


class Selection(NamedTuple):
    """What NMS keeps, best first. Entries that are not `valid` hold zeros, and -1 as class and index."""

    boxes: jax.Array
    scores: jax.Array
    class_id: jax.Array
    box_index: jax.Array
    valid: jax.Array


def plain_iou(a: Array, b: Array) -> Array:
    return ratio(*intersection_and_union(a, b))


def centre_distance(a: Array, b: Array) -> Array:
    """The squared distance between the centres, over the squared diagonal of the box that holds both."""
    shift = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2
    return ratio((shift**2).sum(-1), (hull_size(a, b) ** 2).sum(-1))


def intersection_and_union(a: Array, b: Array) -> tuple[Array, Array]:
    xp = a.__array_namespace__()
    shared = area(xp.minimum(a[..., 2:], b[..., 2:]) - xp.maximum(a[..., :2], b[..., :2]))
    return shared, area(a[..., 2:] - a[..., :2]) + area(b[..., 2:] - b[..., :2]) - shared


def hull_size(a: Array, b: Array) -> Array:
    xp = a.__array_namespace__()
    return xp.maximum(a[..., 2:], b[..., 2:]) - xp.minimum(a[..., :2], b[..., :2])


def area(size: Array) -> Array:
    size = size.__array_namespace__().maximum(size, 0)
    return size[..., 0] * size[..., 1]


def ratio(part: Array, whole: Array) -> Array:
    """Returns part / whole, or 0 where `whole` is so small that the gradient would overflow."""
    xp = whole.__array_namespace__()
    empty = whole < 1e-18
    return xp.where(empty, 0, part / xp.where(empty, 1, whole))


def suppresses(best: Array, others: Array, threshold: float, exponent: float | None) -> Array:
    overlap = plain_iou(best, others)
    return (overlap if exponent is None else overlap - centre_distance(best, others) ** exponent) > threshold
