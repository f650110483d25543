"""How a layer is cut into GPU programs. The first tiling is an estimate; the benchmark tries them all."""

import math
from typing import NamedTuple

from jdl_kernels.geometry import power_of_two
from jdl_kernels.layers import Convolution, PallasLayer, Reorg, Target

_CORES = 128  # about what a large GPU has
_STEP_BYTES = 128  # of a row in one step: a cache line
_SIZES = [(128, 128), (128, 64), (64, 64), (64, 32)]
_SHARED_BYTES = 96 << 10  # what every GPU since Ampere can give one program


class Tiles(NamedTuple):
    """One program's share of the output. The sizes are powers of two."""

    rows: int  # output pixels; for reorg, elements
    columns: int = 1  # filters
    depth: int = 1  # terms of the sum in one step
    warps: int = 4
    stages: int = 1  # steps whose loads are in flight


def tilings(layer: PallasLayer, target: Target) -> list[Tiles]:
    """The tilings worth timing for a supported layer, the default first. The others may need an A100 or later."""
    if isinstance(layer, Reorg):
        return [Tiles(size) for size in (1024, 2048, 512)]
    if layer.depthwise:
        columns = power_of_two(layer.kernel[3], 4, 32)
        return [Tiles(size // columns, columns, 1, warps) for size, warps in [(512, 4), (1024, 8), (256, 4)]]
    return _matrix_tilings(layer)


def _matrix_tilings(layer: Convolution) -> list[Tiles]:
    groups = layer.geometry.groups
    channels = layer.kernel[2]
    pixels = math.prod(layer.output[:3])
    filters = layer.kernel[3] // groups
    terms = math.prod(layer.kernel[:3])
    wide = layer.dtype == "float32"
    # Rows that do not start on 16 bytes are loaded an element at a time, with an address register for each.
    ragged = any(size % (4 if wide else 8) for size in (channels, filters))
    depth = power_of_two(terms, 16, 16 if layer.exact else 32 if wide or ragged else _STEP_BYTES // 2)
    if channels % depth == depth // 2 >= 16:
        depth //= 2  # so that a step stays within one tap
    widest = power_of_two(filters, 16, 64 if ragged or layer.exact else 128)

    def programs(rows: int, columns: int) -> int:
        return math.ceil(pixels / rows) * math.ceil(filters / columns) * groups

    def tiles(rows: int, columns: int, depth: int) -> Tiles:
        # With few programs on each core, only loads issued far ahead can hide the memory's latency.
        ahead = 3 if ragged or layer.exact or programs(rows, columns) >= 2 * _CORES else 6
        fit = max(3, _SHARED_BYTES // ((rows + columns) * depth * (4 if wide else 2)))
        return Tiles(rows, columns, depth, min(rows // 16, 8), min(ahead, fit, math.ceil(terms / depth)))

    # Hopper's warpgroup instruction needs 64 rows.
    sizes = list(dict.fromkeys((rows, min(columns, widest)) for rows, columns in _SIZES))
    at = next((at for at, size in enumerate(sizes) if programs(*size) >= _CORES), len(sizes) - 1)
    choices = [tiles(*size, depth) for size in (sizes[at], *sizes[max(at - 1, 0) : at + 2])]
    if not (wide or ragged):
        if programs(*sizes[at]) < 2 * _CORES and channels % (2 * depth) == 0:
            choices.append(tiles(*sizes[at], 2 * depth))
        elif filters % 256 == 0 and programs(128, 256) >= _CORES and layer.activation in ("linear", "leaky", "relu"):
            choices.append(tiles(128, 256, depth))  # This leaves no registers for an exponential.
        elif widest <= 64 and programs(256, widest) >= _CORES:
            choices.append(tiles(256, widest, depth))
    return list(dict.fromkeys(choices))
