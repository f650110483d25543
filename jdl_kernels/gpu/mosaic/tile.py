"""How one program of a convolution reads its pixels and writes its results.

The copy engine (TMA) moves one row of pixels at a time, into buffers that are swizzled but not tiled, so a row can
start at any pixel. It reads zeros beyond the far edges of an array, and drops what is written there.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdl_kernels.arithmetic import ACTIVATIONS, Ref, split
from jdl_kernels.geometry import Shape, round_up
from jdl_kernels.gpu.mosaic.launch import pad_to, shared
from jdl_kernels.gpu.mosaic.tiling import Tiles, aligned, groups_of, swizzled_width
from jdl_kernels.gpu.mosaic.weights import padded_filters
from jdl_kernels.layers import Convolution


def live_rows(layer: Convolution, tiles: Tiles) -> int:
    """The rows of a tile that are copied. Mosaic drops the index of an axis of size 1, so TMA could not clip there."""
    return min(tiles.rows, layer.output[1])


def input_view(layer: Convolution, tiles: Tiles, x: jax.Array) -> jax.Array:
    """Views x as [N, H, W / stride, stride * groups, C / groups], with the padding that TMA does not supply."""
    images, height, width, _ = x.shape
    stride = layer.geometry.strides[1]
    top, left = _margins(layer, tiles)
    x = x.reshape(images, height, width, groups_of(layer), -1)
    channels = aligned(layer, x.shape[4])
    # A lone row would be read in place of the zeros around it, for the reason in `live_rows`.
    bottom = int(top + height == 1 and any(layer.geometry.padding[0]))
    columns = (left * stride, round_up(width, stride) - width)
    x = jnp.pad(x, [(0, 0), (top, bottom), columns, (0, 0), (0, channels - x.shape[4])])
    return x.reshape(images, x.shape[1], x.shape[2] // stride, -1, channels)


def output_shape(layer: Convolution) -> Shape:
    """The output as the kernel sees it: [N, H, W, groups, filters / groups], where the last axis is aligned."""
    groups = groups_of(layer)
    return (*layer.output[:3], groups, aligned(layer, layer.kernel[3] // groups))


def output_view(layer: Convolution, y: jax.Array) -> jax.Array:
    return pad_to(y.reshape(*output_shape(layer)[:4], -1), output_shape(layer))


def output_buffers(layer: Convolution, tiles: Tiles) -> list[object]:
    """The buffer that holds the residual and then the results, and the barrier for the residual."""
    width = swizzled_width(layer, tiles.channels)
    blocks = tiles.channels // width
    buffer = shared((blocks, tiles.rows * tiles.columns, width), layer.dtype)
    return [buffer, plgpu.Barrier(num_arrivals=blocks * live_rows(layer, tiles))]


def _margins(layer: Convolution, tiles: Tiles) -> tuple[int, int]:
    """The zeros that XLA puts above the image, in rows, and to its left, in strides."""
    (top, _), (left, _) = layer.geometry.padding
    return (0, 0) if tiles.negative_starts else (top, math.ceil(left / layer.geometry.strides[1]))


@dataclasses.dataclass(frozen=True)
class Tile:
    """One program's share of the output. The indices are traced: a constant negative start would wrap around."""

    layer: Convolution
    tiles: Tiles
    image: jax.Array
    top: jax.Array
    left: jax.Array
    group: jax.Array
    channel: jax.Array  # the first, within the group

    @classmethod
    def at(cls, layer: Convolution, tiles: Tiles, point: Sequence[jax.Array]) -> "Tile":
        image, down, across, group, block = point
        return cls(layer, tiles, image, down * tiles.rows, across * tiles.columns, group, block * tiles.channels)

    @property
    def filters(self) -> pl.Slice | slice:
        """Its filters among the packed ones."""
        return pl.ds(self.group * padded_filters(self.layer) + self.channel, self.tiles.channels)

    def fetch_pixels(self, x: Ref, tap: jax.Array, channel: jax.Array, buffer: Ref, barrier: Ref) -> None:
        """Starts to copy the pixels that a tap of the window meets, from `channel` on. Each live row arrives once."""
        strides, padding, dilation, _ = self.layer.geometry
        top_margin, left_margin = _margins(self.layer, self.tiles)
        i, j = split(tap, self.layer.kernel[1])
        # Counting from whole strides left of the padding keeps the dividend from being negative.
        lead = math.ceil(padding[1][0] / strides[1])
        shift, phase = split(j * dilation[1] + (lead * strides[1] - padding[1][0]), strides[1])
        columns = pl.ds(self.left + shift + (left_margin - lead), self.tiles.columns)
        plane = phase * groups_of(self.layer) + self.group
        for row in range(live_rows(self.layer, self.tiles)):
            line = (self.top + row) * strides[0] + i * dilation[0] + (top_margin - padding[0][0])
            source = x.at[self.image, line, columns, plane, pl.ds(channel, buffer.shape[-1])]
            plgpu.copy_gmem_to_smem(source, buffer.at[self._pixels(row)], barrier)

    def fetch_residual(self, residual: Ref, results: Ref, barrier: Ref) -> None:
        for block in range(results.shape[0]):
            for far, near in self._rows(residual, results, block):
                plgpu.copy_gmem_to_smem(far, near, barrier)

    def per_filter(self, vector: Ref, layout: plgpu.Layout) -> jax.Array:
        """A packed vector's values for the tile's filters, repeated for each pixel."""
        values = plgpu.load(vector.at[self.filters], layout=layout.reduce(0), optimized=False)
        return lax.broadcast_in_dim(values, (self.tiles.rows * self.tiles.columns, self.tiles.channels), [1])

    def finish(self, total: jax.Array, layout: plgpu.Layout, output: Ref, results: Ref, barrier: Ref) -> None:
        """Applies the activation, adds any residual, rounds once, and writes the tile."""
        blocks, _, width = results.shape
        if self.layer.residual:
            plgpu.barrier_wait(barrier)
        for block in range(blocks):
            y = ACTIVATIONS[self.layer.activation](total[:, block * width : (block + 1) * width])
            if self.layer.residual:
                y += plgpu.load(results.at[block], layout=layout).astype(jnp.float32)
            results[block] = y.astype(self.layer.dtype)
            plgpu.commit_smem()
            for far, near in self._rows(output, results, block):
                plgpu.copy_smem_to_gmem(near, far)
        plgpu.wait_smem_to_gmem(0)

    def _rows(self, array: Ref, results: Ref, block: int) -> list[tuple[Ref, Ref]]:
        """For one block of channels: each live row in an array shaped like the output, and in the buffer."""
        width = results.shape[-1]
        columns = pl.ds(self.left, self.tiles.columns)
        channels = pl.ds(self.channel + block * width, width)
        return [
            (array.at[self.image, self.top + row, columns, self.group, channels], results.at[block, self._pixels(row)])
            for row in range(live_rows(self.layer, self.tiles))
        ]

    def _pixels(self, row: int) -> pl.Slice | slice:
        return pl.ds(row * self.tiles.columns, self.tiles.columns)
