"""Convolution as one matrix product for each tap, on overlapping blocks of rows.

Mosaic has no masked gather and no strided load of bfloat16. So XLA first pads the input and separates the
phases of the stride: one copy of about the input's size, after which each tap is a plain slice.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jdl_kernels.arithmetic import Ref, epilogue, product
from jdl_kernels.geometry import round_up
from jdl_kernels.layers import Convolution
from jdl_kernels.tpu.tiling import SUBLANES, Tiles, patch_shape, phases, taps


def convolve(
    layer: Convolution, operands: Sequence[jax.Array], tiles: Tiles, interpret: bool | pltpu.InterpretParams
) -> jax.Array:
    """The grid runs over images, groups, rows, filters and, innermost, the channels that are summed."""
    x, kernel, bias, *residual = operands
    n, height, width, filters = layer.output
    groups = 1 if layer.depthwise else layer.geometry.groups
    if layer.depthwise:
        x = jnp.repeat(x, filters // x.shape[3], 3) if filters > x.shape[3] else x
        kernel = kernel.astype(jnp.float32)
    # Zeros fill the last block of channels, since whatever is in it joins the sum.
    x = _pad_axis(_by_group(_by_phase(layer, x, round_up(height, tiles.rows)), groups), -1, tiles.channels)
    kernel = _pad_axis(_by_group(kernel, groups), -2, 1 if layer.depthwise else tiles.channels)
    bias = _by_group(bias.astype(jnp.float32)[None], groups)
    steps = 1 if layer.depthwise else x.shape[-1] // tiles.channels

    def patch_start(
        image: jax.Array, group: jax.Array, down: jax.Array, across: jax.Array, step: jax.Array
    ) -> tuple[jax.Array | int, ...]:
        channel = 0 if x.shape[-1] == tiles.channels else (across if layer.depthwise else step) * tiles.channels
        return group, image, 0, down * tiles.rows, 0, channel

    patch = (None, None, *map(pl.Element, (*patch_shape(layer, tiles.rows), tiles.channels)))
    weights = (None, *layer.kernel[:2], 1 if layer.depthwise else tiles.channels, tiles.filters)
    result = pl.BlockSpec((None, None, tiles.rows, width, tiles.filters), lambda i, g, r, f, c: (g, i, r, 0, f))
    y = pl.pallas_call(
        functools.partial(_kernel, layer, steps),
        jax.ShapeDtypeStruct(
            (groups, n, height, width, filters // groups), x.dtype, manual_axis_type=jax.typeof(x).manual_axis_type
        ),
        grid=(n, groups, pl.cdiv(height, tiles.rows), pl.cdiv(filters // groups, tiles.filters), steps),
        in_specs=[
            pl.BlockSpec(patch, patch_start),
            pl.BlockSpec(weights, lambda i, g, r, f, c: (g, 0, 0, c, f)),
            pl.BlockSpec((None, 1, tiles.filters), lambda i, g, r, f, c: (g, 0, f)),
            *[result] * len(residual),
        ],
        out_specs=result,
        scratch_shapes=[pltpu.VMEM((tiles.rows, round_up(width, SUBLANES), tiles.filters), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 4 + ("arbitrary",)),
        interpret=interpret,
        name="jdl_convolution",
    )(x, kernel, bias, *(_by_group(each, groups) for each in residual))
    return jnp.moveaxis(y, 0, 3).reshape(layer.output)


def _kernel(layer: Convolution, steps: int, x: Ref, kernel: Ref, bias: Ref, *rest: Ref) -> None:
    *residual, output, total = rest
    rows, columns, _ = total.shape
    step = pl.program_id(4)
    phase_pairs = list(itertools.product(phases(layer, 0), phases(layer, 1)))

    @pl.when(step == 0)
    def start() -> None:
        total[...] = jnp.zeros(total.shape, jnp.float32)

    for (i, (down, row_phase)), (j, (across, column_phase)) in itertools.product(
        enumerate(taps(layer, 0)), enumerate(taps(layer, 1))
    ):
        pixels = x[phase_pairs.index((row_phase, column_phase)), down : down + rows, across : across + columns]
        if layer.depthwise:
            total[...] += pixels.astype(jnp.float32) * kernel[i, j][None]
        else:  # The columns fill whole sublanes, so these reshapes move nothing.
            total[...] += product(layer, pixels.reshape(rows * columns, -1), kernel[i, j]).reshape(total.shape)

    @pl.when(step == steps - 1)
    def finish() -> None:
        output[...] = epilogue(layer, total[:, : output.shape[1]], bias[...][None], *(each[...] for each in residual))


def _by_phase(layer: Convolution, x: jax.Array, rows: int) -> jax.Array:
    """Turns [N, H, W, C] into [N, phases, H', W', C], padded for `rows` rows of output."""
    _, *size = patch_shape(layer, rows)
    strides, padding, _, _ = layer.geometry
    edges = [(before, size[i] * strides[i] - before - x.shape[1 + i], 0) for i, (before, _) in enumerate(padding)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    starts = itertools.product(phases(layer, 0), phases(layer, 1))
    return jnp.stack([lax.slice(x, (0, *start, 0), x.shape, (1, *strides, 1)) for start in starts], 1)


def _by_group(array: jax.Array, groups: int) -> jax.Array:
    return jnp.moveaxis(array.reshape(*array.shape[:-1], groups, -1), -2, 0)


def _pad_axis(array: jax.Array, axis: int, multiple: int) -> jax.Array:
    edges = [(0, 0)] * array.ndim
    edges[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, edges)
