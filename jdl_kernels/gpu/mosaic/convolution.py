"""Convolution as one matrix product for each tap and block of channels, and depthwise as multiply-adds."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdl_kernels.arithmetic import Ref, split
from jdl_kernels.gpu.mosaic import tiling
from jdl_kernels.gpu.mosaic.launch import launch, shared
from jdl_kernels.gpu.mosaic.matrix_units import Multiply, layout_of, sum_of_products
from jdl_kernels.gpu.mosaic.tile import Tile, input_view, live_rows, output_buffers, output_shape, output_view
from jdl_kernels.gpu.mosaic.tiling import Tiles
from jdl_kernels.gpu.mosaic.weights import round_to_tf32, uses_tf32
from jdl_kernels.layers import Convolution, Target

Carry = TypeVar("Carry")


def convolve(layer: Convolution, operands: Sequence[jax.Array], tiles: Tiles, target: Target) -> jax.Array:
    """The operands are x, the packed kernel and bias, and any residual."""
    x, kernel, bias, *residual = operands
    flat = tiling.flattened(layer)
    filters = layer.kernel[3]
    x = x.reshape(flat.x)
    if layer.depthwise and filters > layer.x[3]:
        x = jnp.repeat(x, filters // layer.x[3], 3)
    views = [input_view(flat, tiles, x), kernel, bias, *(output_view(flat, each) for each in residual)]
    y = (_depthwise if layer.depthwise else _dense)(flat, views, tiles, target)
    return y[..., : filters // tiling.groups_of(layer)].reshape(layer.output)


def _dense(layer: Convolution, operands: Sequence[jax.Array], tiles: Tiles, target: Target) -> jax.Array:
    pixels = tiles.rows * tiles.columns
    depth = tiling.swizzled_width(layer, layer.kernel[2])
    layout = layout_of(target)

    def convolution(point: Sequence[jax.Array], output: Ref, *refs: Ref) -> None:
        landed, patches, weights, ready, results, residual_ready, x, kernel, bias, *residual = refs
        tile = Tile.at(layer, tiles, point)

        def fetch(step: jax.Array, slot: jax.Array) -> None:
            tap, block = split(step, pl.cdiv(layer.kernel[2], depth))
            tile.fetch_pixels(x, tap, block * depth, landed.at[slot], ready.at[slot])
            plgpu.copy_gmem_to_smem(
                kernel.at[tile.filters, pl.ds(step * depth, depth)], weights.at[slot], ready.at[slot]
            )

        def loop(multiply: Multiply) -> None:
            def consume(step: jax.Array, slot: jax.Array, carry: None) -> None:
                # The pixels pass through registers, into the tiled form that the matrix units read.
                values = plgpu.load(landed.at[slot], layout=plgpu.Layout.WGMMA)
                patches[...] = round_to_tf32(values) if uses_tf32(layer) else values
                plgpu.commit_smem()
                multiply(step, patches, weights.at[slot].transpose((1, 0)))

            _pipeline(tiling.steps(layer), ready, fetch, consume, None)

        for each in residual:
            tile.fetch_residual(each, results, residual_ready)
        total = sum_of_products(target, (pixels, tiles.channels), loop)
        tile.finish(total + tile.per_filter(bias, layout), layout, output, results, residual_ready)

    scratch = [
        shared((tiles.stages, pixels, depth), layer.dtype),
        shared((pixels, depth), layer.dtype, tiled=True),
        shared((tiles.stages, tiles.channels, depth), layer.dtype, tiled=True),
        plgpu.Barrier(num_arrivals=live_rows(layer, tiles) + 1, num_barriers=tiles.stages),
        *output_buffers(layer, tiles),
    ]
    return launch(convolution, operands, output_shape(layer), scratch, tiling.grid(layer, tiles), target.interpreted)


def _depthwise(layer: Convolution, operands: Sequence[jax.Array], tiles: Tiles, target: Target) -> jax.Array:
    """No sum runs over channels, so there is nothing for the matrix units to do."""
    layout = plgpu.Layout.WGMMA

    def depthwise(point: Sequence[jax.Array], output: Ref, *refs: Ref) -> None:
        landed, ready, results, residual_ready, x, kernel, bias, *residual = refs
        tile = Tile.at(layer, tiles, point)

        def fetch(tap: jax.Array, slot: jax.Array) -> None:
            tile.fetch_pixels(x, tap, tile.channel, landed.at[slot], ready.at[slot])

        def multiply(tap: jax.Array, slot: jax.Array, total: jax.Array) -> jax.Array:
            values = plgpu.load(landed.at[slot], layout=layout).astype(jnp.float32)
            plgpu.commit_smem()  # This orders the read before the copy that next fills the slot.
            return total + values * tile.per_filter(kernel.at[tap], layout)

        for each in residual:
            tile.fetch_residual(each, results, residual_ready)
        total = _pipeline(tiling.steps(layer), ready, fetch, multiply, tile.per_filter(bias, layout))
        tile.finish(total, layout, output, results, residual_ready)

    scratch = [
        shared((tiles.stages, tiles.rows * tiles.columns, tiles.channels), layer.dtype),
        plgpu.Barrier(num_arrivals=live_rows(layer, tiles), num_barriers=tiles.stages),
        *output_buffers(layer, tiles),
    ]
    return launch(depthwise, operands, output_shape(layer), scratch, tiling.grid(layer, tiles), target.interpreted)


def _pipeline(
    steps: int,
    ready: Ref,
    fetch: Callable[[jax.Array, jax.Array], None],
    consume: Callable[[jax.Array, jax.Array, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Runs `consume(step, slot, carry)` on what `fetch(step, slot)` has copied. Each slot has a barrier in `ready`."""
    [stages] = ready.shape

    def advance(step: jax.Array, carry: Carry) -> Carry:
        slot = split(step, stages)[1]
        plgpu.barrier_wait(ready.at[slot])
        carry = consume(step, slot, carry)
        if steps > stages:
            pl.when(step + stages < steps)(lambda: fetch(step + stages, slot))
        return carry

    # The casts keep the counters at 32 bits under jax_enable_x64.
    lax.fori_loop(jnp.int32(0), jnp.int32(min(stages, steps)), lambda step, _: fetch(step, step), None)
    return lax.fori_loop(jnp.int32(0), jnp.int32(steps), advance, carry)
