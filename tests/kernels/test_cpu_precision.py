"""The kernels that multiply in 8 and 16 bits, in each way that this build and processor offer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from jdl_kernels import cpu
from jdl_kernels.cpu import products
from jdl_kernels.cpu.algorithms import WINOGRAD_TILES
from jdl_kernels.cpu.products import Product
from jdl_kernels.cpu.steps import Algorithm
from jdl_kernels.geometry import Geometry
from tests import oracles
from tests.support import assert_close, needs_kernels, normal

pytestmark = needs_kernels

OFFERED = () if cpu.unavailable() else products.offered_products()
INTEGERS = [product for product in OFFERED if product.has_integers]
TILED = [product for product in INTEGERS if product.values_per_word == 2]
channel_counts = st.sampled_from([1, 3, 4, 6, 15, 16, 17, 33, 70, 130])


def run(x, kernel, geometry, scales=None, bias=None, **forced):
    layer = cpu.convolution_layer(x.shape, kernel.shape, geometry)._replace(
        **{"kind": Algorithm.DIRECT, "tile": 0} | forced
    )
    weights = cpu.pack(layer, kernel, np.zeros(kernel.shape[3]) if bias is None else bias, scales)
    assert weights.kernel.dtype == layer.product.dtype
    program = cpu.ProgramBuilder()
    y = program.conv(layer, program.input(x.shape), program.argument(), program.argument())
    return np.asarray(jax.jit(program.finish([y]))(x, *weights)[0])


def integer_convolution(levels, kernel, geometry):
    (down, across), padding, (tall, wide), _ = geometry
    padded = np.pad(levels.astype(np.int64), [(0, 0), *padding, (0, 0)])
    spans = (kernel.shape[0] - 1) * tall + 1, (kernel.shape[1] - 1) * wide + 1
    windows = sliding_window_view(padded, spans, (1, 2))[:, ::down, ::across, :, ::tall, ::wide]
    return np.einsum("nyxcij,ijcf->nyxf", windows, kernel.astype(np.int64))


@st.composite
def convolutions(draw):
    window = draw(st.sampled_from([(1, 1), (3, 3), (3, 3), (2, 5)]))
    strides, dilation = (draw(st.sampled_from([(1, 1), (1, 1), (2, 2), (1, 3)])) for _ in range(2))
    padding = draw(st.sampled_from([((0, 0), (0, 0)), ((1, 1), (1, 1)), ((0, 4), (3, 2))]))
    shape = draw(st.integers(1, 2)), draw(st.integers(1, 9)), draw(st.integers(1, 60)), draw(channel_counts)
    geometry = Geometry(strides, padding, dilation)
    assume(min(geometry.output_size(shape[1:3], window)) > 0)
    return shape, (*window, shape[3], draw(channel_counts)), geometry


@pytest.mark.parametrize("product", INTEGERS)
@settings(max_examples=25)
@given(convolutions(), st.sampled_from([0, -1, -37, -128, -255]))
def test_integers_equal_numpys(product, case, low):
    shape, kernel_shape, geometry = case
    generator = np.random.default_rng(0)
    x = generator.integers(-1200, 1200, shape).astype(np.float32) / 16  # with halves of a step, and values out of range
    kernel = generator.integers(-128, 128, kernel_shape, np.int8)
    scales = 2.0 ** generator.integers(-3, 3, kernel_shape[3])
    got = run(x, kernel, geometry, scales, product=product, rounding=cpu.Rounding(0.25, low, low + 255))
    want = integer_convolution(np.rint(x * 4).clip(low, low + 255), kernel, geometry) * scales / 4
    np.testing.assert_array_equal(got, want.astype(np.float32))


@pytest.mark.parametrize("product", INTEGERS)
@pytest.mark.parametrize("low", [0, -255])
def test_the_largest_sums_neither_saturate_nor_overflow(product, low):
    x = np.broadcast_to(np.array([np.inf, -3.4e38, 0], np.float32)[:, None], (1, 2, 3, 1 << 16))
    kernel = np.broadcast_to(np.array([-128, 127], np.int8), (1, 1, 1 << 16, 2))
    got = run(x, kernel, cpu.POINTWISE, np.ones(2), product=product, rounding=cpu.Rounding(1, low, low + 255))
    want = integer_convolution(x.clip(low, low + 255), kernel, cpu.POINTWISE)
    assert np.abs(want).max() > 2.1e9
    np.testing.assert_array_equal(got, want.astype(np.float32))


@pytest.mark.parametrize("product", INTEGERS)
@pytest.mark.parametrize("width", [9, 50])
def test_a_nan_reaches_its_own_windows(product, width):
    x, geometry = normal(0, 2, 6, width, 20), Geometry((1, 1), ((1, 1),) * 2, (1, 1))
    x[1, 0, 4, 19] = np.nan
    kernel = np.ones((3, 3, 20, 5), np.int8)
    got = run(x, kernel, geometry, np.ones(5), product=product, rounding=cpu.Rounding(0.125, -128, 127))
    np.testing.assert_array_equal(got, oracles.conv(np.rint(x * 8) / 8, kernel, padding=1))


@pytest.mark.parametrize("product", [each for each in OFFERED if each in (Product.FLOAT32, Product.BFLOAT16)])
@settings(max_examples=20)
@given(convolutions())
def test_floats_are_rounded_before_they_are_multiplied(product, case):
    shape, kernel_shape, geometry = case
    x, bias = normal(0, *shape), normal(2, kernel_shape[3])
    kernel = normal(1, *kernel_shape) / np.float32(np.prod(kernel_shape[:3]) ** 0.5)
    if product == Product.BFLOAT16:
        rounding, rounded = None, [each.astype(jnp.bfloat16).astype(float) for each in (x, kernel)]
    else:
        rounding, rounded = cpu.Rounding(1 / 512, -300, 700), [np.rint(x * 512).clip(-300, 700) / 512, kernel]
    got = run(x, kernel, geometry, bias=bias, product=product, rounding=rounding)
    assert_close(got, oracles.conv(*rounded, bias, *geometry))


@pytest.mark.parametrize("product", TILED)
@pytest.mark.parametrize(("stride", "tile"), [(s, tile) for s, tiles in WINOGRAD_TILES.items() for tile in tiles])
def test_int16_tiles_beside_bfloat16(product, stride, tile):
    """Channels and filters differ in size by a factor of a million, which costs floats nothing."""
    sizes = 10 ** np.linspace(-3, 3, 250, dtype=np.float32)
    x = np.abs(normal(0, 2, 17, 23, 250)) * sizes
    kernel = normal(1, 3, 3, 250, 70) / sizes[:, None] * sizes[::3][:70]
    geometry = Geometry((stride, stride), ((1, 1),) * 2, (1, 1))
    want = oracles.conv(x, kernel, None, *geometry)
    in_bfloat16 = oracles.conv(*(each.astype(jnp.bfloat16).astype(float) for each in (x, kernel)), None, *geometry)
    got = run(x, kernel, geometry, kind=Algorithm.WINOGRAD, tile=tile, product=product)
    ours, theirs = (np.std((y - want) / sizes[::3][:70]) for y in (got, in_bfloat16))
    assert ours < theirs * (1 if tile <= 4 else 2)


@pytest.mark.parametrize("product", TILED)
def test_int16_tiles_of_equal_values_do_not_overflow(product):
    x, kernel = np.full((1, 8, 10, 1024), -3e4, np.float32), np.full((3, 3, 1024, 16), 7, np.float32)
    got = run(x, kernel, Geometry((1, 1), ((1, 1),) * 2, (1, 1)), kind=Algorithm.WINOGRAD, tile=4, product=product)
    assert_close(got, oracles.conv(x, kernel, padding=1), 5e-3)
