"""How boxes overlap, for JAX and NumPy arrays alike: NMS and evaluation also run on the host."""

from typing import Any, NamedTuple

import jax


class Selection(NamedTuple):
    """What NMS keeps, best first. Entries that are not `valid` hold zeros, and -1 as class and index."""

    boxes: jax.Array
    scores: jax.Array
    class_id: jax.Array
    box_index: jax.Array
    valid: jax.Array


def plain_iou(a: Any, b: Any) -> Any:
    return ratio(*intersection_and_union(a, b))


def centre_distance(a: Any, b: Any) -> Any:
    """The squared distance between the centres, over the squared diagonal of the box that holds both."""
    shift = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2
    return ratio((shift**2).sum(-1), (hull_size(a, b) ** 2).sum(-1))


def intersection_and_union(a: Any, b: Any) -> tuple[Any, Any]:
    xp = a.__array_namespace__()
    shared = area(xp.minimum(a[..., 2:], b[..., 2:]) - xp.maximum(a[..., :2], b[..., :2]))
    return shared, area(a[..., 2:] - a[..., :2]) + area(b[..., 2:] - b[..., :2]) - shared


def hull_size(a: Any, b: Any) -> Any:
    xp = a.__array_namespace__()
    return xp.maximum(a[..., 2:], b[..., 2:]) - xp.minimum(a[..., :2], b[..., :2])


def area(size: Any) -> Any:
    size = size.__array_namespace__().maximum(size, 0)
    return size[..., 0] * size[..., 1]


def ratio(part: Any, whole: Any) -> Any:
    """part / whole, or 0 where `whole` is so small that the gradient would overflow."""
    xp = whole.__array_namespace__()
    empty = whole < 1e-18
    return xp.where(empty, 0, part / xp.where(empty, 1, whole))


def suppresses(best: Any, others: Any, threshold: float, exponent: float | None) -> Any:
    overlap = plain_iou(best, others)
    return (overlap if exponent is None else overlap - centre_distance(best, others) ** exponent) > threshold
