"""Convolution as an implicit GEMM: each program gathers its own patches, and masks stand in for the padding."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jdl_kernels.arithmetic import epilogue, product, split
from jdl_kernels.gpu.triton.launch import Buffer, launch, span
from jdl_kernels.gpu.triton.tiling import Tiles
from jdl_kernels.layers import Convolution

# Takes a tap's row and column, some channels, and which of those are live. Returns those inputs for a tile's pixels.
Gather = Callable[[jax.Array, jax.Array | int, jax.Array, jax.Array], jax.Array]


def convolve(layer: Convolution, operands: Sequence[jax.Array], tiles: Tiles, interpret: bool) -> jax.Array:
    """A program makes `tiles.rows` output pixels for `tiles.columns` filters of one group."""
    pixels = math.prod(layer.output[:3])
    filters = layer.kernel[3]
    groups = 1 if layer.depthwise else layer.geometry.groups
    per_group = filters // groups
    across = pl.cdiv(per_group, tiles.columns)

    def convolution(output: Buffer, x: Buffer, kernel: Buffer, bias: Buffer, *residual: Buffer) -> None:
        # Neighbouring programs take the same pixels, which the later ones then find in the cache.
        down, block = split(pl.program_id(0), across)
        group = pl.program_id(1)
        row = span(down, tiles.rows)[:, None]
        within = span(block, tiles.columns)[None]
        column = group * per_group + within
        live = within < per_group
        gather = _gatherer(layer, x, row, row < pixels)
        if layer.depthwise:
            total = _depthwise_sum(layer, tiles, gather, kernel, column, live)
        else:
            total = _matrix_sum(layer, tiles, gather, kernel, column, live, group)
        at = row * filters + column
        inside = (row < pixels) & live
        y = epilogue(layer, total, bias.load(column, live), *(each.load(at, inside) for each in residual))
        output.store(at, y, inside)

    return launch(convolution, operands, layer.output, (pl.cdiv(pixels, tiles.rows) * across, groups), tiles, interpret)


def _gatherer(layer: Convolution, x: Buffer, pixel: jax.Array, exists: jax.Array) -> Gather:
    _, height, width, channels = layer.x
    strides, padding, dilation, _ = layer.geometry
    if layer.kernel[:2] == strides == (1, 1) and not any(map(any, padding)):
        return lambda i, j, channel, live: x.load(pixel * channels + channel, exists & live)
    line, across = split(pixel, layer.output[2])
    image, down = split(line, layer.output[1])
    top = down * strides[0] - padding[0][0]
    left = across * strides[1] - padding[1][0]
    corner = ((image * height + top) * width + left) * channels

    def gather(i: jax.Array, j: jax.Array | int, channel: jax.Array, live: jax.Array) -> jax.Array:
        dy = i * dilation[0]
        dx = j * dilation[1]
        inside = (top + dy >= 0) & (top + dy < height) & (left + dx >= 0) & (left + dx < width)
        return x.load(corner + ((dy * width + dx) * channels + channel), exists & inside & live)

    return gather


def _matrix_sum(
    layer: Convolution,
    tiles: Tiles,
    gather: Gather,
    kernel: Buffer,
    column: jax.Array,
    live: jax.Array,
    group: jax.Array,
) -> jax.Array:
    """Taps and channels form one axis, so that three channels fill a step as well as many do."""
    _, window_width, channels, filters = layer.kernel
    terms = math.prod(layer.kernel[:3])

    def step(number: jax.Array, total: jax.Array) -> jax.Array:
        term = span(number, tiles.depth)
        if channels % tiles.depth:
            tap, channel = split(term[None], channels)
        else:  # The whole step lies in one tap, which saves a division in each lane.
            tap, block = split(number, channels // tiles.depth)
            channel = span(block, tiles.depth)[None]
        patches = gather(*split(tap, window_width), group * channels + channel, term[None] < terms)
        weights = kernel.load(term[:, None] * filters + column, (term[:, None] < terms) & live)
        return total + product(layer, patches, weights)

    return _accumulate(step, pl.cdiv(terms, tiles.depth), tiles)


def _depthwise_sum(
    layer: Convolution, tiles: Tiles, gather: Gather, kernel: Buffer, column: jax.Array, live: jax.Array
) -> jax.Array:
    """No sum runs over channels, so there is nothing for the matrix units to do."""
    window_height, window_width, _, filters = layer.kernel
    channel = column if filters == layer.x[3] else split(column, filters // layer.x[3])[0]

    def window_row(i: jax.Array, total: jax.Array) -> jax.Array:
        for j in range(window_width):
            weights = kernel.load((i * window_width + j) * filters + column, live)
            total += gather(i, j, channel, live).astype(jnp.float32) * weights.astype(jnp.float32)
        return total

    return _accumulate(window_row, window_height, tiles)


def _accumulate(step: Callable[[jax.Array, jax.Array], jax.Array], count: int, tiles: Tiles) -> jax.Array:
    # The casts keep the counter at 32 bits under jax_enable_x64.
    zeros = jnp.zeros((tiles.rows, tiles.columns), jnp.float32)
    return lax.fori_loop(0, count, lambda number, total: step(jnp.int32(number), total), zeros)
