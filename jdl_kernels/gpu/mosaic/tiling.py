"""How a layer is cut into GPU programs. The first tiling is an estimate; the benchmark tries them all."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from jdl_kernels.geometry import Shape, power_of_two, round_up
from jdl_kernels.layers import BLACKWELL, Convolution, PallasLayer, Reorg, Target

THREADS = 128  # of a program, which is one warpgroup
_CORES = 128  # about what a large GPU has
_MAX_BOX = 256  # elements along one axis of a copy


class Tiles(NamedTuple):
    """One program's share of the output. In a convolution it has 64 or 128 pixels, in rows of a multiple of 8."""

    rows: int
    columns: int
    channels: int
    stages: int = 1  # steps whose loads are in flight
    negative_starts: bool = False  # copies start outside the image, so XLA need not pad it


def itemsize(layer: PallasLayer) -> int:
    return jnp.dtype(layer.dtype).itemsize


def aligned(layer: PallasLayer, channels: int) -> int:
    """The copy engine (TMA) needs every pixel to start on 16 bytes."""
    return round_up(channels, 16 // itemsize(layer))


def swizzled_width(layer: PallasLayer, channels: int) -> int:
    """How many channels one row of a shared buffer holds. A row has 32, 64 or 128 bytes."""
    return power_of_two(channels, 32 // itemsize(layer), 128 // itemsize(layer))


def groups_of(layer: Convolution) -> int:
    """A depthwise layer counts as one group, since its channels are computed side by side."""
    return 1 if layer.depthwise else layer.geometry.groups


def max_channels(layer: Convolution) -> int:
    """The largest number of output channels that one program makes. That of every tiling divides it."""
    filters = layer.kernel[3] // groups_of(layer)
    return swizzled_width(layer, filters) if layer.depthwise else power_of_two(filters, 16, 128)


def is_pointwise(layer: Convolution) -> bool:
    return layer.kernel[:2] == layer.geometry.strides == (1, 1) and not any(map(any, layer.geometry.padding))


def flattened(layer: Convolution) -> Convolution:
    """A pointwise layer's pixels form one long row, which wastes no part of a tile."""
    return layer._replace(x=(1, 1, math.prod(layer.x[:3]), layer.x[3])) if is_pointwise(layer) else layer


def grid(layer: Convolution, tiles: Tiles) -> Shape:
    """The number of programs along the images, rows, columns, groups and channels."""
    images, height, width, filters = flattened(layer).output
    groups = groups_of(layer)
    down = math.ceil(height / tiles.rows)
    across = math.ceil(width / tiles.columns)
    return images, down, across, groups, math.ceil(filters / groups / tiles.channels)


def tilings(layer: PallasLayer, target: Target) -> list[Tiles]:
    """The tilings worth timing for a supported layer, the default first."""
    if isinstance(layer, Reorg):
        return _reorg_tilings(layer)
    widest = max_channels(layer)
    narrow = min(widest, 64)
    if layer.depthwise:
        sizes = [(64, widest)]
    elif target.capability == BLACKWELL:  # Its accumulator has 128 rows.
        sizes = [(128, narrow), (128, min(widest, 32))]
    else:  # A tile of 128 by 128 would leave too few registers for the activation.
        sizes = [(64, widest)] * (widest > narrow) + [(128, narrow), (64, narrow)]
    choices = [_shaped(layer, pixels, channels) for pixels, channels in sizes]
    default = next((tiles for tiles in choices if math.prod(grid(layer, tiles)) >= _CORES), choices[-1])
    # With few programs on each core, only loads issued far ahead can hide the memory's latency.
    deeper = default._replace(stages=min(6, steps(layer)))
    return list(dict.fromkeys([default, *choices, deeper]))


def unconfirmed_tilings(layer: PallasLayer, target: Target) -> list[Tiles]:
    """The same tilings with negative starts, if those save a pass. Only a device can check their values."""
    if isinstance(layer, Reorg) or not any(before for before, _ in layer.geometry.padding):
        return []
    return [tiles._replace(negative_starts=True) for tiles in tilings(layer, target)]


def steps(layer: Convolution) -> int:
    """A step takes one tap of the window, and one block of the channels that are summed."""
    height, width, channels, _ = layer.kernel
    return height * width * math.ceil(channels / swizzled_width(layer, channels))


def _shaped(layer: Convolution, pixels: int, channels: int) -> Tiles:
    """The tile that covers the output with the fewest programs and then, as each row is a copy, the fewest rows."""
    stages = min(3, steps(layer))
    shapes = [Tiles(rows, pixels // rows, channels, stages) for rows in (1, 2, 4, 8)]
    return min(shapes, key=lambda tiles: math.prod(grid(layer, tiles)))


def _reorg_tilings(layer: Reorg) -> list[Tiles]:
    _, _, width, channels = layer.x if layer.inverse else layer.output
    run = channels // layer.stride
    if layer.layout == "reorg3d":
        return list(dict.fromkeys(Tiles(1, min(width, size), min(aligned(layer, run), _MAX_BOX)) for size in (16, 32)))
    # Each thread moves one element at a time. The block must not be longer than the run that it is cut from.
    block = min(1 << ((run // layer.stride**2).bit_length() - 1), THREADS)
    return [Tiles(1, THREADS // block, block)]
