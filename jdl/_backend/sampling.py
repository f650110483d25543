"""Reads a map between its pixels, for `roi_align` and `deform_conv2d`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jdl._backend.sharding import varying_alike


def sample_bilinear(image: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Interpolates an image [H, W, G, C] that is surrounded by zeros, at points [..., G], and returns [..., G, C].

    Pixel k lies at k. The result has the dtype of the points, and is NaN where they are.
    """
    height, width, groups, channels = image.shape
    table = image.reshape(height * width * groups, channels)
    terms = []
    for (row, row_inside, row_weight), (column, column_inside, column_weight) in itertools.product(
        _neighbours(rows, height), _neighbours(columns, width)
    ):
        cell = (row * width + column) * groups
        index = cell + lax.broadcasted_iota(cell.dtype, cell.shape, cell.ndim - 1)
        pixels = table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False).astype(rows.dtype)
        inside = row_inside & column_inside
        terms.append(jnp.where(inside[..., None], pixels, 0) * (row_weight * column_weight)[..., None])
    return sum(terms[1:], terms[0])


def _neighbours(positions: jax.Array, length: int) -> list[tuple[jax.Array, jax.Array, jax.Array]]:
    """For the pixel before and the pixel after each position: a safe index, whether it exists, and its weight."""
    before = jnp.floor(positions)
    share = positions - before
    return [
        (jnp.clip(pixel.astype(jnp.int32), 0, length - 1), (pixel >= 0) & (pixel < length), weight)
        for pixel, weight in ((before, 1 - share), (before + 1, share))
    ]


def sum_in_turn(term: Callable[..., jax.Array], steps: Sequence[Any], *closed_over: jax.Array) -> jax.Array:
    """Sums `term` over the leading axis of `steps`. Only one term is in memory at a time, also for the gradient."""
    result = jax.eval_shape(lambda: term(*(each[0] for each in steps)))
    zeros, *_ = varying_alike([jnp.zeros(result.shape, result.dtype), *closed_over, *map(jnp.asarray, steps)])
    recomputed = jax.checkpoint(term, prevent_cse=False)
    return lax.scan(lambda total, step: (total + recomputed(*step), None), zeros, tuple(steps))[0]
