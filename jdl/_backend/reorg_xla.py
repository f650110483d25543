"""Reorg as reshapes and transposes: the reference for the kernels, and the path that runs everywhere."""

import jax

from jdl._backend.sharding import reshape_images
from jdl_kernels.geometry import Shape

LAYOUTS = ("reorg", "reorg3d")


def reorg(x: jax.Array, s: int, layout: str, inverse: bool) -> jax.Array:
    if layout == "reorg":
        return _unscramble(x, s) if inverse else _scramble(x, s)
    _, h, w, c = x.shape
    if inverse:
        return _regroup(x, (h, w, s, s, c // s**2), (0, 2, 1, 3, 4), (h * s, w * s, c // s**2))
    return _regroup(x, (h // s, s, w // s, s, c), (0, 2, 1, 3, 4), (h // s, w // s, s * s * c))


def _scramble(x: jax.Array, s: int) -> jax.Array:
    _, h, w, c = x.shape
    planes = x.transpose(0, 3, 1, 2)
    return _regroup(planes, (c // s**2, h, s, w, s), (2, 4, 0, 1, 3), (c * s**2, h // s, w // s)).transpose(0, 2, 3, 1)


def _unscramble(y: jax.Array, s: int) -> jax.Array:
    h = y.shape[1] * s
    w = y.shape[2] * s
    c = y.shape[3] // s**2
    planes = y.transpose(0, 3, 1, 2)
    return _regroup(planes, (s, s, c // s**2, h, w), (2, 3, 0, 4, 1), (c, h, w)).transpose(0, 2, 3, 1)


def _regroup(x: jax.Array, split: Shape, order: Shape, joined: Shape) -> jax.Array:
    """Reshapes each image to `split`, transposes it, and reshapes it to `joined`."""
    return reshape_images(reshape_images(x, *split).transpose(0, *(axis + 1 for axis in order)), *joined)
