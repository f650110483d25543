"""The CPU kernels' gradients and their batch norm, against float64 formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

from jdl import nn, ops
from jdl._backend.normalization import normalize_batch, normalize_frozen
from jdl_kernels import cpu
from jdl_kernels.cpu import gradients
from jdl_kernels.cpu.algorithms import WINOGRAD_TILES
from jdl_kernels.cpu.steps import Algorithm, Role
from jdl_kernels.geometry import Geometry
from tests import oracles
from tests.kernels.test_cpu import channel_counts, pads, sides
from tests.support import assert_close, needs_kernels, normal

pytestmark = needs_kernels


def check(shape, kernel_shape, geometry, tolerance=2e-5, **forced):
    if min(geometry.output_size(shape[1:3], kernel_shape[:2])) < 1:
        return
    x = normal(0, *shape)
    kernel = normal(1, *kernel_shape)
    cotangent = normal(2, *geometry.output_shape(shape, kernel_shape))
    wanted = oracles.conv_gradients(x, kernel, cotangent, *geometry)
    for role, known, want in zip((Role.INPUT, Role.KERNEL), (kernel, x), wanted, strict=True):
        layer = cpu.convolution_layer(shape, kernel_shape, geometry, role=role)._replace(**forced)
        scale = want.std() + 1
        assert_close(gradients._run(layer, known, cotangent, want.shape) / scale, want / scale, tolerance, role.name)


@pytest.mark.parametrize("tile", WINOGRAD_TILES[1])
@settings(max_examples=8)
@given(st.integers(1, 3), sides, sides, channel_counts, channel_counts, pads, st.tuples(st.integers(0, 4), st.just(3)))
def test_winograd(tile, n, h, w, c, f, pad_y, pad_x):
    geometry = Geometry((1, 1), (pad_y, pad_x), (1, 1))
    check((n, h, w, c), (3, 3, c, f), geometry, 2e-5 if tile <= 4 else 1e-4, kind=Algorithm.WINOGRAD, tile=tile)


@settings(max_examples=50)
@given(st.data(), sides, sides, channel_counts, channel_counts, pads, pads)
def test_direct(data, h, w, c, f, pad_y, pad_x):
    n, groups, *numbers = data.draw(st.tuples(*[st.integers(1, 3)] * 2, *[st.integers(1, 4)] * 6))
    geometry = Geometry(tuple(numbers[:2]), (pad_y, pad_x), tuple(numbers[2:4]), groups)
    check((n, h, w, c * groups), (*numbers[4:], c, f * groups), geometry, kind=Algorithm.DIRECT)


@settings(max_examples=40)
@given(st.data(), sides, st.integers(1, 30), channel_counts, pads, pads)
def test_depthwise(data, h, w, c, pad_y, pad_x):
    window = data.draw(st.sampled_from([(3, 3), (5, 5), (1, 3), (2, 5), (3, 2)]))
    strides = data.draw(st.sampled_from([(1, 1), (2, 2), (1, 2), (3, 3)]))
    dilation = data.draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (2, 2)]))
    check(
        (2, h, w, c), (*window, 1, c), Geometry(strides, (pad_y, pad_x), dilation, c), kind=Algorithm.DEPTHWISE, tile=0
    )


@pytest.mark.parametrize(
    ("shape", "size", "filters", "stride"),
    [
        ((2, 45, 50, 72), 3, 100, 1),
        ((2, 9, 11, 600), 3, 130, 1),
        ((3, 15, 17, 1100), 1, 255, 1),
        ((2, 21, 19, 300), 3, 130, 2),
        ((2, 70, 90, 3), 3, 16, 2),
    ],
)
def test_shapes_that_are_cut_into_many_blocks(shape, size, filters, stride):
    check(shape, (size, size, shape[3], filters), Geometry((stride,) * 2, ((size // 2,) * 2,) * 2, (1, 1)), 1e-4)


@settings(max_examples=30)
@given(st.data(), sides, sides, channel_counts)
def test_the_first_maximum_gets_a_pools_gradient(data, h, w, c):
    window, strides = (data.draw(st.tuples(st.integers(1, 5), st.integers(1, 3))) for _ in range(2))
    padding = tuple(((size - 1) // 2, size // 2) for size in window)
    x = normal(0, 2, h, w, c).round()  # with many ties
    y, pull = jax.vjp(lambda x: ops.max_pool(x, window, strides=strides, padding=padding), x)
    cotangent = normal(1, *y.shape)
    want = np.zeros(x.shape)
    padded = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=-np.inf)
    n, channel = np.indices((2, c))
    for i, j in np.ndindex(y.shape[1:3]):
        top = i * strides[0]
        left = j * strides[1]
        first = padded[:, top : top + window[0], left : left + window[1]].reshape(2, -1, c).argmax(1)
        want[n, top + first // window[1] - padding[0][0], left + first % window[1] - padding[1][0], channel] += (
            cotangent[:, i, j]
        )
    assert_close(pull(cotangent)[0], want)


def normalized(x, scale, bias, activation, epsilon, outside):
    deviation = x.std((0, 1)) + epsilon if outside else np.sqrt(x.var((0, 1)) + epsilon)
    return oracles.ACTIVATIONS[activation]((x - x.mean((0, 1))) / deviation * scale + bias)


@pytest.mark.parametrize("activation", [*cpu.ACTIVATIONS, "tanh"])
@settings(max_examples=5)
@given(st.sampled_from([5, 37, 700]), channel_counts, st.booleans())
def test_batch_norm(activation, pixels, c, outside):
    arrays = (3 * normal(0, 2, pixels, c) + 1, 3 * normal(1, c), normal(2, c))
    options = (activation, 0.01, outside)
    cotangent = normal(3, 2, pixels, c)
    (y, mean, variance), pull = jax.vjp(lambda *arrays: tuple(normalize_batch(*arrays, *options)), *arrays)
    wide = [array.astype(float) for array in arrays]
    assert_close(y, normalized(*wide, *options))
    assert_close([mean, variance], [wide[0].mean((0, 1)), wide[0].var((0, 1))], 2e-6)
    for index, gradient in enumerate(pull((cotangent, mean, variance))):
        direction = normal(4, *gradient.shape).astype(float)
        ahead, behind = (
            normalized(*wide[:index], wide[index] + step * direction, *wide[index + 1 :], *options)
            for step in (1e-8, -1e-8)
        )
        terms = gradient * direction
        assert abs(terms.sum() - ((ahead - behind) * cotangent).sum() / 2e-8) <= 1e-4 * np.linalg.norm(terms) + 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("outside", [False, True])
def test_statistics_of_offset_spiky_and_dead_channels(outside):
    x = normal(0, 1, 160_000, 3) * np.float32([0.1, 1e-3, 0]) + np.float32([1000, 0, 7])
    x[0, 10_000, 1] = 1e4  # a pixel that the first guess of the mean looks at
    arrays = x, jnp.ones(3), jnp.zeros(3)
    _, mean, variance = normalize_batch(*arrays, "linear", 1e-5, outside)
    np.testing.assert_allclose([mean, variance], [x.mean(1, float)[0], x.var(1, float)[0]], 2e-6)
    gradient = jax.grad(lambda x: jnp.sin(normalize_batch(x, *arrays[1:], "linear", 1e-5, outside)[0]).sum())
    assert np.isfinite(gradient(x)).all()
    assert np.isfinite(jax.vmap(gradient)(x[None])).all()  # by the formula


def test_batch_norm_under_the_other_transforms():
    def function(*arrays):
        return normalize_batch(*arrays, "mish", 1e-5, False)[0]

    arrays = normal(0, 3, 5, 4), normal(1, 4), normal(2, 4)
    check_grads(jax.jit(function), arrays, order=2, eps=1e-3, atol=1e-2, rtol=1e-2)
    stacked = np.stack([arrays[0], arrays[0][::-1] ** 2])
    want = [normalized(x.astype(float), *arrays[1:], "mish", 1e-5, False) for x in stacked]
    assert_close(jax.vmap(function, (0, None, None))(stacked, *arrays[1:]), want)
    _, pull = jax.vjp(function, *arrays)
    assert_close(jax.linear_transpose(pull, arrays[0])(arrays)[0], jax.jvp(function, arrays, arrays)[1])


def test_a_training_step_stays_on_the_kernels_and_repeats_exactly():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nn.ConvBlock(3, 48, 3, strides=2, rngs=rngs),
        nn.ConvBlock(48, 48, 3, activation="mish", rngs=rngs),
        nn.MaxPool(2),
        nn.ConvBlock(48, 48, 3, feature_group_count=48, rngs=rngs),
    )
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)
    step = jax.jit(jax.grad(lambda parameters, x: jnp.sin(nnx.merge(graph, parameters, rest, copy=True)(x)).mean()))
    x = normal(0, 4, 60, 84, 3)
    text = step.lower(parameters, x).as_text()
    assert not any(slow in text for slow in ("stablehlo.convolution", "select_and_scatter", "stablehlo.sqrt"))
    first = jax.tree.leaves(step(parameters, x))
    assert all(all(map(np.array_equal, first, jax.tree.leaves(step(parameters, x)))) for _ in range(20))
    x[1, 7, 9, 2] = np.nan
    assert np.isnan(step(parameters, x).layers[0].kernel[...]).all()


@pytest.mark.parametrize("activation", ["leaky", "swish", "hard_swish"])
@pytest.mark.parametrize("outside", [False, True])
def test_frozen_batch_norm(activation, outside):
    arrays = (3 * normal(0, 2, 9, 41, 12) + 1, normal(1, 12), 1 + normal(2, 12) ** 2, 2 * normal(3, 12), normal(4, 12))
    cotangent = normal(5, *arrays[0].shape)

    def by_numpy(x, mean, variance, scale, bias):
        deviation = np.sqrt(variance) + 0.01 if outside else np.sqrt(variance + 0.01)
        return oracles.ACTIVATIONS[activation]((x - mean) / deviation * scale + bias)

    y, pull = jax.vjp(lambda x, *vectors: normalize_frozen(x, vectors, activation, 0.01, outside), *arrays)
    wide = [array.astype(float) for array in arrays]
    assert_close(y, by_numpy(*wide))
    for index, gradient in enumerate(pull(cotangent)):
        direction = normal(6, *gradient.shape).astype(float)
        ahead, behind = (
            by_numpy(*wide[:index], wide[index] + step * direction, *wide[index + 1 :]) for step in (1e-8, -1e-8)
        )
        terms = gradient * direction
        assert abs(terms.sum() - ((ahead - behind) * cotangent).sum() / 2e-8) <= 1e-4 * np.linalg.norm(terms) + 1e-4


def test_a_frozen_block_takes_its_gradient_from_the_kernel():
    block = nn.ConvBlock(3, 8, 3, rngs=nnx.Rngs(0))
    block.eval()
    program = jax.jit(jax.grad(lambda x: (block(x) ** 2).sum())).lower(normal(0, 1, 4, 6, 3)).as_text()
    assert program.count("@jdl_frozen_norm") == 2
