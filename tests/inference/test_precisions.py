"""Predictors in bfloat16, and of models that round their convolutions' inputs and kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdl
from jdl import ops
from jdl_kernels import cpu
from jdl_kernels.cpu.products import Product
from tests import oracles
from tests.support import assert_close, needs_kernels, normal

pytestmark = needs_kernels

X = normal(0, 2, 26, 30, 64)
KERNELS = [normal(1, 3, 3, 64, 96) / 24, normal(2, 1, 1, 96, 64) / 10]


@pytest.fixture
def products(monkeypatch):
    """Lists the product of each convolution that is packed."""
    found = []
    pack = cpu.pack
    monkeypatch.setattr(cpu, "pack", lambda layer, *weights: found.append(layer.product) or pack(layer, *weights))
    return found


def block(x, conv=ops.conv2d, **options):
    y = conv(x, KERNELS[0], padding=1, activation="swish", **options)
    return x + conv(y, KERNELS[1], activation="leaky", **options)


def test_bfloat16_stays_in_one_call_and_errs_as_bfloat16_does(products):
    predictor, want = jdl.for_inference(block, dtype=jnp.bfloat16), block(X, oracles.conv)
    got = predictor(X)
    assert got.dtype == np.float32
    assert predictor.explain(X).startswith("Native calls: 1. Ops left to XLA: 0.")
    assert np.std(got - want) < 2**-8 * np.std(want - X)
    if Product.BFLOAT16 in cpu.speeds():
        assert Product.FLOAT32 not in products


@pytest.mark.parametrize(("dtype", "precision"), [(None, None), ("float16", None), ("bfloat16", "highest")])
def test_all_else_multiplies_in_float32(products, dtype, precision):
    got = jdl.for_inference(lambda x: block(x, precision=precision), dtype=dtype)(X)
    assert products == [Product.FLOAT32] * 2
    assert_close(got, block(X, oracles.conv), 1e-4)


def scales_of(kernel):
    """Powers of two, so that every way to divide by them rounds a weight to the same integer."""
    return 2 ** np.ceil(np.log2(np.abs(kernel).max((0, 1, 2)) / 127))


def rounded_conv(x, kernel, levels=(0, 255), **options):
    x = ops.fake_quantize(x, 1 / 32, 100, low=levels[0], high=levels[1])
    return ops.conv2d(x, ops.fake_quantize(kernel, scales_of(kernel)), **options)


def rounded_oracle(x, kernel, levels=(0, 255), **options):
    scales = scales_of(kernel)
    x = (np.clip(np.rint(x * 32) + 100, *levels) - 100) / 32
    return oracles.conv(x, np.rint(kernel / scales) * scales, **options)


def test_a_rounded_convolution_multiplies_integers_and_keeps_its_epilogue_in_floats(products):
    kernel, gain = normal(3, 1, 1, 64, 64) / 8, normal(4, 1, 1, 1, 64)
    predictor = jdl.for_inference(lambda x: x + jax.nn.silu(rounded_conv(x, kernel) * gain + 1))
    want = X + oracles.ACTIVATIONS["swish"](rounded_oracle(X, kernel) * gain + 1)
    assert_close(predictor(X), want)
    assert products[0].has_integers == any(product.has_integers for product in cpu.speeds())
    assert "round to 256 levels + int8 conv 1x1 + scale + bias + swish + residual" in predictor.explain(X)
    exported = jax.export.export(jax.jit(predictor))(X)
    assert_close(exported.call(X), want)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 5e-3), ("float32", 2e-5)])
def test_a_quantised_layer_may_take_int16_tiles_unless_float32_is_asked_for(dtype, tolerance):
    got = jdl.for_inference(lambda x: rounded_conv(x, KERNELS[0]), dtype=dtype)(X)
    assert np.std(got - rounded_oracle(X, KERNELS[0], padding=1)) < tolerance


@pytest.mark.parametrize(("groups", "levels"), [(64, (0, 255)), (4, (0, 255)), (1, (-500, 500)), (1, (101, 200))])
def test_what_int8_cannot_take_is_rounded_in_floats(products, groups, levels):
    kernel = normal(5, 3, 3, 64 // groups, 64) / 24
    got = jdl.for_inference(lambda x: rounded_conv(x, kernel, levels, feature_group_count=groups))(X)
    assert products == [Product.FLOAT32]
    assert_close(got, rounded_oracle(X, kernel, levels, padding=1, groups=groups), 1e-4)
