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
        default = np.asarray(run(x))
    with jax.default_matmul_precision(None if way == "argument" else "highest"):
        got = np.asarray(run(x))
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert_close(np.nan_to_num(got), np.nan_to_num(want))
    if way != "argument":
        assert (got - want)[0, 10:15].std() < (default - want)[0, 10:15].std() / 1.5


NO_DATA = [np.nan, np.inf, -9999, -3.4e38]


def with_no_data(x, value, share):
    """Puts the value in one cell, or everywhere but on two islands. Returns a mask of those pixels too."""
    spoiled = np.zeros(x.shape, bool)
    if share == "cell":
        spoiled[0, 20, 21, 1] = True
    else:
        spoiled[0] = True
        spoiled[0, 7:31, 9:32] = spoiled[0, 35:40, 2:7] = False
    return np.where(spoiled, np.float32(value), x), spoiled.any(3, keepdims=True).astype(np.float32)


@pytest.mark.parametrize("share", ["cell", "most"])
@pytest.mark.parametrize("stride", [1, 2])
def test_no_data_stays_in_its_own_windows(stride, share):
    x, kernel = normal(0, 2, 44, 50, 48), normal(1, 3, 3, 48, 80) / 200
    conv = jax.jit(lambda x: ops.conv2d(x, kernel, strides=stride))
    for value in NO_DATA:
        dirty, mask = with_no_data(x, value, share)
        touched = oracles.conv(mask, np.ones((3, 3, 1, 1)), strides=stride, padding=1)[..., 0] > 0
        got = np.asarray(conv(dirty))
        with np.errstate(invalid="ignore"):
            want = oracles.conv(dirty, kernel, strides=stride, padding=1)
        assert np.abs(got[~touched] - want[~touched]).max() < 2e-5
        if np.isfinite(value):
            assert np.abs(got - want).max() < 1e-5 * abs(value)
        else:
            assert not np.isfinite(got[touched]).any()


@pytest.mark.parametrize("share", ["cell", "most"])
def test_no_data_stays_in_a_predictors_receptive_fields(share):
    x, kernels = normal(0, 1, 44, 50, 16), [normal(seed, 3, 3, 16, 16) / 9 for seed in (1, 2, 3)]

    def network(x, kernels=kernels, conv=ops.conv2d):
        for kernel in kernels:
            x = conv(x, kernel, activation="leaky", padding=1)
        return ops.max_pool(x, 2)

    predictor = jdl.for_inference(network)
    for value in NO_DATA:
        dirty, mask = with_no_data(x, value, share)
        clean = np.asarray(network(mask, [np.ones((3, 3, 1, 1))] * 3, oracles.conv))[..., 0] == 0
        assert np.abs(predictor(dirty) - predictor(x))[clean].max() < 1e-3


def test_no_data_that_earlier_layers_have_shrunk_stays_in_its_windows_too():
    x, kernel = normal(0, 1, 60, 66, 64), normal(1, 3, 3, 64, 64) / 24
    predictor = jdl.for_inference(lambda x: ops.conv2d(x, kernel))
    spoiled = np.zeros(x.shape, np.float32)
    spoiled[0, ::11, ::13, 0] = 1
    untouched = oracles.conv(spoiled[..., :1], np.ones((3, 3, 1, 1)), padding=1)[..., 0] == 0
    for value in np.geomspace(10, 1e4, 25, dtype=np.float32):
        assert np.abs(predictor(x - value * spoiled) - predictor(x))[untouched].max() < 1e-3


@pytest.mark.parametrize("value", [-9999, -3.4e38])
def test_no_data_whose_windows_have_no_cotangent_adds_nothing_to_the_kernels_gradient(value):
    x, kernel, cotangent = normal(0, 2, 44, 50, 32), normal(1, 3, 3, 32, 32), normal(2, 2, 44, 50, 32) / 64
    cotangent[0, 19:22, 20:23] = 0
    [got] = jax.vjp(lambda kernel: ops.conv2d(with_no_data(x, value, "cell")[0], kernel), kernel)[1](cotangent)
    assert_close(got, oracles.conv_gradients(x, kernel, cotangent, (1, 1), [(1, 1)] * 2, (1, 1), 1)[1], 1e-4)


@pytest.mark.parametrize(("size", "padding"), [(3, 3), (3, 4), (2, 2), (5, 8)])
def test_the_inputs_gradient_with_padding_wider_than_the_kernel(size, padding):
    x, kernel = normal(0, 1, 30, 33, 3), normal(1, size, size, 3, 8)
    y, backward = jax.vjp(lambda x: ops.conv2d(x, kernel, padding=padding, precision="highest"), x)
    cotangent = normal(2, *y.shape)
    want = oracles.conv_gradients(x, kernel, cotangent, (1, 1), [(padding, padding)] * 2, (1, 1), 1)[0]
    assert_close(backward(cotangent)[0], want)


def test_the_mean_of_a_large_flat_map():
    x = np.full((1, 2048, 1500, 1), 0.7, np.float32)
    predictor = jdl.for_inference(lambda x: ops.conv2d(x, np.ones((1, 1, 1, 1), np.float32)).mean((1, 2)))
    assert "Ops left to XLA: 0" in predictor.explain(x)
    assert abs(predictor(x).item() / x.item(0) - 1) < 3e-7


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
