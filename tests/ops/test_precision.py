"""What the CPU kernels give at the default precision, which allows Winograd's method, and at the highest."""

import jax
import numpy as np
import pytest

import jdl
from jdl import ops
from tests import oracles
from tests.support import assert_close, needs_kernels, normal

pytestmark = needs_kernels


@pytest.mark.parametrize("way", ["argument", "setting", "predictor"])
def test_the_highest_precision_keeps_an_outlier_and_a_nan_to_their_own_windows(way):
    x, kernel = normal(0, 1, 24, 30, 64), normal(1, 3, 3, 64, 64) / 24
    x[0, 5, 7, 0], x[0, 17, 21, 0] = 1e6, np.nan
    want = oracles.conv(x, kernel, padding=1)

    def conv(x, **options):
        return ops.conv2d(x, kernel, **options)

    run = {"argument": lambda x: conv(x, precision="highest"), "setting": jax.jit(conv)}.get(way)
    run = run or jdl.for_inference(conv)
    if way != "argument":  # the default is Winograd's, and what it compiled must not be used again
        assert np.isnan(run(x)).any(3).sum() > 9
    with jax.default_matmul_precision(None if way == "argument" else "highest"):
        got = np.asarray(run(x))
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert_close(np.nan_to_num(got), np.nan_to_num(want))


def test_the_highest_precision_holds_for_both_gradients():
    x, kernel, cotangent = normal(0, 4, 24, 30, 64), normal(1, 3, 3, 64, 64) / 24, normal(2, 4, 24, 30, 64)
    cotangent[0, 5, 7, 0], x[1, 0, 0, 3] = np.nan, np.nan
    got = jax.vjp(lambda *args: ops.conv2d(*args, precision="highest"), x, kernel)[1](cotangent)
    for each, want in zip(
        got, oracles.conv_gradients(x, kernel, cotangent, (1, 1), [(1, 1)] * 2, (1, 1), 1), strict=True
    ):
        np.testing.assert_array_equal(np.isnan(each), np.isnan(want))


@pytest.mark.parametrize("shape", [(1, 52, 60, 128), (1, 26, 30, 256), (2, 104, 96, 32)])
def test_the_default_precision_is_within_its_documented_error(shape):
    x, kernel = normal(0, *shape), normal(1, 3, 3, shape[3], 2 * shape[3])
    want = oracles.conv(x, kernel, padding=1)
    assert np.abs(ops.conv2d(x, kernel) - want).max() < 1e-4 * want.std()
