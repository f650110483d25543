"""Picks the algorithm of a convolution, from its shape and from what the processor is fast at."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jdl_kernels.cpu import costs, products
from jdl_kernels.cpu.products import Product, Speeds
from jdl_kernels.cpu.steps import Algorithm, Role, Rounding, StepSpec
from jdl_kernels.geometry import Geometry, Shape

WINOGRAD_TILES = {1: (2, 3, 4, 5, 6), 2: (2, 3)}  # by stride

_MAX_INTEGER_DEPTH = 1 << 16  # as checked in src/step_direct.h
# At stride 2 Winograd saves 40% at best, which on a tiny map is not worth the larger weights.
_MIN_STRIDED_PIXELS = 128
_MIN_CHANNELS = 8  # Fewer, as in an image, would leave most of each vector empty in the transforms.
_FINISH_OUTPUT = 25  # the cost of an output's activation and store, which every algorithm pays
_MIN_NARROW_FILTERS = 8  # Fewer gain nothing, and may be part of the decoding, as the mean of a distribution is.


class Allowed(NamedTuple):
    """What a convolution's precision permits. Each but the first needs packed weights."""

    winograd: bool = True
    sixteen_bits: bool = False  # errors of bfloat16's size
    integers: bool = False  # The kernel is int8, and the input is rounded to 256 levels or fewer.


def convolution_layer(
    x: Shape,
    kernel: Shape,
    geometry: Geometry,
    activation: str = "linear",
    *,
    pooled: bool = False,
    rounding: Rounding | None = None,
    allowed: Allowed = Allowed(),  # noqa: B008
    packed: bool = False,
    memory_price: int = 0,
    role: Role = Role.OUTPUT,
) -> StepSpec:
    """Returns a convolution as a step, with the algorithm that should be fastest.

    Args:
        x: the shape of the NHWC input.
        kernel: the shape of the HWIO kernel.
        geometry: the strides, padding, dilation and groups.
        activation: a name in `ACTIVATIONS`.
        pooled: take a 2x2 maximum at stride 2 before the bias and the activation.
        rounding: what is done to the input first, which needs a convolution of one group.
        allowed: the algorithms to choose from.
        packed: the weights are packed once, ahead of the calls.
        memory_price: what keeping a packed word costs, from `price_of_memory`.
        role: the array that the step computes.
    """
    batch, height, width, filters = geometry.output_shape(x, kernel)
    output = (batch, height >> pooled, width >> pooled, filters)
    layer = StepSpec(
        Algorithm.DIRECT, x, output, kernel[:2], geometry, activation, pooled=pooled, role=role, rounding=rounding
    )
    if geometry.groups == x[3] == filters and not pooled and not rounding:
        return layer._replace(kind=Algorithm.DEPTHWISE)
    speeds = products.speeds() if allowed.sixteen_bits or allowed.integers else {Product.FLOAT32: 1}
    prices = costs.of_this_processor()
    return min(
        candidates(layer, allowed, speeds), key=lambda each: costs.estimate(each, prices, speeds, packed, memory_price)
    )


def candidates(layer: StepSpec, allowed: Allowed, speeds: Speeds) -> Iterator[StepSpec]:
    """Yields a direct float32 layer, and each other way to compute it."""
    yield layer
    if layer.geometry.groups > 1:
        return
    channels = layer.input_shape[3]
    int16 = next((each for each in (Product.FUSED_INT16, Product.INT16) if each in speeds), None)
    is_wide = layer.output_shape[3] >= _MIN_NARROW_FILTERS
    if allowed.integers and math.prod(layer.window) * channels <= _MAX_INTEGER_DEPTH:
        if product := Product.INT8 if Product.INT8 in speeds else int16:
            yield layer._replace(product=product)
    elif allowed.sixteen_bits and is_wide and Product.BFLOAT16 in speeds and not layer.rounding:
        yield layer._replace(product=Product.BFLOAT16)
    if not allowed.winograd or (channels < _MIN_CHANNELS and layer.role != Role.INPUT):
        return
    # Winograd's gradients exist only at stride 1.
    is_small = math.prod(layer.output_shape[:3]) << 2 * layer.pooled < _MIN_STRIDED_PIXELS
    if layer.geometry.strides != (1, 1) and (layer.role != Role.OUTPUT or is_small):
        return
    for tile in tile_sizes(layer.window, layer.geometry):
        if layer.pooled and tile % 2:
            continue
        yield layer._replace(kind=Algorithm.WINOGRAD, tile=tile)
        if int16 and is_wide and allowed.sixteen_bits:
            yield layer._replace(kind=Algorithm.WINOGRAD, tile=tile, product=int16)


def price_of_memory(model_bytes: int, packed_bytes: int) -> int:
    """Prices a packed word, from the size of a model's kernels in float32 and of those that are packed so far.

    The fastest tiles take up to seven times a kernel's memory. In a large model, the last tenth of speed would
    nearly double it.
    """
    return 0 if model_bytes <= 128 << 20 else 14 if packed_bytes <= 512 << 20 else 20


def tile_sizes(kernel: Shape, geometry: Geometry) -> tuple[int, ...]:
    """Returns the sides of the Winograd tiles that can compute this convolution."""
    (down, across), _, dilation, groups = geometry
    return WINOGRAD_TILES.get(down, ()) if (*kernel[:2], *dilation, groups, down) == (3, 3, 1, 1, 1, across) else ()


def int8_saving(x: Shape, kernel: Shape, geometry: Geometry) -> float:
    """Estimates the time that int8 saves a convolution, in float32 multiply-adds. It is 0 where int8 does not pay.

    The estimate is for a processor with 8-bit dot products, and not for this one, so that a quantised model does not
    depend on where it was made.
    """
    if geometry.groups > 1 or kernel[3] < _MIN_NARROW_FILTERS:
        return 0
    speeds = dict(products.NOMINAL_SPEEDS)
    del speeds[Product.BFLOAT16]
    layer = StepSpec(Algorithm.DIRECT, x, geometry.output_shape(x, kernel), kernel[:2], geometry)

    def least(layer: StepSpec, allowed: Allowed) -> float:
        return min(costs.estimate(each, costs.AVX512, speeds) for each in candidates(layer, allowed, speeds))

    floats = least(layer, Allowed())
    saving = floats - least(layer._replace(rounding=Rounding(1, 0, 255)), Allowed(sixteen_bits=True, integers=True))
    return saving if saving > (floats + _FINISH_OUTPUT * math.prod(layer.output_shape)) / 6 else 0
