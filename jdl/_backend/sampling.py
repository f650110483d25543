"""Interpolates a map between its pixels, for the ops that sample it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdl._backend.marks import marked
from jdl._backend.sharding import varying_alike

GRID_SAMPLE_MARK = "grid_sample"
_CUBIC_SLOPE = -0.75  # The parameter a of Keys's kernel, as in PyTorch, OpenCV and ONNX.


class Tap(NamedTuple):
    """Along one axis, a pixel that each sample reads, and its weight. The pixel is a float, and may be off the map."""

    pixel: jax.Array
    weight: jax.Array


def linear_taps(positions: jax.Array) -> list[Tap]:
    before = jnp.floor(positions)
    share = positions - before
    return [Tap(before, 1 - share), Tap(before + 1, share)]


def sample_bilinear(image: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Interpolates an image [H, W, G, C] that is surrounded by zeros, at points [..., G], and returns [..., G, C].

    Pixel k lies at k. The result has the dtype of the points, and is NaN where they are.
    """
    return sum_taps(image, linear_taps(rows), linear_taps(columns))


def sum_taps(image: jax.Array, rows: Sequence[Tap], columns: Sequence[Tap]) -> jax.Array:
    """Sums the weighted pixels of an image [H, W, G, C] over all pairs of taps [..., G]. Those off the map are 0."""
    height, width, groups, channels = image.shape
    table = image.reshape(height * width * groups, channels)
    terms = []
    for row, column in itertools.product(rows, columns):
        y, y_inside = _index(row.pixel, height)
        x, x_inside = _index(column.pixel, width)
        index = (y * width + x) * groups + lax.broadcasted_iota(y.dtype, y.shape, y.ndim - 1)
        weight = row.weight * column.weight
        pixels = table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False).astype(weight.dtype)
        terms.append(jnp.where((y_inside & x_inside)[..., None], pixels, 0) * weight[..., None])
    return sum(terms[1:], terms[0])


def _index(pixel: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """Returns an index that is safe to read, and whether the pixel is on the map."""
    return jnp.clip(pixel.astype(jnp.int32), 0, length - 1), (pixel >= 0) & (pixel < length)


@functools.cache
def grid_sampler(mode: str, padding_mode: str, align_corners: bool) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Returns `grid_sample` as a function of (x, grid), marked so that a predictor can find it in a trace."""
    sample = functools.partial(_sample_grid, mode=mode, padding=padding_mode, align_corners=align_corners)
    return marked(GRID_SAMPLE_MARK, sample)


def _sample_grid(x: jax.Array, grid: jax.Array, mode: str, padding: str, align_corners: bool) -> jax.Array:
    def taps(coordinates: jax.Array, length: int) -> list[Tap]:
        positions = (coordinates + 1) / 2 * (length - 1) if align_corners else ((coordinates + 1) * length - 1) / 2
        pad = functools.partial(_padded, length=length, padding=padding, align_corners=align_corners)
        if mode == "bicubic":  # Only this mode pads each tap. The others pad the position.
            return [Tap(pad(pixel), weight) for pixel, weight in _cubic_taps(positions)]
        positions = pad(positions)
        if mode == "bilinear":
            return linear_taps(positions)
        return [Tap(jnp.round(positions), jnp.where(positions == positions, 1, positions))]

    rows, columns = taps(grid[..., 1:], x.shape[1]), taps(grid[..., :1], x.shape[2])
    return jax.vmap(sum_taps)(x[:, :, :, None], rows, columns)[:, :, :, 0].astype(x.dtype)


def _padded(positions: jax.Array, length: int, padding: str, align_corners: bool) -> jax.Array:
    """Moves positions that are off the map to where the padding reads them."""
    if padding == "zeros":
        return positions
    if padding == "reflection" and length > 1:
        start, span = (0.0, length - 1) if align_corners else (-0.5, length)
        phase = positions - start - 2 * span * jnp.floor((positions - start) / (2 * span))
        positions = start + jnp.where(phase > span, 2 * span - phase, phase)
    # As in PyTorch, a position exactly on the border has no gradient.
    return jnp.where(positions <= 0, 0, jnp.where(positions >= length - 1, length - 1, positions))


def _cubic_taps(positions: jax.Array) -> list[Tap]:
    def near(distance: jax.Array) -> jax.Array:
        return ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance * distance + 1

    def far(distance: jax.Array) -> jax.Array:
        return _CUBIC_SLOPE * (distance - 1) * (distance - 2) ** 2

    before = jnp.floor(positions)
    share = positions - before
    weights = far(1 + share), near(share), near(1 - share), far(2 - share)
    return [Tap(before + offset, weight) for offset, weight in enumerate(weights, -1)]


def sum_in_turn(
    term: Callable[..., jax.Array], steps: Sequence[jax.Array | np.ndarray], *closed_over: jax.Array
) -> jax.Array:
    """Sums `term` over the leading axis of `steps`. Only one term is in memory at a time, also for the gradient."""
    result = jax.eval_shape(lambda: term(*(each[0] for each in steps)))
    zeros, *_ = varying_alike([jnp.zeros(result.shape, result.dtype), *closed_over, *map(jnp.asarray, steps)])
    recomputed = jax.checkpoint(term, prevent_cse=False)
    return lax.scan(lambda total, step: (total + recomputed(*step), None), zeros, tuple(steps))[0]
