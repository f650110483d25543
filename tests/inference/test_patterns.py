"""Ordinary JAX reaches the kernels. A JAX release that stops a pattern from matching fails here."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax, nn
from jax.ad_checkpoint import checkpoint_name

import jdl
from jdl._graph.fusion import fuse
from jdl._graph.plan import Opaque
from jdl._graph.tracing import trace
from jdl_kernels import cpu
from tests import oracles
from tests.inference import spellings
from tests.support import assert_close, needs_kernels, normal

IMAGES = normal(0, 2, 24, 40, 3)
X = normal(1, 2, 4, 6, 3)
KERNEL = normal(2, 3, 3, 3, 8)  # gives values on both sides of every activation's corners
MAP = oracles.conv(X.astype(float), KERNEL, None, (1, 1), [(1, 1)] * 2, (1, 1), 1, "linear")


def conv(x, kernel=KERNEL, padding="SAME", **options):
    return lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def ops_of(model, x=X):
    return [node.op.name if isinstance(node.op, Opaque) else str(node.op) for node in fuse(trace(model, x.shape)).nodes]


def native_calls(predictor, x):
    return jax.jit(predictor).lower(x).as_text().count("@jdl_program")


@pytest.fixture(scope="module")
def yolov8_reference():
    return spellings.yolov8(spellings.NumPy(), IMAGES), ops_of(spellings.MODELS["jdl"], IMAGES)


@needs_kernels
@pytest.mark.parametrize("name", spellings.MODELS)
@pytest.mark.exhaustive
def test_every_spelling_of_yolov8_is_the_same_one_native_call(name, yolov8_reference):
    wanted, steps = yolov8_reference
    predictor = jdl.for_inference(spellings.MODELS[name])
    jax.tree.map(assert_close, predictor(IMAGES), wanted)
    assert native_calls(predictor, IMAGES) == 1
    found = ops_of(spellings.MODELS[name], IMAGES)
    assert sorted(each for each in found if each != "transpose") == sorted(steps)
    # A channels-first model is transposed only at its two outputs, to its own layout and back.
    assert found.count("transpose") <= 4


ACTIVATIONS = {
    "relu": [nn.relu, lambda x: jnp.maximum(0, x)],
    "relu6": [nn.relu6, lambda x: jnp.clip(x, 0, 6)],
    "leaky": [
        lambda x: nn.leaky_relu(x, 0.1),
        lambda x: jnp.where(x > 0, x, x * 0.1),
        lambda x: jnp.maximum(0.1 * x, x),
    ],
    "relie": [nn.leaky_relu, lambda x: jnp.where(x > 0, x, 0.01 * x), lambda x: jnp.maximum(x, 0.01 * x)],
    "logistic": [nn.sigmoid, lambda x: 1 / (jnp.exp(-x) + 1)],
    "swish": [nn.silu, nn.swish, lambda x: nn.sigmoid(x) * x, lambda x: x / (1 + jnp.exp(-x))],
    "mish": [nn.mish, lambda x: x * jnp.tanh(nn.softplus(x))],
    "hard_swish": [nn.hard_swish, lambda x: x * nn.relu6(x + 3) / 6, lambda x: x * nn.hard_sigmoid(x)],
    "hard_sigmoid": [nn.hard_sigmoid, lambda x: nn.relu6(x + 3) / 6],
}


@pytest.mark.parametrize("name", [name for name in cpu.ACTIVATIONS if name != "linear"])
def test_each_activation_of_the_kernels_is_fused_in_each_spelling(name):
    for function in ACTIVATIONS[name]:
        assert ops_of(lambda x, function=function: function(conv(x))) == [f"conv 3x3 + {name}"]
    results = jdl.for_inference(lambda x: [function(conv(x)) for function in ACTIVATIONS[name]])(X)
    for got in results:
        assert_close(got, oracles.ACTIVATIONS[name](MAP))


def resize(y, *shape):
    return jax.image.resize(y, shape, "nearest")


def by_broadcasting(y):
    return jnp.broadcast_to(y[:, :, None, :, None], (2, 4, 2, 6, 3, 8)).reshape(2, 8, 18, 8)


def pooled(reduce, padding):
    return oracles.pool(MAP, reduce, (3, 2), (1, 2), [(padding, padding)] * 2)


REPEATED = MAP.repeat(2, 1).repeat(3, 2)
LAYERS = {
    "resize": (lambda y: resize(y, 2, 8, 18, 8), ["upsample 2x3"], REPEATED),
    "resize of one axis": (lambda y: resize(y, 2, 4, 18, 8), ["upsample 1x3"], MAP.repeat(3, 2)),
    "repeat": (lambda y: jnp.repeat(jnp.repeat(y, 3, 2), 2, 1), ["upsample 2x3"], REPEATED),
    "broadcast": (by_broadcasting, ["upsample 2x3"], REPEATED),
    "max pool": (lambda y: nnx.max_pool(y, (3, 2), (1, 2)), ["max pool 3x2"], pooled(np.max, 0)),
    "average pool": (lambda y: nnx.avg_pool(y, (3, 2), (1, 2)), ["average pool 3x2"], pooled(np.mean, 0)),
    "padded average pool": (
        lambda y: linen.avg_pool(y, (3, 2), (1, 2), [(1, 1)] * 2, count_include_pad=False),
        ["average pool 3x2"],
        pooled(np.mean, 1),
    ),
    "jdl's average pool": (
        lambda y: jdl.ops.avg_pool(y, (3, 2), strides=(1, 2), padding=1),
        ["average pool 3x2"],
        pooled(np.mean, 1),
    ),
    "split": (lambda y: jnp.split(y, [3], -1), ["channels 0:3", "channels 3:8"], np.split(MAP, [3], -1)),
    "part of a split": (lambda y: jnp.split(y, 4, 3)[2], ["channels 4:6"], MAP[..., 4:6]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_in_plain_jax(name):
    function, steps, want = LAYERS[name]
    assert ops_of(lambda x: function(conv(x))) == ["conv 3x3", *steps]
    jax.tree.map(assert_close, jdl.for_inference(lambda x: function(conv(x)))(X), want)


def closed_call(function):
    from jax.extend.core.primitives import closed_call_p

    def call(x):
        traced = jax.make_jaxpr(function)(x)
        return closed_call_p.bind(x, **closed_call_p.get_bind_params({"call_jaxpr": traced}))[0]

    return call


def with_custom_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), None), lambda _, cotangent: (cotangent,))
    return wrapped


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "custom_vjp": with_custom_vjp,
    "closed_call": closed_call,
    "name": lambda function: lambda x: function(checkpoint_name(x, "x")),
    "stop_gradient": lambda function: lambda x: function(lax.stop_gradient(x)),
    "copy": lambda function: lambda x: function(jnp.copy(x)),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_patterns_are_seen_through_wrappers(name):
    assert ops_of(lambda x: WRAPPERS[name](nn.silu)(conv(x))) == ["conv 3x3 + swish"]


def with_its_gate(y):
    gate = nn.sigmoid(y)
    return y * gate, gate


def with_its_rows(y):
    rows = jnp.repeat(y, 2, 1)
    return jnp.repeat(rows, 2, 2), rows


def blocks(y, shape, axes, result):
    return lax.broadcast_in_dim(y, shape, axes).reshape(result)


def window_sums(y, window=(1, 2, 3, 1)):
    return lax.reduce_window(y, 0.0, lax.add, window, [1] * 4, "VALID")


def pad(y, filler, *widths):
    return conv(lax.pad(y, np.float32(filler), [(0, 0, 0), *widths, (0, 0, 0)]), normal(3, 3, 3, 8, 2) / 9, "VALID")


SLOPES = np.array([0.1] * 7 + [1], np.float32).reshape(1, 1, 1, 8)

# Each entry has a function, the op that must not be found in it, and a part of the reason that `explain` gives.
NEAR_MISSES = {
    "another slope": (lambda y: nn.leaky_relu(y, 0.2), "leaky", "prelu"),
    "a slope one bit off": (lambda y: nn.leaky_relu(y, np.nextafter(np.float32(0.1), 1)), "leaky", "prelu"),
    "a slope for each channel": (lambda y: nn.leaky_relu(y, SLOPES), "leaky", "prelu"),
    "a slope for each column": (lambda y: nn.leaky_relu(y, normal(0, 1, 1, 6, 1)), "prelu", "other constants"),
    "another threshold": (lambda y: jnp.where(y > 1, y, 0.1 * y), "prelu", "other constants"),
    "swapped branches": (lambda y: jnp.where(y > 0, 0.1 * y, y), "leaky", "select_n"),
    "the smaller branch": (lambda y: jnp.minimum(y, 0.1 * y), "leaky", "min"),
    "another ceiling": (lambda y: jnp.clip(y, 0, 5), "relu6", "other constants"),
    "another shift": (lambda y: y * nn.relu6(y + 2) / 6, "hard_swish", "other constants"),
    "a steeper gate": (lambda y: y * nn.sigmoid(1.702 * y), "swish", "mul"),
    "another map's gate": (lambda y: y * nn.sigmoid(y[::-1]), "swish", "mul"),
    "a gate that broadcasts": (lambda y: y * nn.sigmoid(y[..., :1]), "swish", "mul"),
    "an inverted quotient": (lambda y: (1 + jnp.exp(-jnp.abs(y))) / 1, "logistic", "div"),
    "a gate that is read elsewhere": (with_its_gate, "swish", "another op reads"),
    "another dtype": (lambda y: nn.leaky_relu(y.round().astype(jnp.bfloat16), 0.1), "leaky", "only in float32"),
    "integers": (lambda y: jnp.repeat(nn.relu(y.astype(int)), 2, 1), "upsample", "reshape"),
    "a scale of one and a half": (lambda y: resize(y, 2, 6, 9, 8), "upsample", "whole number"),
    "a scale of two and a half": (lambda y: resize(y, 2, 10, 15, 8), "upsample", "whole number"),
    "a smaller size": (lambda y: resize(y, 2, 2, 3, 8), "upsample", "whole number"),
    "bilinear": (lambda y: jax.image.resize(y, (2, 8, 12, 8), "bilinear"), "upsample", "dot_general"),
    "resized channels": (lambda y: resize(y, 2, 4, 6, 16), "upsample", "images or channels"),
    "repeated images": (lambda y: jnp.repeat(y, 2, 0), "upsample", "images or channels"),
    "other indices": (lambda y: y[:, np.array([0, 0, 1, 1, 2, 2, 3, 2])], "upsample", "whole number"),
    "tiled rows": (lambda y: blocks(y, (2, 2, 4, 6, 8), (0, 2, 3, 4), (2, 8, 6, 8)), "upsample", "reshape"),
    "tiled images": (lambda y: blocks(y, (2, 2, 4, 6, 8), (1, 2, 3, 4), (4, 4, 6, 8)), "upsample", "reshape"),
    "rows repeated as columns": (lambda y: blocks(y, (2, 4, 2, 6, 8), (0, 1, 3, 4), (2, 4, 12, 8)), "upsample", "resh"),
    "repeated rows that are read elsewhere": (with_its_rows, "upsample 2x2", "upsample 1x2"),
    "a split of the rows": (lambda y: jnp.split(y, 2, 1), "channels 0", "another axis"),
    "joined rows": (lambda y: jnp.concatenate([y, -y], 1), "concat", "another axis"),
    "a pool of channels": (
        lambda y: lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 2), [1] * 4, "SAME"),
        "max pool",
        "spans",
    ),
    "an average that counts padding": (lambda y: nnx.avg_pool(y, (3, 3), padding="SAME"), "average", "not padding"),
    "a sum over another count": (lambda y: window_sums(y) / 5, "average", "not padding"),
    "a count over a sum": (lambda y: 6 / window_sums(y * y + 1), "average", "div"),
    "an average of channels": (lambda y: window_sums(y, (1, 1, 2, 3)) / 6, "average", "spans"),
    "padding with ones": (lambda y: pad(y, 1, (1, 1, 0), (1, 1, 0)), "none", "pad"),
    "padding between pixels": (lambda y: pad(y, 0, (1, 1, 1), (1, 1, 0)), "none", "pad"),
    "negative padding": (lambda y: pad(y, 0, (1, 1, 0), (-1, 1, 0)), "none", "pad"),
    "a kernel from the input": (lambda y: conv(y, y[:, :, :1].transpose(0, 2, 3, 1) / 99), "conv 2x1", "on the input"),
    "a transposing reshape": (lambda y: lax.reshape(y, y.shape, (0, 2, 1, 3)), "none", "reshape"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_value_and_is_explained(name):
    function, absent, reason = NEAR_MISSES[name]

    def model(x):
        return function(conv(x))

    assert not any(op == absent or op.startswith(f"{absent} ") or op.endswith(f"+ {absent}") for op in ops_of(model))
    predictor = jdl.for_inference(model)
    assert reason in predictor.explain(X)
    jax.tree.map(assert_close, predictor(X), jax.jit(model)(X))


def test_a_convolution_that_is_read_twice_keeps_both_values():
    def model(x):
        y = conv(x)
        return [nn.silu(y * SLOPES), y]

    assert ops_of(model) == ["conv 3x3", "mul", "swish"]
    jax.tree.map(assert_close, jdl.for_inference(model)(X), [oracles.ACTIVATIONS["swish"](MAP * SLOPES), MAP])


@pytest.mark.parametrize("how", ["argument", "setting"])
def test_highest_precision_keeps_a_spike_inside_its_windows(how):
    """Winograd's method would spread the spike's rounding error over its whole tile."""
    x = normal(0, 1, 24, 36, 32)
    x[0, 9, 14] = 1e7
    kernel = normal(1, 3, 3, 32, 32) / 17
    precision = "highest" if how == "argument" else None
    predictor = jdl.for_inference(lambda x: nn.relu(conv(x, kernel, precision=precision)))
    with jax.default_matmul_precision("highest" if how == "setting" else None):
        got = np.array(predictor(x))
    want = oracles.conv(x, kernel, padding=1, activation="relu")
    outside = np.ones((24, 36), bool)
    outside[8:11, 13:16] = False
    assert_close(got[0, outside], want[0, outside])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_narrow_convolution_with_a_float32_result_is_not_rounded(dtype):
    x = X.astype(dtype)
    kernel = KERNEL.astype(dtype)
    predictor = jdl.for_inference(lambda x: nn.relu(conv(x, kernel, preferred_element_type=jnp.float32)))
    assert "it changes the dtype" in predictor.explain(x)
    assert_close(predictor(x), oracles.conv(x.astype(float), kernel.astype(float), padding=1, activation="relu"))


def pool_of_added_axis(y, padding):
    return lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 3, 1), (1, 2, 2, 3, 1), [(0, 0), padding, *[(0, 0)] * 3])


ON_AN_ADDED_AXIS = {
    "a bias": (lambda y: y - SLOPES[None], MAP[:, None] - SLOPES),
    "a pool": (
        lambda y: pool_of_added_axis(y, (0, 0)),
        oracles.pool(MAP, np.max, (2, 3), (2, 3), [(0, 0)] * 2)[:, None],
    ),
    "a pool of only padding": (lambda y: pool_of_added_axis(y, (1, 0)), np.full((2, 1, 2, 2, 8), -np.inf)),
    "a constant that fills the axis": (
        lambda y: y * SLOPES.reshape(1, 8, 1, 1, 1),
        MAP[:, None] * SLOPES.reshape(1, 8, 1, 1, 1),
    ),
}


@pytest.mark.parametrize("name", ON_AN_ADDED_AXIS)
def test_an_op_on_the_axis_that_vmap_leaves(name):
    function, want = ON_AN_ADDED_AXIS[name]
    assert_close(jdl.for_inference(lambda x: function(conv(x)[:, None]))(X), want)


def layouts():
    maps = ["NCHW", "NHWC", "CNWH", "HWNC"]
    for number, (x, kernel, y) in enumerate(itertools.product(maps, ["OIHW", "HWIO", "WOHI"], maps)):
        yield pytest.param(x, kernel, y, marks=[pytest.mark.exhaustive] * (number % 9 != 0))


@pytest.mark.parametrize(("x_axes", "kernel_axes", "y_axes"), list(layouts()))
def test_a_convolution_in_any_layout(x_axes, kernel_axes, y_axes):
    def laid_out(array, old, new):
        return array.transpose([old.index(axis) for axis in new])

    # Every axis has the same length, so that a mix-up of axes gives other values and no error.
    x = normal(0, 4, 4, 4, 4)
    kernel = normal(1, 2, 3, 2, 4)
    bias = normal(2, 1, 1, 1, 4)
    widths = {"H": (1, 0), "W": (0, 2)}

    def model(x):
        padded = jnp.pad(x, [widths.get(axis, (0, 0)) for axis in x_axes])
        specs = ((x_axes, "NCHW"), (kernel_axes, "OIHW"), (y_axes, "NCHW"))
        numbers = lax.ConvDimensionNumbers(*(tuple(map(axes.index, order)) for axes, order in specs))
        weights = laid_out(kernel, "HWIO", kernel_axes)
        y = lax.conv_general_dilated(padded, weights, (1, 1), "VALID", None, None, numbers, feature_group_count=2)
        y = nn.silu(y + laid_out(bias, "NHWC", y_axes))
        return jnp.repeat(y, 2, y_axes.index("W")), y * laid_out(bias.swapaxes(1, 3), "NHWC", y_axes)

    want = oracles.conv(x.astype(float), kernel, bias.ravel(), (1, 1), list(widths.values()), (1, 1), 2, "swish")
    wanted = [laid_out(y, "NHWC", y_axes) for y in (want.repeat(2, 2), want * bias.swapaxes(1, 3))]
    x = laid_out(x, "NHWC", x_axes)
    assert [op for op in ops_of(model, x) if op != "transpose"] == ["conv 2x3 + bias + swish", "upsample 1x2", "mul"]
    jax.tree.map(assert_close, list(jdl.for_inference(model)(x)), wanted)


@needs_kernels
def test_channels_first_weights_are_packed_once(monkeypatch):
    packed = []
    pack = cpu.pack
    monkeypatch.setattr(cpu, "pack", lambda *args: packed.append(args) or pack(*args))
    kernel = jnp.asarray(normal(0, 8, 4, 1, 1))
    predictor = jdl.for_inference(lambda x: lax.conv(x, kernel, (1, 1), "SAME"))
    predictor(X)
    predictor(X[:1])
    assert len(packed) == 1


@needs_kernels
def test_a_head_that_decodes_each_level_in_turn_adds_no_call():
    def model(x):
        return [nn.sigmoid(conv(x, KERNEL * scale)[:, ::2]) for scale in (1, 0.5, 0.25)]

    predictor = jdl.for_inference(model)
    assert native_calls(predictor, X) == 1
    assert_close(predictor(X)[1], oracles.ACTIVATIONS["logistic"](MAP[:, ::2] / 2))


@needs_kernels
def test_explain_lists_calls_and_reasons():
    def model(x):
        y = conv(x)
        y = y + nn.silu(conv(y, normal(0, 1, 1, 8, 8)) * 2 + 1)
        y = jnp.where(y > 1, y, 0.1 * y)
        return jdl.ops.max_pool(y, 2).astype(jnp.float16)

    predictor = jdl.for_inference(model)
    assert predictor.explain(X) == predictor.explain(X.shape) == predictor.explain(X.astype(float))
    assert predictor.explain(X).splitlines() == [
        "Native calls: 2. Ops left to XLA: 4.",
        "native call 1:",
        "  conv 3x3 -> [2, 4, 6, 8]",
        "  conv 1x1 + scale + bias + swish + residual -> [2, 4, 6, 8]",
        "XLA:",
        "  gt -> [2, 4, 6, 8]: no fused op matches it",
        "  mul -> [2, 4, 6, 8]: a constant is folded only per channel, before any activation, "
        "and if nothing else reads the map",
        "  select_n -> [2, 4, 6, 8]: it has the form of leaky, with other constants",
        "native call 2:",
        "  max pool 2x2 -> [2, 2, 3, 8]",
        "XLA:",
        "  convert_element_type -> [2, 2, 3, 8]: no fused op matches it",
    ]


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"implementation": "xla"}], ids=str)
def test_explain_counts_the_calls_that_are_made(options):
    predictor = jdl.for_inference(jdl.load("demo"), **options)
    x = np.zeros((1, *predictor.detector_spec.input_shape), np.float32)
    assert predictor.explain().startswith(f"Native calls: {native_calls(predictor, x)}.")


def test_explain_names_pallas():
    text = jdl.for_inference(conv, implementation="pallas").explain(X)
    assert text.splitlines()[1:] == ["Pallas:", "  conv 3x3 -> [2, 4, 6, 8]"]


@pytest.mark.parametrize("x", [None, "dog.jpg", 416, (1, -4, 6, 3), (1, 4.0, 6, 3)])
def test_explain_says_what_it_takes(x):
    with pytest.raises(jdl.JdlError, match="explain: x must be an input or its shape"):
        jdl.for_inference(conv).explain(x)
