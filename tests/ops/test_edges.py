"""Extreme values and mistaken shapes for the smaller ops."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdl
from jdl import ops
from jdl._backend.activations import FUNCTIONS
from tests import oracles
from tests.support import assert_close, normal

X = np.zeros((1, 4, 6, 3), np.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_activations_and_their_gradients_are_finite_far_out_and_keep_nan(name):
    x = jnp.array([[-1e4, -90.0, -0.0, 0.0, 25.0, 90.0, 1e4]])
    y, gradient = jax.value_and_grad(lambda x: ops.activate(x, name).sum())(x)
    assert np.isfinite([y, *gradient[0]]).all()
    assert np.isnan(ops.activate(jnp.array([jnp.nan]), name)).all()


def test_mish_does_not_overflow_float16():
    x = np.array([-30, -5, 0.5, 8, 300], np.float16)
    assert_close(ops.activate(x, "mish"), oracles.ACTIVATIONS["mish"](x.astype(float)), 1e-3)


def test_the_variance_survives_a_large_mean():
    x = normal(0, 64, 3) + 1e4
    assert_close(ops.batch_statistics(x)[1], x.astype(float).var(0), 1e-3)


def test_statistics_over_a_named_axis_are_global():
    x = normal(0, 4, 5, 3)
    mean, variance = jax.vmap(lambda x: ops.batch_statistics(x, axis_name="i"), axis_name="i")(x)
    assert_close([mean[0], variance[3]], [x.mean((0, 1)), x.var((0, 1))])


def test_ceil_mode_takes_ssd_from_75_to_38():
    assert ops.max_pool(np.zeros((1, 75, 74, 1)), 2, ceil_mode=True).shape == (1, 38, 37, 1)


def test_crop_takes_a_size_or_margins():
    x = normal(0, 1, 6, 9, 2)
    assert_close(ops.crop(x, margins=1), x[:, 1:-1, 1:-1])
    assert_close(jdl.nn.Crop(margins=[[2, 0], 3])(x), x[:, 2:, 3:-3])
    for options in ({}, {"size": 2, "margins": 1}, {"offset": (0, 0), "margins": 1}):
        with pytest.raises(jdl.JdlError, match="either a size"):
            ops.crop(x, **options)
    with pytest.raises(jdl.JdlError, match="margins must be"):
        ops.crop(x, margins=-1)


def test_clipping_and_areas_at_the_edges():
    boxes = np.array([[0, 0, 600, 400], [700, 10, 800, 20], [5, 5, 1, 1]], np.float16)
    assert_close(ops.box_area(ops.clip_boxes(boxes, (400, 600))), [240_000, 0, 0])
    assert_close(jax.grad(lambda box: ops.clip_boxes(box, 1).sum())(jnp.array([0, -0.1, 1, 1.1])), [1, 0, 1, 0])
    assert ops.box_area(ops.clip_boxes(boxes[:0], 1)).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.merge_sum(X, X[..., :1]), r"path 1 has shape \(1, 4, 6, 1\)"),
        (lambda: ops.merge_sum([X, X]), r"write merge_sum\(\*arrays\)"),
        (lambda: ops.merge_sum(X, X, weights=[1.0]), "weights must have shape"),
        (lambda: ops.merge_sum(), "at least one"),
        (lambda: ops.concat(X, X[:, :2]), "only the channels may differ"),
        (lambda: ops.crop(X, 5), "does not fit"),
        (lambda: ops.crop(X, 2, offset=(3, 0)), "does not fit"),
        (lambda: ops.crop(X, margins=2), "leave nothing"),
        (lambda: ops.clip_boxes(np.ones((3, 4)), (1, 2, 3)), r"one number or \(height, width\)"),
        (lambda: ops.max_pool(X, 2, padding=2), "only padding"),
        (lambda: ops.batch_norm(X, np.zeros(1), np.ones(3)), r"mean must have shape \(3,\)"),
        (lambda: ops.l2_normalize(X, np.ones(2)), r"scale must have shape \(3,\)"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jdl.ShapeError, match=message):
        call()


def test_the_functions_need_no_flax():
    code = "import sys; sys.modules['flax'] = None; import jdl, numpy as np\n"
    code += "print(jdl.ops.conv2d(np.ones((1, 2, 3, 1)), np.ones((3, 3, 1, 1))).sum())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "28.0\n"
