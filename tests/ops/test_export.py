"""Programs from `jax.export` give the same values, with symbolic sizes too, and need nothing of jdl."""

import jax
import numpy as np
import pytest
from flax import nnx

import jdl
from jdl import ops
from tests import oracles
from tests.support import assert_close, needs_kernels, normal

KERNEL = normal(1, 3, 3, 3, 4)
SAME = {(11, 14): [(1, 1), (0, 1)], (8, 9): [(0, 1), (1, 1)]}  # for a window of 3 at stride 2
WINDOWS = {
    "max_pool": (lambda x: ops.max_pool(x, 2), lambda x: oracles.pool(x, np.max, (2, 2), (2, 2), [(0, 0)] * 2)),
    "max_pool, same": (
        lambda x: ops.max_pool(x, 3, strides=2, padding="SAME"),
        lambda x: oracles.pool(x, np.max, (3, 3), (2, 2), SAME[x.shape[1:3]]),
    ),
    "avg_pool": (
        lambda x: ops.avg_pool(x, 3, strides=2, padding=1),
        lambda x: oracles.pool(x, np.mean, (3, 3), (2, 2), [(1, 1)] * 2),
    ),
    "conv2d, valid": (lambda x: ops.conv2d(x, KERNEL, padding="VALID"), lambda x: oracles.conv(x, KERNEL)),
    "conv2d, same": (
        lambda x: ops.conv2d(x, KERNEL, strides=2, padding="SAME"),
        lambda x: oracles.conv(x, KERNEL, strides=2, padding=SAME[x.shape[1:3]]),
    ),
}


def exported(function, shape):
    program = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32"))
    assert "custom_call @jdl" not in program.mlir_module()
    return jax.export.deserialize(program.serialize()).call


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_over_symbolic_sizes(name):
    function, oracle = WINDOWS[name]
    call = exported(function, "n, h, w, 3")
    for size in SAME:
        x = normal(0, 2, *size, 3)
        assert_close(call(x), oracle(x))


def test_a_multibox_head_with_a_symbolic_batch():
    head, x = jdl.ssd.MultiBoxHead([3], [2], num_classes=5, rngs=nnx.Rngs(0)), normal(0, 3, 4, 6, 3)
    for got, [layer] in zip(
        exported(lambda x: head([x]), "n, 4, 6, 3")(x), (head.code_layers, head.class_layers), strict=True
    ):
        assert_close(got, oracles.conv(x, np.asarray(layer.kernel[...]), padding=1).reshape(3, 48, -1))


@pytest.mark.parametrize("shape", ["2, 32, 48, 3", "n, 32, 48, 3"])
def test_a_predictor(shape):
    model, x = jdl.load("demo"), np.random.default_rng(0).random((2, 32, 48, 3), np.float32)
    predictor = jdl.for_inference(model)
    predictor(x)
    assert_close(exported(predictor, shape)(x)[0], model(x)[0], 1e-4)


@needs_kernels
def test_a_predictor_keeps_the_kernels_that_were_asked_for():
    predictor = jdl.for_inference(lambda x: ops.conv2d(x, KERNEL), implementation="native")
    with pytest.raises(ValueError, match="jdl_program"):
        exported(predictor, "1, 4, 6, 3")
