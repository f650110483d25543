"""What lies between and after the convolutions of today's networks stays in the one native call."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import jdl
from jdl import ops
from tests import oracles
from tests.support import assert_close, needs_kernels, normal

pytestmark = needs_kernels

X = normal(0, 2, 6, 10, 3)
KERNEL = normal(1, 3, 3, 3, 24) / np.float32(4)
MAP = oracles.conv(X.astype(float), KERNEL, padding=1)
SQUEEZE, EXCITE, MIX = normal(2, 24, 5), normal(3, 5, 24), normal(4, 1, 1, 24, 7) / np.float32(5)
SLOPES = normal(5, 1, 1, 1, 24)


class InJax:
    xp = jnp
    sigmoid = staticmethod(jax.nn.sigmoid)
    softmax = staticmethod(jax.nn.softmax)
    conv = staticmethod(functools.partial(ops.conv2d, padding=0))


class InNumPy:
    xp = np
    sigmoid = staticmethod(special.expit)
    softmax = staticmethod(special.softmax)
    conv = staticmethod(oracles.conv)


def check(function, want=None):
    predictor = jdl.for_inference(lambda x: function(InJax, ops.conv2d(x, KERNEL, padding=1)))
    jax.tree.map(assert_close, predictor(X), function(InNumPy, MAP) if want is None else want)
    return predictor.explain(X)


def squeeze_and_excite(f, y):
    gate = f.xp.maximum(y.mean((1, 2)) @ SQUEEZE, 0) @ EXCITE
    return f.conv(y * f.sigmoid(gate)[:, None, None], MIX)


def shuffle(groups):
    return lambda f, y: f.conv(y.reshape(2, 6, 10, groups, -1).swapaxes(3, 4).reshape(y.shape), MIX)


def focus(f, y):
    def every_other(top, left):
        return (
            y[:, top::2, left::2, :6]
            if f is InNumPy
            else jax.lax.slice(y, (0, top, left, 0), (2, 6, 10, 6), (1, 2, 2, 1))
        )

    return f.conv(f.xp.concatenate([every_other(*corner) for corner in ((0, 0), (1, 0), (0, 1), (1, 1))], 3), MIX)


def attention(f, y):
    heads = y.transpose(0, 3, 1, 2).reshape(2, 2, 12, 60)
    query, key, value = heads[:, :, :3], heads[:, :, 3:6], heads[:, :, 6:]
    shares = f.softmax(query.swapaxes(2, 3) @ key * 0.5, -1)
    return f.conv((value @ shares.swapaxes(2, 3)).reshape(2, 12, 6, 10).transpose(0, 2, 3, 1), MIX[:, :, :12])


def anchor_free_head(f, y):
    levels = [
        each.transpose(0, 3, 1, 2).reshape(2, 24, -1) for each in (y, f.conv(y, normal(6, 2, 2, 24, 24), strides=2))
    ]
    cells = f.xp.concatenate(levels, 2)
    bins = f.softmax(cells[:, :20].reshape(2, 4, 5, -1), 2)
    distances = f.xp.einsum("nsbk,b->nsk", bins, np.arange(5, dtype=np.float32))
    return f.xp.concatenate([(1 - distances) / 8, f.sigmoid(cells[:, 20:])], 1)


def anchor_head(f, y):
    entries = f.sigmoid(y.reshape(2, 6, 10, 3, 8).transpose(0, 3, 1, 2, 4))
    parts = [entries[..., :2] * 2 + normal(7, 1, 1, 6, 10, 2), (entries[..., 2:4] * 2) ** 2, entries[..., 4:]]
    return f.xp.concatenate(parts, -1).reshape(2, -1, 8)


def narrow_heads(f, y):
    return [f.conv(y, MIX[..., first:end]) for first, end in ((0, 1), (1, 5), (5, 7))]


BLOCKS = {
    "squeeze and excite": squeeze_and_excite,
    "a shuffle of two groups": shuffle(2),
    "a shuffle of three groups": shuffle(3),
    "focus": focus,
    "attention": attention,
    "an anchor-free head": anchor_free_head,
    "a head with anchors": anchor_head,
    "narrow heads": narrow_heads,
    "a gate by the maximum": lambda f, y: y / (2 + f.sigmoid(y.max((1, 2), keepdims=True))),
    "prelu": lambda f, y: f.conv(f.xp.where(y > 0, y, SLOPES * y), MIX),
    "a slope of 0.2": lambda f, y: f.xp.where(y > 0, y, 0.2 * y) + y,
    "a relu that is scaled and shifted": lambda f, y: f.conv(f.xp.maximum(y, 0) * abs(SLOPES) + 0.3, MIX),
    "a shift after a Winograd layer": lambda f, y: (
        f.sigmoid(f.conv(y, normal(11, 3, 3, 24, 24) / np.float32(15))) + SLOPES
    ),
    "a relu that changes its sign": lambda f, y: f.xp.maximum(y, 0) * SLOPES - SLOPES,
    "a relu after the residual": lambda f, y: f.xp.maximum(f.conv(y, MIX) + y[..., :7], 0),
    "padded channels": lambda f, y: y + f.xp.pad(y[..., :9], [(0, 0)] * 3 + [(4, 11)], constant_values=2),
    "padded pixels": lambda f, y: f.conv(f.xp.pad(y, [(0, 0), (1, 2), (0, 3), (0, 0)], constant_values=1), MIX),
    "halves that are joined again": lambda f, y: f.xp.concatenate([y[..., :9], y[..., 9:], f.conv(y, MIX)], 3),
    "one map as several results": lambda f, y: [y, y.reshape(2, -1), f.xp.concatenate([y, y]), y],
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_one_native_call(name):
    assert check(BLOCKS[name]).startswith("Native calls: 1. Ops left to XLA: 0.")


@pytest.mark.parametrize("size", [(12, 20), (4, 7)])
def test_a_bilinear_resize_and_its_sum(size):
    def along(y, axis, length):
        places = (np.arange(length) + 0.5) * y.shape[axis] / length - 0.5
        return np.apply_along_axis(lambda line: np.interp(places, np.arange(len(line)), line), axis, y)

    def model(_, y):
        resized = ops.resize(y, size, method="bilinear", rule="pytorch")
        return ops.resize(y * y, size, method="bilinear", rule="pytorch") + resized

    text = check(model, along(along(MAP + MAP**2, 1, size[0]), 2, size[1]))
    assert text.startswith("Native calls: 1. Ops left to XLA: 0.") and text.count("interpolate") == 4


@pytest.mark.parametrize("layout", ["reorg", "reorg3d"])
@pytest.mark.parametrize("inverse", [False, True])
def test_reorg(layout, inverse):
    def model(_, y):
        return ops.reorg(jnp.concatenate([y, y * y], 3), 2, layout=layout, inverse=inverse)

    want = ops.reorg(
        np.concatenate([MAP, MAP**2], 3, dtype="f"), 2, layout=layout, inverse=inverse, implementation="xla"
    )
    assert check(model, want).startswith("Native calls: 1. Ops left to XLA: 0.")


@pytest.mark.parametrize("order", [1, -1])
def test_a_pointwise_convolution_comes_before_the_upsample_that_feeds_it(order):
    widen, mix, bias = normal(8, 2, 2, 24, 64) / np.float32(9), normal(9, 1, 1, 88, 18) / np.float32(9), normal(10, 18)

    def neck(f, y):
        coarse = f.conv(y, widen, strides=2).repeat(2, 1).repeat(2, 2)
        z = f.conv(f.xp.concatenate([coarse, y][::order], 3), mix, bias)
        return z * f.sigmoid(z)

    text = check(neck)
    assert text.startswith("Native calls: 1. Ops left to XLA: 0.") and "conv 1x1 -> [2, 3, 5, 18]" in text


@pytest.mark.parametrize(
    "task", ["segment", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("pose", "obb"))]
)
def test_the_head_of_each_task_is_in_the_one_native_call(task):
    model = jdl.yolo.YOLOv8(2, task=task, features=(8, 8, 8, 16, 16), depth=0.1, rngs=nnx.Rngs(0))
    assert jdl.for_inference(model).explain((1, 32, 64, 3)).startswith("Native calls: 1. Ops left to XLA: 0.")


def test_an_average_pool_that_counts_its_padding():
    want = oracles.pool(np.pad(MAP, [(0, 0), (1, 1), (1, 1), (0, 0)]), np.mean, (3, 3), (2, 2), [(0, 0)] * 2)
    text = check(lambda _, y: nnx.avg_pool(y, (3, 3), (2, 2), [(1, 1)] * 2), want)
    assert text.startswith("Native calls: 1. Ops left to XLA: 0.")


def test_a_pyramid_of_large_pools():
    windows = [((5, 5), 1), ((9, 5), 1), ((4, 5), 2)]

    def model(_, y):
        return [ops.max_pool(y, window, strides=stride, padding=2) for window, stride in windows]

    check(model, [oracles.pool(MAP, np.max, window, (stride,) * 2, [(2, 2)] * 2) for window, stride in windows])


def test_a_long_formula_is_left_to_xla_whole():
    text = check(lambda f, y: ((y * y + 1) * y + 2) * y / 7 - y * 3)
    assert text.startswith("Native calls: 1. Ops left to XLA: 8.")


def test_a_softmax_with_minus_infinity_and_nan():
    mask = np.zeros((1, 1, 10, 24), np.float32)
    mask[..., 0, :5] = -np.inf
    mask[..., 1, 20] = np.nan
    predictor = jdl.for_inference(lambda x: jax.nn.softmax(ops.conv2d(x, KERNEL * 30, padding=1) + mask))
    assert "softmax over axis 3" in predictor.explain(X)
    got = np.asarray(predictor(X))
    np.testing.assert_allclose(got, special.softmax(30 * MAP + mask, -1), 1e-4, 1e-30)
    assert not got[:, :, 0, :5].any()


@st.composite
def moves(draw, shape):
    """Returns a function of (InJax or InNumPy, array, earlier arrays of any shape)."""
    axis = draw(st.integers(0, len(shape) - 1))
    kind = draw(st.sampled_from(["transpose", "reshape", "slice", "join", "constant", "earlier", "sigmoid", "softmax"]))
    if kind == "transpose":
        order = draw(st.permutations(range(len(shape))))
        return lambda f, y, _: y.transpose(order)
    if kind == "reshape":
        sizes = [math.prod(shape)]
        for _ in range(draw(st.integers(0, 3))):
            size = draw(st.sampled_from([each for each in range(1, 65) if sizes[-1] % each == 0]))
            sizes[-1:] = size, sizes[-1] // size
        return lambda f, y, _: y.reshape(sizes)
    if kind == "slice":
        first, step = draw(st.integers(0, shape[axis] // 2)), draw(st.integers(1, 3))
        places = np.arange(first, shape[axis], step)
        return lambda f, y, _: (
            y.take(places, axis) if f is InNumPy else jax.lax.slice_in_dim(y, first, None, step, axis)
        )
    if kind == "join":
        return lambda f, y, _: f.xp.concatenate([y, f.sigmoid(y)], axis)
    if kind in ("constant", "earlier"):
        name = draw(st.sampled_from(["add", "subtract", "multiply", "maximum", "minimum"]))
        other = normal(axis, *(size if draw(st.booleans()) else 1 for size in shape))
        if kind == "constant":
            return lambda f, y, _: getattr(f.xp, name)(other, y)
        return lambda f, y, earlier: getattr(f.xp, name)(
            y, next(each for each in earlier if each.size == y.size).reshape(y.shape)
        )
    return (lambda f, y, _: f.sigmoid(y)) if kind == "sigmoid" else (lambda f, y, _: f.softmax(y, axis))


@pytest.mark.parametrize("examples", [25, pytest.param(400, marks=pytest.mark.exhaustive)])
def test_any_sequence_of_moves_and_arithmetic(examples):
    @settings(max_examples=examples)
    @given(st.data(), st.integers(2, 7))
    def test(data, count):
        steps = []
        values = [MAP]
        for _ in range(count):
            steps.append(data.draw(moves(values[-1].shape)))
            values.append(steps[-1](InNumPy, values[-1], values))
        middle = data.draw(st.integers(0, count))

        def model(f, y):
            values = [y]
            for step in steps:
                values.append(step(f, values[-1], values))
            return [values[-1], values[middle]]

        check(model)

    test()
