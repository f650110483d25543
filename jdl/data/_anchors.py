"""Anchors that suit a data set."""

import numpy as np

from jdl._base import checks
from jdl._base.errors import DataError

_MAX_SIZES = 20_000


def fit_anchors(sizes: np.ndarray, count: int, *, seed: int = 0) -> np.ndarray:
    """Clusters box sizes by k-means with IoU as the measure. Returns [count, 2], the smallest first.

    Args:
        sizes: [T, 2], as (width, height) in any unit.
        count: the number of anchors.
        seed: the seed of the starting points.

    Example:
        >>> print(jdl.data.fit_anchors([(9, 20), (11, 20), (50, 30), (50, 40)], 2))
        [[10. 20.]
         [50. 35.]]
    """
    count = checks.positive("fit_anchors", "count", count)
    sizes = np.asarray(sizes, float)
    if sizes.ndim != 2 or sizes.shape[1] != 2 or not sizes.size or not (sizes > 0).all():
        raise DataError(f"fit_anchors: sizes must be [T, 2], not empty, and above 0; their shape is {sizes.shape}")
    random = np.random.default_rng(seed)
    sizes = random.permutation(sizes)[:_MAX_SIZES]
    attempts = [_refined(sizes, _spread_out(sizes, count, random)) for _ in range(5)]
    best = max(attempts, key=lambda anchors: _overlaps(sizes, anchors).max(1).mean())
    return best[np.argsort(best.prod(1), kind="stable")]


def _overlaps(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    shared = np.minimum(sizes[:, :1], anchors[:, 0]) * np.minimum(sizes[:, 1:], anchors[:, 1])
    return shared / (sizes.prod(1, keepdims=True) + anchors.prod(1) - shared)


def _spread_out(sizes: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Picks the starting centres as k-means++ does."""
    anchors = sizes[[random.integers(len(sizes))]]
    while len(anchors) < count:
        weights = (1 - _overlaps(sizes, anchors).max(1)) ** 2 + 1e-12
        anchors = np.vstack([anchors, sizes[random.choice(len(sizes), p=weights / weights.sum())]])
    return anchors


def _refined(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    for _ in range(50):
        nearest = _overlaps(sizes, anchors).argmax(1)
        moved = np.array([sizes[nearest == k].mean(0) if k in nearest else each for k, each in enumerate(anchors)])
        if np.array_equal(moved, anchors):
            break
        anchors = moved
    return anchors
