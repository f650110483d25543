"""Each algorithm of the CPU kernels, at the shapes where its tiles and blocks end."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jdl import ops
from jdl_kernels import cpu
from jdl_kernels.cpu import library
from jdl_kernels.cpu.algorithms import WINOGRAD_TILES
from jdl_kernels.cpu.recording import record
from jdl_kernels.cpu.steps import Algorithm, Place, View
from jdl_kernels.geometry import Geometry
from tests import oracles
from tests.support import assert_close, needs_kernels, normal

pytestmark = needs_kernels

channel_counts = st.sampled_from([1, 3, 4, 8, 15, 16, 17, 24, 33, 64, 70, 130])
sides = st.integers(1, 15)
pads = st.tuples(st.integers(0, 2), st.integers(0, 2))
epilogues = st.tuples(st.sampled_from(cpu.ACTIVATIONS), st.booleans())


def check(shape, kernel_shape, geometry, epilogue=("leaky", True), *, pooled=False, tolerance=2e-5, **forced):
    """Runs one convolution on a slice of a wider input, into a slot of a wider output."""
    activation, has_residual = epilogue
    if min(geometry.output_size(shape[1:3], kernel_shape[:2])) < 1 + pooled:
        return
    activation = "leaky" if pooled else activation
    margin = 3 if has_residual else 0
    wide = normal(0, *shape[:3], shape[3] + margin)
    bias = normal(1, kernel_shape[3])
    kernel = normal(2, *kernel_shape) / np.float32(np.prod(kernel_shape[:3]) ** 0.5)
    layer = cpu.convolution_layer(shape, kernel_shape, geometry, activation, pooled=pooled)._replace(**forced)
    residual = normal(3, *layer.output_shape)
    weights = cpu.pack(layer, kernel, bias)

    program = cpu.ProgramBuilder()
    x = program.input(wide.shape).slice_channels(margin, wide.shape[3])
    other = program.input(residual.shape)
    y = program.conv(layer, x, program.argument(), program.argument(), other if has_residual else None)
    [got] = jax.jit(program.finish([program.concat([other, y, other])]))(wide, residual, *weights)

    want = oracles.conv(wide[..., margin:], kernel, bias, *geometry, activation)
    want = oracles.pool(want, np.max, (2, 2), (2, 2), [(0, 0)] * 2) if pooled else want
    assert_close(got, np.concatenate([residual, want + residual * has_residual, residual], 3), tolerance)


@pytest.mark.parametrize(("stride", "tile"), [(s, tile) for s, tiles in WINOGRAD_TILES.items() for tile in tiles])
@settings(max_examples=15)
@given(st.integers(1, 3), sides, sides, channel_counts, channel_counts, pads, pads, epilogues, st.booleans())
def test_winograd(stride, tile, n, h, w, c, f, pad_y, pad_x, epilogue, pooled):
    geometry = Geometry((stride, stride), (pad_y, pad_x), (1, 1))
    pooled = pooled and tile % 2 == 0
    tolerance = 2e-5 if tile <= 4 else 1e-4
    check(
        (n, h, w, c),
        (3, 3, c, f),
        geometry,
        epilogue,
        pooled=pooled,
        tolerance=tolerance,
        kind=Algorithm.WINOGRAD,
        tile=tile,
    )


@settings(max_examples=60)
@given(st.data(), sides, sides, channel_counts, channel_counts, pads, pads, epilogues, st.booleans())
def test_direct(data, h, w, c, f, pad_y, pad_x, epilogue, pooled):
    n, groups, *numbers = data.draw(st.tuples(*[st.integers(1, 3)] * 8))
    geometry = Geometry(tuple(numbers[:2]), (pad_y, pad_x), tuple(numbers[2:4]), groups)
    check(
        (n, h, w, c * groups), (*numbers[4:], c, f * groups), geometry, epilogue, pooled=pooled, kind=Algorithm.DIRECT
    )


@settings(max_examples=25)
@given(sides, sides, channel_counts, channel_counts, st.integers(1, 2), epilogues)
def test_pointwise(h, w, c, f, groups, epilogue):
    check((2, h, w, c * groups), (1, 1, c, f * groups), Geometry((1, 1), ((0, 0),) * 2, (1, 1), groups), epilogue)


@settings(max_examples=50)
@given(st.data(), sides, st.integers(1, 45), channel_counts, pads, pads, epilogues)
def test_depthwise(data, h, w, c, pad_y, pad_x, epilogue):
    window = data.draw(st.sampled_from([(3, 3), (5, 5), (1, 3), (2, 5), (7, 7), (3, 2)]))
    strides = data.draw(st.sampled_from([(1, 1), (2, 2), (1, 2), (3, 3)]))
    dilation = data.draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (2, 2)]))
    geometry = Geometry(strides, (pad_y, pad_x), dilation, c)
    check((2, h, w, c), (*window, 1, c), geometry, epilogue, kind=Algorithm.DEPTHWISE, tile=0)


@pytest.mark.parametrize(
    ("shape", "size", "filters", "stride"),
    [
        ((1, 45, 50, 200), 3, 330, 1),
        ((1, 5, 7, 1100), 1, 255, 1),
        ((1, 11, 9, 600), 3, 130, 2),
        ((2, 70, 90, 3), 3, 16, 1),
    ],
)
def test_shapes_that_are_cut_into_many_blocks(shape, size, filters, stride):
    geometry = Geometry((stride,) * 2, ((size // 2,) * 2,) * 2, (1, 1))
    check(shape, (size, size, shape[3], filters), geometry, ("mish", False), tolerance=1e-4)


@settings(max_examples=25)
@given(st.data(), st.integers(1, 2), st.integers(20, 70), st.integers(20, 40))
def test_chains_of_layers_run_by_rows(data, n, h, w):
    x = normal(0, n, h, w, 5)
    want = x
    program = cpu.ProgramBuilder()
    arguments = [x]
    tensor = program.input(x.shape)
    for seed in range(data.draw(st.integers(2, 4))):
        size, stride, dilation, padding = data.draw(
            st.tuples(st.sampled_from([1, 3, 5]), *[st.integers(1, 2)] * 2, pads)
        )
        groups, filters = data.draw(st.sampled_from([(1, 12), (1, 40), (want.shape[3],) * 2]))
        geometry = Geometry((stride, 1), (padding, (size // 2,) * 2), (dilation if want.shape[1] > 9 else 1, 1), groups)
        kernel = normal(seed, min(size, want.shape[1]), size, want.shape[3] // groups, filters) / np.float32(3 * size)
        layer = cpu.convolution_layer(want.shape, kernel.shape, geometry, "leaky")
        bias = normal(9, filters)
        layer = layer._replace(kind=Algorithm.DIRECT, tile=0) if groups == 1 else layer
        arguments += [normal(7, *layer.output_shape), *cpu.pack(layer, kernel, bias)]
        residual = program.input(layer.output_shape)
        tensor = program.conv(layer, tensor, program.argument(), program.argument(), residual)
        want = oracles.conv(want, kernel, bias, *geometry, "leaky") + arguments[-3]
    with mock.patch("jdl_kernels.cpu.chains.worth_chaining", return_value=True) as asked:
        run = jax.jit(program.finish([tensor]))
    assert asked.called
    [got] = run(*arguments)
    assert_close(got, want)
    assert all(np.array_equal(run(*arguments)[0], got) for _ in range(5))


@settings(max_examples=25)
@given(st.data(), sides, sides, channel_counts)
def test_the_layers_between_convolutions(data, h, w, c):
    window, strides = (data.draw(st.tuples(st.integers(1, 5), st.integers(1, 3))) for _ in range(2))
    padding = tuple(((size - 1) // 2, size // 2) for size in window)
    x = normal(0, 2, h, w, c)
    program = cpu.ProgramBuilder()
    tensor = program.input(x.shape)
    layer = cpu.pool_layer("max_pool", x.shape, window, Geometry(strides, padding, (1, 1)))
    pooled = program.step(layer, tensor)
    outputs = [pooled, program.upsample(pooled, strides), program.elementwise(tensor, "swish", tensor), pooled]
    outputs.append(program.step(layer._replace(kind="avg_pool"), tensor))
    got = jax.jit(program.finish(outputs))(x)
    want = oracles.pool(x, np.max, window, strides, padding)
    wanted = [want, want.repeat(strides[0], 1).repeat(strides[1], 2), oracles.ACTIVATIONS["swish"](x) + x, want]
    wanted.append(oracles.pool(x, np.mean, window, strides, padding))
    for pair in zip(got, wanted, strict=True):
        assert_close(*pair, 1e-6)


@pytest.mark.parametrize("name", cpu.ACTIVATIONS)
def test_activations_over_their_whole_range(name):
    x = np.concatenate([np.linspace(-110, 110, 4001), [-3.4e38, -1e30, 1e30, np.nan]]).astype(np.float32)
    program = cpu.ProgramBuilder()
    run = program.finish([program.elementwise(program.input((1, 1, 1, x.size)), name)])
    with np.errstate(invalid="ignore"):
        want = oracles.ACTIVATIONS[name](x.astype(float))
    np.testing.assert_allclose(run(x.reshape(1, 1, 1, -1))[0].ravel(), want, 1e-6, 1e-7)


@pytest.mark.parametrize("activation", cpu.ACTIVATIONS)
@pytest.mark.parametrize(("size", "groups"), [(3, 1), (1, 1), (3, 64)])
def test_nan_in_gives_nan_out(activation, size, groups):
    x = normal(0, 2, 20, 24, 64)
    x[0, 7, 9, 5] = np.nan
    y = ops.conv2d(x, normal(1, size, size, 64 // groups, 64), feature_group_count=groups, activation=activation)
    assert np.isnan(y[0, 7, 9, 5])
    assert np.isfinite(y[1]).all()


def test_max_pool_keeps_nan_wherever_it_is():
    x = np.where(np.eye(4), np.nan, normal(0, 4, 4)).astype(np.float32).reshape(1, 2, 2, 4)
    program = cpu.ProgramBuilder()
    layer = cpu.pool_layer("max_pool", x.shape, (2, 2), Geometry((2, 2), ((0, 0),) * 2, (1, 1)))
    pooled = program.step(layer, program.input(x.shape))
    assert np.isnan(program.finish([pooled])(x)[0]).all()


def test_a_long_chain_of_concatenations():
    program, x = cpu.ProgramBuilder(), normal(0, 1, 2, 3, 1)
    whole = first = program.input(x.shape)
    for _ in range(1100):
        whole = program.concat([whole, program.elementwise(first, "relu")])
    assert_close(program.finish([whole])(x)[0], np.concatenate([x, *[x.clip(0)] * 1100], 3))


def test_work_that_is_cut_for_many_threads_gives_the_same_result():
    x, kernel = normal(0, 1, 20, 26, 48), normal(1, 3, 3, 48, 80) / 20
    conv, results = jax.jit(lambda x: ops.conv2d(x, kernel, implementation="native")), []
    rows = record(lambda: results.append(np.asarray(conv(x))), members=16)
    assert_close(results[0], oracles.conv(x, kernel, padding=1), 1e-4)
    assert rows["round"][-1] == 0 and np.bincount(rows["round"]).max() >= 16


def test_calls_from_many_threads_repeat_exactly():
    inputs = [normal(i, 1, 20 + i, 30, 48) for i in range(3)]
    kernel = normal(9, 3, 3, 48, 80)
    conv = jax.jit(lambda x: ops.conv2d(x, kernel, activation="mish", implementation="native"))
    first = [np.asarray(conv(x)) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda i: np.array_equal(conv(inputs[i % 3]), first[i % 3]), range(300)))


def test_no_corrupt_program_gets_past_the_boundary():
    x = normal(0, 1, 6, 7, 8)
    kernel = normal(1, 3, 3, 8, 8)
    layer = cpu.convolution_layer(x.shape, kernel.shape, Geometry((1, 1), ((1, 1),) * 2, (1, 1)))
    code = layer.encode(View(Place(0), 8), View(Place(2), 8), kernel=Place(1))

    def refusal(code, *inputs):
        with pytest.raises(jax.errors.JaxRuntimeError, match="jdl's CPU kernels") as caught:
            jax.block_until_ready(library.run_program(code, inputs, [layer.output_shape]))
        return str(caught.value)

    with pytest.raises(ValueError, match="no step called 'forgotten'"):
        layer._replace(kind="forgotten").encode(View(Place(0), 8), View(Place(2), 8))
    assert "overruns" in refusal(code, x[:, 1:], kernel)
    assert "overruns" in refusal(code, x, kernel[1:])
    assert "wrong dtype" in refusal(code, x.astype(np.float16), kernel)
    for dtype in (np.int8, np.int32, jnp.bfloat16):  # Other steps take these.
        assert "wrong dtype" in refusal(code, x, np.resize(kernel, 4 * kernel.size).astype(dtype))
    assert "does not match" in refusal(code[:-1], x, kernel)
    assert "overwritten" in refusal(layer.encode(View(Place(0), 8), View(Place(0), 8), kernel=Place(1)), x, kernel)
    for field in (*range(11), *range(12, 33)):  # all but the tile and what an absent buffer leaves unread
        refusal([1 << 62 if index == field else value for index, value in enumerate(code)], x, kernel)
