"""Picks the algorithm of a convolution from its shape."""

import math

from jdl_kernels.cpu.steps import Kind, Layer, Role
from jdl_kernels.geometry import Geometry, Shape

WINOGRAD_TILES = {1: (2, 3, 4, 5, 6), 2: (2, 3)}  # by stride

# These costs are in units of one multiply-add. They were fitted on a Zen 3 to each tile size's time in networks.
_STREAM_WEIGHT = 10
_PACK_WEIGHT = 34
_TRANSFORM_INPUT = 8
_TRANSFORM_OUTPUT = 10
_GATHER = 1
# At stride 2 Winograd saves 40% at best, which on a tiny map is not worth the larger weights.
_MIN_STRIDED_PIXELS = 128
_MIN_CHANNELS = 8  # Fewer, as in an image, would leave most of each vector empty in the transforms.


def convolution_layer(
    x: Shape,
    kernel: Shape,
    geometry: Geometry,
    activation: str = "linear",
    *,
    pooled: bool = False,
    packed: bool = False,
    memory_price: int = 0,
    direct: bool = False,
    role: Role = Role.OUTPUT,
) -> Layer:
    """Returns a convolution as a step, with the algorithm that should be fastest.

    Args:
        x: the shape of the NHWC input.
        kernel: the shape of the HWIO kernel.
        geometry: the strides, padding, dilation and groups.
        activation: a name in `ACTIVATIONS`.
        pooled: take a 2x2 maximum at stride 2 before the bias and the activation.
        packed: the weights are packed once, ahead of the calls.
        memory_price: what keeping a packed weight costs, from `price_of_memory`.
        direct: rule out Winograd's method.
        role: the array that the step computes.
    """
    batch, height, width, filters = geometry.output_shape(x, kernel)
    output = (batch, height >> pooled, width >> pooled, filters)
    layer = Layer(Kind.DIRECT, x, output, kernel[:2], geometry, activation, pooled=pooled, role=role)
    if geometry.groups == x[3] == filters and not pooled:
        return layer._replace(kind=Kind.DEPTHWISE)
    tiles = [tile for tile in tile_sizes(kernel, geometry) if not (direct or (pooled and tile % 2))]
    if x[3] < _MIN_CHANNELS and role != Role.INPUT:
        return layer
    # Winograd's gradients exist only at stride 1.
    if geometry.strides != (1, 1) and (role != Role.OUTPUT or batch * height * width < _MIN_STRIDED_PIXELS):
        return layer
    size = x[:3] if role == Role.INPUT else (batch, height, width)
    channels, filters = (filters, x[3]) if role == Role.INPUT else (x[3], filters)

    def cost(tile: int) -> float:
        products, weights = work(tile, size, kernel, geometry)
        transforming = _TRANSFORM_INPUT * max(channels, 8) + _TRANSFORM_OUTPUT * max(filters, 8)
        packing = weights * (memory_price if packed else _PACK_WEIGHT)
        # Arithmetic and the stream of weights overlap, but not perfectly.
        multiplying = math.hypot(products, weights * _STREAM_WEIGHT) + packing
        return products * (transforming if tile else _GATHER * channels) + multiplying * channels * filters

    tile = min([0, *tiles], key=cost)
    return layer._replace(kind=Kind.WINOGRAD, tile=tile) if tile else layer


def price_of_memory(model_bytes: int, packed_bytes: int) -> int:
    """Prices a packed weight, from the size of a model's kernels and of those that are packed so far.

    The fastest tiles take up to seven times a kernel's memory. In a large model, the last tenth of speed would
    nearly double it.
    """
    return 0 if model_bytes <= 128 << 20 else 14 if packed_bytes <= 512 << 20 else 20


def tile_sizes(kernel: Shape, geometry: Geometry) -> tuple[int, ...]:
    """Returns the sides of the Winograd tiles that can compute this convolution."""
    (down, across), _, dilation, groups = geometry
    return WINOGRAD_TILES.get(down, ()) if (*kernel[:2], *dilation, groups, down) == (3, 3, 1, 1, 1, across) else ()


def work(tile: int, size: Shape, kernel: Shape, geometry: Geometry) -> tuple[int, int]:
    """Counts the products and weights per channel and filter, for an output [N, H, W]. Tile 0 means direct."""
    if not tile:
        return math.prod([*size, *kernel[:2]]), math.prod(kernel[:2])
    stride = geometry.strides[0]
    points = [side * stride + (3 - stride) * math.ceil(side / tile) for side in size[1:]]
    return size[0] * math.prod(points), (tile + 2) ** 2
