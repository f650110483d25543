"""Estimates the time of a convolution, in units of one float32 multiply-add."""

import math
from typing import NamedTuple

from jdl_kernels.cpu.library import build_name
from jdl_kernels.cpu.products import Product, Speeds
from jdl_kernels.cpu.steps import Role, StepSpec
from jdl_kernels.geometry import Geometry, Shape, round_up


class Prices(NamedTuple):
    lanes: int
    stream: float  # a word of the weights, from memory
    pack: float  # a word of the weights, where every call packs them
    gather: float  # a word of a window
    encode: float  # an input of a direct convolution, to fewer bits
    transform_input: float  # a channel of one point of a tile
    narrow_input: float  # the same, to int16
    transform_output: float  # a filter of one point of a tile


# These were fitted to the times of layers in networks: AVX2's float32 prices on a Zen 3, and the others on a Zen 5.
# Wider vectors speed up the products more than anything that moves data.
AVX2 = Prices(8, stream=10, pack=34, gather=1, encode=8, transform_input=8, narrow_input=10, transform_output=10)
AVX512 = Prices(16, stream=20, pack=60, gather=3, encode=7, transform_input=36, narrow_input=14, transform_output=16)


def of_this_processor() -> Prices:
    return AVX512 if build_name() == "avx512" else AVX2


def estimate(layer: StepSpec, prices: Prices, speeds: Speeds, packed: bool = True, memory_price: int = 0) -> float:
    x, y = layer.input_shape, layer.output_shape
    size = x[:3] if layer.role == Role.INPUT else (y[0], y[1] << layer.pooled, y[2] << layer.pooled)
    channels, filters = (y[3], x[3]) if layer.role == Role.INPUT else (x[3], y[3])
    products, weights = work(layer.tile, size, layer.window, layer.geometry)
    per_word = layer.product.values_per_word
    words = -(-channels // per_word)
    filters = round_up(filters, prices.lanes)
    # Arithmetic and the stream of weights overlap, but not perfectly.
    multiplying = math.hypot(products * per_word / speeds[layer.product], weights * prices.stream)
    total = (multiplying + weights * (memory_price if packed else prices.pack)) * words * filters
    is_narrow = layer.product != Product.FLOAT32
    channels = 4 if channels == 3 and not layer.tile else round_up(channels, prices.lanes)  # as an image is encoded
    if layer.tile:
        per_input = prices.transform_input + prices.narrow_input * is_narrow + prices.encode * bool(layer.rounding)
        return total + products * (per_input * channels + prices.transform_output * filters)
    total += math.prod(x[:3]) * channels * prices.encode * (is_narrow or bool(layer.rounding))
    return total + products * words * prices.gather * (layer.window != (1, 1))


def work(tile: int, size: Shape, kernel: Shape, geometry: Geometry) -> tuple[int, int]:
    """Counts the products and weights per channel and filter, for an output [N, H, W]. Tile 0 means direct."""
    if not tile:
        return math.prod([*size, *kernel[:2]]), math.prod(kernel[:2])
    stride = geometry.strides[0]
    points = [side * stride + (3 - stride) * math.ceil(side / tile) for side in size[1:]]
    return size[0] * math.prod(points), (tile + 2) ** 2
