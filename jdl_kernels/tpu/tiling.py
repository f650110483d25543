"""How a layer is cut into blocks that fit a TPU core's vector memory (VMEM)."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from jdl_kernels.geometry import Shape, round_up
from jdl_kernels.layers import Convolution, PallasLayer, Reorg, Target

LANES = 128
SUBLANES = 16  # of bfloat16; float32's 8 divides it
VMEM_BYTES = 12 << 20  # Mosaic allows 16 MiB by default, and keeps values of its own there


class Tiles(NamedTuple):
    rows: int  # whole rows of the output
    filters: int = 1
    channels: int = 1


def taps(layer: Convolution, axis: int) -> list[tuple[int, int]]:
    """For each tap along an axis: how many strides it lies from the first, and its phase within a stride."""
    stride = layer.geometry.strides[axis]
    dilation = layer.geometry.dilation[axis]
    return [divmod(tap * dilation, stride) for tap in range(layer.kernel[axis])]


def phases(layer: Convolution, axis: int) -> list[int]:
    return sorted({phase for _, phase in taps(layer, axis)})


def patch_shape(layer: Convolution, rows: int) -> Shape:
    """The phases, rows and columns of input that `rows` rows of output need."""
    below = taps(layer, 0)[-1][0]
    beside = taps(layer, 1)[-1][0]
    return len(phases(layer, 0)) * len(phases(layer, 1)), rows + below, round_up(layer.output[2], SUBLANES) + beside


def tilings(layer: PallasLayer, target: Target) -> list[Tiles]:
    """The tilings that fit, the default first."""
    if isinstance(layer, Reorg):
        n, h, w, c = layer.x if layer.inverse else layer.output
        s = layer.stride
        if layer.layout == "reorg":  # The kernel sees the same elements as a larger image with fewer channels.
            h = h * s
            w = w * s
            c = c // s**2
        row_bytes = 3 * _bytes((s, w, c // s), layer.dtype) + 3 * _bytes((w, c), layer.dtype)
        counts = dict.fromkeys(min(rows, n * h) for rows in (8, 32, 1))
        return [Tiles(rows) for rows in counts if rows * row_bytes <= VMEM_BYTES]
    height, width = layer.output[1:3]
    filters = layer.kernel[3] // (1 if layer.depthwise else layer.geometry.groups)
    choices = []
    for pixels, lanes in [(1024, 2 * LANES), (2048, LANES), (512, LANES), (1, LANES)]:
        blocks = math.ceil(height / max(1, pixels // round_up(width, SUBLANES)))
        block = min(filters, lanes)
        choices.append(
            Tiles(math.ceil(height / blocks), block, block if layer.depthwise else min(layer.kernel[2], lanes))
        )
    return [tiles for tiles in dict.fromkeys(choices) if _convolution_bytes(layer, tiles) <= VMEM_BYTES]


def _convolution_bytes(layer: Convolution, tiles: Tiles) -> int:
    """Blocks are held twice, so that copies overlap the arithmetic."""
    result = (tiles.rows, layer.output[2], tiles.filters)
    weights = (*layer.kernel[:2], 1 if layer.depthwise else tiles.channels, tiles.filters)
    blocks = [(*patch_shape(layer, tiles.rows), tiles.channels), weights, *[result] * (1 + layer.residual)]
    values = [result] * 3 + [(*result[:2], tiles.channels)] * 3
    return 2 * sum(_bytes(shape, layer.dtype) for shape in blocks) + sum(_bytes(shape, "float32") for shape in values)


def _bytes(shape: Shape, dtype: str) -> int:
    *outer, sublanes, lanes = shape
    return math.prod(outer) * round_up(sublanes, SUBLANES) * round_up(lanes, LANES) * jnp.dtype(dtype).itemsize
