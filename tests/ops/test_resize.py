"""Each rule of `resize` against a program that follows it."""

import itertools

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdl
from jdl import ops
from jdl._backend.resize_rules import nearest_pixels, source_positions
from tests import oracles
from tests.ops.onnx_operator import nchw, nhwc, operator
from tests.support import assert_close, needs_kernels, normal

X = normal(0, 2, 5, 8, 3)
MODES = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_half_pixel_for_nn".split()
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


def onnx_resize(mode, rounding):
    """Bilinear, without a rounding."""
    options = {"mode": "nearest", "nearest_mode": rounding} if rounding else {"mode": "linear"}
    return operator("Resize", coordinate_transformation_mode=mode, **options)


def resize(size, **options):
    return jax.jit(lambda x: ops.resize(x, size, **options))(X)


@pytest.mark.parametrize("mode", MODES)
def test_onnx_rules_read_where_onnx_runtime_does_at_every_small_size(mode):
    for rounding in [*ROUNDINGS, None]:
        run = onnx_resize(mode, rounding)
        for old, new in itertools.product(range(1, 22), repeat=2):
            want = run(np.arange(old, dtype="f4").reshape(1, 1, 1, old), None, None, np.array([1, 1, 1, new])).ravel()
            axis = (old, new, None)
            got = nearest_pixels(mode, rounding, *axis) if rounding else source_positions(mode, *axis)
            assert abs(got - want).max() < 2e-5, (rounding, old, new)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", None])
@pytest.mark.parametrize("mode", MODES)
def test_a_scale_that_the_size_was_rounded_from(mode, rounding):
    want = nhwc(onnx_resize(mode, rounding)(nchw(X), None, np.array([1, 1, 1.7, 0.7], "f4")))
    method = "nearest" if rounding else "bilinear"
    assert_close(resize((8, 5), method=method, rule=mode, rounding=rounding, scale=(1.7, 0.7)), want)


@pytest.mark.parametrize(
    ("rule", "mode", "rounding"),
    [
        ("pytorch", "asymmetric", "floor"),
        ("pytorch", "half_pixel", None),
        ("pytorch_align_corners", "align_corners", None),
        ("tensorflow1", "asymmetric", "floor"),
        ("tensorflow1", "asymmetric", None),
        ("tensorflow1_align_corners", "align_corners", "round_prefer_ceil"),
        ("tensorflow1_align_corners", "align_corners", None),
        ("tensorflow2", "tf_half_pixel_for_nn", "floor"),
        ("tensorflow2", "half_pixel", None),
    ],
)
def test_a_framework_matches_the_onnx_mode_that_it_is_exported_as(rule, mode, rounding):
    want = nhwc(onnx_resize(mode, rounding)(nchw(X), None, None, np.array([2, 3, 9, 3])))
    assert_close(resize((9, 3), method="nearest" if rounding else "bilinear", rule=rule), want)


def test_opencv():
    for method, flag in {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR}.items():
        want = [cv2.resize(image, (3, 9), interpolation=flag) for image in X]
        assert_close(resize((9, 3), method=method, rule="opencv"), want)
    for old, new in itertools.product(range(1, 60), repeat=2):
        want = cv2.resize(np.arange(old, dtype="f4")[None], (new, 1), interpolation=cv2.INTER_NEAREST)[0]
        assert (nearest_pixels("opencv", None, old, new, None) == want).all()


@needs_kernels
@pytest.mark.parametrize("options", [{}, {"rule": "pytorch"}, {"rule": "half_pixel", "rounding": "round_prefer_floor"}])
def test_whole_factors_are_a_fused_upsample(options):
    predictor = jdl.for_inference(lambda x: ops.resize(x, (10, 24), **options))
    assert_close(predictor(X), X.repeat(2, 1).repeat(3, 2))
    assert "upsample 2x3" in predictor.explain(X.shape)


def test_dtypes_an_empty_batch_and_a_nan():
    assert ops.resize(X > 0, (3, 11), rule="opencv").dtype == bool
    assert ops.resize(X[:0], (3, 11), method="bilinear", rule="opencv").shape == (0, 3, 11, 3)
    x = X.astype(jnp.bfloat16)
    x[0, 0, 0, 0] = np.nan
    got = jax.jit(lambda x: ops.resize(x, (7, 11), method="bilinear", rule="pytorch"))(x)
    want = oracles.resize(x, (7, 11), "bilinear")
    assert got.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.asarray(got, float), want, 2**-8, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"frameworks pick different pixels from \(5, 8\) to \(7, 16\)"),
        ({"method": "bilinear"}, "name a rule: pytorch"),
        ({"method": "cubic", "rule": "pytorch"}, "unknown method"),
        ({"rule": "torch"}, "unknown rule 'torch'.*pytorch"),
        ({"rule": "pytorch_align_corners"}, "PyTorch has no nearest resize"),
        ({"rule": "asymmetric"}, "needs a rounding"),
        ({"rule": "pytorch", "rounding": "ceil"}, "rounding is only for"),
        ({"rule": "pytorch", "scale": 2}, "does not take"),
        ({"rule": "pytorch", "scale": (1.4, -2)}, "positive"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(jdl.JdlError, match=message):
        ops.resize(X, (7, 16), **options)
