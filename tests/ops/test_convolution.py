import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jdl
from jdl import ops
from tests import oracles
from tests.support import IMPLEMENTATIONS, assert_close, needs_kernels, normal

X, KERNEL, BIAS = normal(0, 2, 6, 9, 4), normal(1, 3, 3, 2, 6) / 4, normal(2, 6)
pytestmark = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def grouped(implementation, **options):
    return lambda *args: ops.conv2d(*args, feature_group_count=2, implementation=implementation, **options)


@pytest.mark.parametrize(
    ("padding", "size", "strides", "dilation", "pairs"),
    [
        ("HALF", (3, 3), 2, 1, [(1, 1), (1, 1)]),
        ("SAME", (3, 3), 2, 1, [(0, 1), (1, 1)]),
        ("HALF", (2, 4), 1, 1, [(1, 1), (2, 2)]),
        ("SAME", (2, 4), 1, 1, [(0, 1), (1, 2)]),
        ("HALF", (3, 3), 1, (2, 3), [(2, 2), (3, 3)]),
        ("VALID", (3, 2), 1, 1, 0),
        ((1, 2), (1, 1), 1, 1, [(1, 1), (2, 2)]),
    ],
)
def test_padding(implementation, padding, size, strides, dilation, pairs):
    kernel = normal(1, *size, 2, 6)
    got = grouped(implementation, padding=padding, strides=strides, kernel_dilation=dilation)(X, kernel)
    assert_close(got, oracles.conv(X, kernel, None, strides, pairs, dilation, 2))


@pytest.mark.parametrize("multiplier", [1, 3])
def test_depthwise_with_a_channel_multiplier(implementation, multiplier):
    kernel = normal(1, 3, 3, 1, 4 * multiplier)
    got = ops.conv2d(X, kernel, feature_group_count=4, implementation=implementation)
    assert_close(got, oracles.conv(X, kernel, padding=1, groups=4))


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2e-2), (jnp.float16, 3e-3)])
def test_half_precision_with_float32_weights(implementation, dtype, tolerance):
    x, kernel, bias = (np.asarray(a.astype(dtype), np.float32) for a in (X, KERNEL, BIAS))
    function = grouped(implementation, activation="mish")
    got = function(x.astype(dtype), kernel, bias)
    assert got.dtype == dtype
    assert_close(got, oracles.conv(x, kernel, bias, padding=1, groups=2, activation="mish"), tolerance)
    half, full = (jax.grad(lambda k, x: function(x, k, bias).sum())(kernel, x.astype(t)) for t in (dtype, "float32"))
    assert half.dtype == jnp.float32
    assert np.linalg.norm(half - full) < tolerance * np.linalg.norm(full)


def test_float64_is_exact_or_refused(implementation):
    x, kernel = X.astype(float) / 3, KERNEL.astype(float) / 3
    with jax.enable_x64():
        if implementation == "native":
            with pytest.raises(jdl.JdlError, match="float32, not float64"):
                grouped("native")(x, kernel)
            implementation = None
        assert_close(grouped(implementation)(x, kernel), oracles.conv(x, kernel, padding=1, groups=2), 1e-13)


@pytest.mark.parametrize("argument", [0, 1])
def test_the_gradient_that_is_not_asked_for_is_not_computed(implementation, argument):
    def loss(x, kernel):
        return jnp.sin(grouped(implementation)(x, kernel)).sum()

    def convolutions(arguments):
        text = str(jax.make_jaxpr(jax.grad(loss, arguments))(X, KERNEL))
        return text.count("jdl_conv[") + text.count("conv_general_dilated[")

    assert (convolutions(argument), convolutions((0, 1))) == (2, 3)


def test_a_kernel_used_twice_gets_the_sum_of_both_gradients(implementation):
    """A framework kept only the gradient of a shared kernel's last use."""
    kernel, direction = normal(1, 3, 3, 2, 4) / 4, normal(2, 3, 3, 2, 4)
    conv = grouped(implementation, activation="swish")
    shared = jax.grad(lambda k: conv(conv(X, k), k).sum())(kernel)
    first, second = jax.grad(lambda a, b: conv(conv(X, a), b).sum(), (0, 1))(kernel, kernel)
    assert_close(shared, first + second)

    def oracle(k):
        return oracles.conv(oracles.conv(X, k, None, 1, 1, 1, 2, "swish"), k, None, 1, 1, 1, 2, "swish").sum()

    step = 1e-6 * direction.astype(float)
    assert_close(np.sum(shared * direction), (oracle(kernel + step) - oracle(kernel - step)) / 2e-6, 1e-4)


def test_per_example_gradients_and_shard_map_agree_with_the_batch(implementation):
    x = normal(0, 4, 6, 9, 4)

    def loss(kernel, x):
        return jnp.sin(grouped(implementation, strides=2)(x, kernel, BIAS)).sum()

    want = jax.grad(loss)(KERNEL, x)
    assert_close(jax.vmap(jax.grad(loss), (None, 0))(KERNEL, x[:, None]).sum(0), want)
    mesh = jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (PartitionSpec(), PartitionSpec("batch")), "out_specs": PartitionSpec()}
    assert_close(jax.jit(jax.shard_map(jax.grad(loss), mesh=mesh, **specs))(KERNEL, x), want)


def test_a_callable_activation_and_an_empty_batch(implementation):
    want = np.cos(oracles.conv(X, KERNEL, BIAS, padding=1, groups=2))
    assert_close(grouped(implementation, activation=jnp.cos)(X, KERNEL, BIAS), want)
    assert grouped(None)(X[:0], KERNEL).shape == (0, 6, 9, 6)


def test_leaky_has_the_slope_as_its_gradient_at_zero(implementation):
    function = grouped(implementation, activation="leaky")
    assert_close(jax.grad(lambda b: function(X * 0, KERNEL, b).mean((0, 1, 2)).sum())(BIAS * 0), [0.1] * 6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X[0]}, r"x must have the 4 axes NHWC, but its shape is \(6, 9, 4\)"),
        ({"x": X.astype(np.uint8)}, "x must be floating-point"),
        ({"feature_group_count": 1}, r"needs a kernel of shape \(..., 4, filters\)"),
        ({"feature_group_count": 4}, "must divide both the 4 channels of x and the 6 filters"),
        ({"bias": BIAS[:1]}, r"bias must have shape \(6,\)"),
        ({"strides": 0}, "strides must be an integer of at least 1"),
        ({"strides": (1, 1, 1)}, "strides must be one integer or 2"),
        ({"padding": -1}, "padding must be"),
        ({"padding": "same"}, "unknown padding 'same'"),
        ({"padding": "VALID", "kernel_dilation": 3}, "does not fit"),
        ({"activation": "prelu"}, "unknown activation 'prelu'"),
        ({"implementation": "cudnn"}, "unknown implementation"),
    ],
)
def test_mistakes_are_named_even_without_chex(implementation, change, message):
    arguments = {"x": X, "kernel": KERNEL, "feature_group_count": 2, "implementation": implementation} | change
    chex.disable_asserts()
    try:
        with pytest.raises(jdl.JdlError, match="conv2d: .*" + message):
            ops.conv2d(**arguments)
    finally:
        chex.enable_asserts()


@needs_kernels
def test_the_kernels_run_by_default_but_not_in_an_exported_program(implementation):
    assert ("jdl_program" in jax.jit(grouped(implementation)).lower(X, KERNEL).as_text()) == (
        implementation == "native"
    )
    assert "jdl_program" in jax.jit(grouped(None)).lower(X, KERNEL).as_text()
    exported = jax.export.export(jax.jit(grouped(None)), platforms=["cpu", "cuda"])(X, KERNEL)
    assert_close(exported.call(X, KERNEL), oracles.conv(X, KERNEL, padding=1, groups=2))
