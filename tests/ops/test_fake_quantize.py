"""`fake_quantize` against ONNX Runtime, and its straight-through gradient against the formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from jdl import JdlError, ops
from jdl._backend.rounding import integer_kernel
from tests.support import assert_close, normal

SCALES = np.array([0.25, 0.013, 0.002], np.float32)


def in_onnx_runtime(x, scale, zero_point):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], axis=-1),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"], axis=-1),
    ]
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)] for name in "xy")
    constants = [numpy_helper.from_array(scale, "scale"), numpy_helper.from_array(zero_point, "zero")]
    graph = helper.make_graph(nodes, "rounding", *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_values_equal_onnx_runtimes(dtype):
    x, zero_point, levels = normal(0, 2, 5, 7, 3), np.array([3, 100, 0], dtype), np.iinfo(dtype)
    x[0, 0, :, 0] = [0.125, 0.375, -0.125, -0.375, 1e30, -np.inf, 0]  # halves, and values far out of range

    def rounded(x):
        return ops.fake_quantize(x, SCALES, zero_point, low=levels.min, high=levels.max)

    with jax.numpy_dtype_promotion("strict"):
        for function in (rounded, jax.jit(rounded), jax.vmap(rounded)):
            assert_close(function(x), in_onnx_runtime(x, SCALES, zero_point), 1e-7)


def test_gradients_pass_straight_through():
    x, weights = normal(0, 4, 6, 3), normal(1, 4, 6, 3)
    of_x, of_scale = jax.grad(lambda x, s: (ops.fake_quantize(x, s, 5) * weights).sum(), (0, 1))(x, SCALES)
    steps = np.rint(x / SCALES)
    clipped = steps.clip(-133, 122)
    assert 0.1 < (steps != clipped).mean() < 0.9
    assert_close(of_x, weights * (steps == clipped))
    assert_close(of_scale, (weights * np.where(steps == clipped, steps - x / SCALES, clipped)).sum((0, 1)), 1e-3)


def test_a_nan_stays_and_bfloat16_is_rounded_in_float32():
    y = ops.fake_quantize(jnp.array([np.nan, 1.0], jnp.bfloat16), 1 / 301, low=0, high=1000)
    assert y.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.asarray(y, float), [np.nan, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"scale": 0.0}, "above zero"), ({"scale": np.ones(2)}, "broadcast"), ({"scale": 1, "low": 127}, "low < high")],
)
def test_mistakes(options, message):
    with pytest.raises(JdlError, match=message):
        ops.fake_quantize(np.ones((2, 3), np.float32), **options)


def test_a_rounded_kernel_gives_its_integers_back():
    integers = np.random.default_rng(0).integers(-50, 51, (3, 2, 9, 5))
    integers[2, 1, 8, :2], integers[..., 3], integers[:2, ..., 4] = (127, -128), 0, 0
    integers[2, 0, 0] = 1, 1, 1, 0, 1  # so that no coarser scale would do
    kernel = (integers * np.array([0.3, 1e-4, 7, 1, 0.01])).astype(np.float32)
    values, scales = integer_kernel(kernel)
    np.testing.assert_array_equal(values, integers)
    np.testing.assert_allclose(values * scales, kernel, 1e-6)
    kernel[2, 1, 3, 2] += 1.2345
    assert integer_kernel(kernel) is None
