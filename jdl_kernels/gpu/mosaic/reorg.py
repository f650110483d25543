"""Reorg as copies between two views. The inverse makes the same copies in the other direction."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdl_kernels.arithmetic import Ref, split
from jdl_kernels.geometry import Shape
from jdl_kernels.gpu.mosaic.launch import launch, pad_to, unravel
from jdl_kernels.gpu.mosaic.tiling import Tiles, aligned
from jdl_kernels.layers import Reorg

Item = TypeVar("Item")


def reorg(layer: Reorg, x: jax.Array, tiles: Tiles, interpret: bool) -> jax.Array:
    return (_blocks if layer.layout == "reorg3d" else _scrambled)(layer, x, tiles, interpret)


def _blocks(layer: Reorg, x: jax.Array, tiles: Tiles, interpret: bool) -> jax.Array:
    """In "reorg3d" runs of stride * channels elements stay together, so TMA can move them."""
    images, height, width, channels = layer.x if layer.inverse else layer.output
    s = layer.stride
    run = channels // s

    def reorg3d(point: Sequence[jax.Array], output: Ref, buffer: Ref, ready: Ref, x: Ref) -> None:
        line, dy, across, block = point
        columns = pl.ds(across * tiles.columns, tiles.columns)
        elements = pl.ds(block * tiles.channels, tiles.channels)
        source, target = _directed(layer, (line, dy, columns, elements), (line, columns, dy, elements))
        plgpu.copy_gmem_to_smem(x.at[source], buffer, ready)
        plgpu.barrier_wait(ready)
        plgpu.copy_smem_to_gmem(buffer, output.at[target])
        plgpu.wait_smem_to_gmem(0)

    def views(run: int) -> tuple[Shape, Shape]:
        return _directed(layer, (images * height, s, width, run), (images * height, width, s, run))

    scratch = [plgpu.SMEM((tiles.columns, tiles.channels), x.dtype), plgpu.Barrier()]
    grid = (images * height, s, pl.cdiv(width, tiles.columns), pl.cdiv(run, tiles.channels))
    return _between(layer, x, views(run), views(aligned(layer, run)), reorg3d, scratch, grid, interpret)


def _scrambled(layer: Reorg, x: jax.Array, tiles: Tiles, interpret: bool) -> jax.Array:
    """In YOLOv2's layout only every stride^2-th element of a row stays together, so threads move them one by one."""
    images, height, width, channels = layer.x if layer.inverse else layer.output
    s = layer.stride
    run = channels // s**3
    padded_width = max(width, tiles.columns)
    blocks = (s * s, pl.cdiv(padded_width, tiles.columns), pl.cdiv(run, tiles.channels))
    layout = plgpu.Layout.WG_STRIDED((tiles.columns, tiles.channels, 1), vec_size=1)

    def reorg(point: Sequence[jax.Array], output: Ref, x: Ref) -> None:
        image, row, dy = point

        def move(number: jax.Array, carry: None) -> None:
            part, across, block = unravel(number, blocks)
            # Darknet reads the planes of stride^2 channels as one image that is `stride` times as high and wide.
            y, segment = split(part * height + row, s)
            plane, line = split((y * s + dy) * s + segment, height * s)
            # A last block is moved back to fit, and writes some values for a second time.
            columns = pl.ds(jnp.minimum(across * tiles.columns, padded_width - tiles.columns), tiles.columns)
            elements = pl.ds(jnp.minimum(block * tiles.channels, run - tiles.channels), tiles.channels)
            spread = (image, line, columns, elements, pl.ds(plane, 1))
            packed = (image, row, columns, dy, elements, pl.ds(part, 1))
            source, target = _directed(layer, spread, packed)
            output[target] = plgpu.load(x.at[source], layout=layout, optimized=False)

        lax.fori_loop(jnp.int32(0), jnp.int32(blocks[0] * blocks[1] * blocks[2]), move, None)

    def views(width: int) -> tuple[Shape, Shape]:
        return _directed(layer, (images, height * s, width, run, s * s), (images, height, width, s, run, s * s))

    return _between(layer, x, views(width), views(padded_width), reorg, [], (images, height, s), interpret)


def _directed(layer: Reorg, spread: Item, packed: Item) -> tuple[Item, Item]:
    """Orders a pair as source and target. The spread image is the larger one, with fewer channels."""
    return (packed, spread) if layer.inverse else (spread, packed)


def _between(
    layer: Reorg,
    x: jax.Array,
    views: tuple[Shape, Shape],
    padded: tuple[Shape, Shape],
    kernel: Callable[..., None],
    scratch: Sequence[object],
    grid: Shape,
    interpret: bool,
) -> jax.Array:
    """Runs a kernel from the first view to the second. XLA pads and slices them if the layer is very narrow."""
    y = launch(kernel, [pad_to(x.reshape(views[0]), padded[0])], padded[1], scratch, grid, interpret)
    return lax.slice(y, (0,) * y.ndim, views[1]).reshape(layer.output)
