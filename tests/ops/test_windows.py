"""Transposed and deformable convolution, and average pooling that counts its padding, against ONNX Runtime."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdl
from jdl import ops
from tests import oracles
from tests.ops.onnx_operator import nchw, nhwc, operator, pads
from tests.support import assert_close, normal

X = normal(0, 2, 5, 8, 6)


@pytest.mark.parametrize(
    ("window", "strides", "padding", "extra", "dilation", "groups"),
    [
        ((2, 2), (2, 2), [(0, 0), (0, 0)], (0, 0), (1, 1), 1),
        ((3, 4), (2, 2), [(1, 1), (1, 1)], (1, 0), (1, 1), 6),
        ((3, 2), (1, 3), [(2, 0), (0, 1)], (0, 2), (2, 2), 2),
        ((1, 2), (3, 4), [(4, 2), (5, 6)], (2, 3), (1, 1), 3),  # windows with gaps between them, and deep cuts
        ((3, 2), (1, 1), [(3, 1), (0, 2)], (0, 0), (1, 3), 1),
    ],
)
def test_conv_transpose2d(window, strides, padding, extra, dilation, groups):
    w = normal(1, 6, 2, *window)
    bias = normal(2, 2 * groups)
    options = {"strides": strides, "output_padding": extra}
    want = operator("ConvTranspose", **options, pads=pads(padding), dilations=dilation, group=groups)(nchw(X), w, bias)
    kernel = np.concatenate(np.split(w, groups), 1).transpose(2, 3, 0, 1)  # as the docstring says
    options |= {"padding": padding, "kernel_dilation": dilation, "feature_group_count": groups}
    assert_close(jax.jit(functools.partial(ops.conv_transpose2d, **options))(X, kernel, bias), nhwc(want))


def test_an_activation_over_channels_sees_those_of_the_result():
    kernel = normal(1, 2, 2, 6, 3)
    logits = oracles.conv_transpose(X, kernel, 0, (2, 2), [(0, 0)] * 2, (0, 0), (1, 1), 1)
    got = jax.jit(lambda: ops.conv_transpose2d(X, kernel, strides=2, activation="normalize_channels_softmax"))()
    assert_close(got, np.exp(logits) / (np.exp(logits).sum(3, keepdims=True) + 1e-4), 1e-4)


@pytest.mark.parametrize(("groups", "offset_groups", "masked"), [(1, 1, False), (2, 3, True)])
def test_deform_conv2d(groups, offset_groups, masked):
    w = normal(1, 4, 6 // groups, 3, 2)
    bias = normal(2, 4)
    offset = 3 * normal(3, 2, 3, 7, 12 * offset_groups)  # many taps leave the map
    mask = normal(4, 2, 3, 7, 6 * offset_groups) if masked else None
    padding = [(1, 2), (0, 1)]
    options = {"pads": pads(padding), "dilations": (1, 2), "group": groups, "offset_group": offset_groups}
    want = operator("DeformConv", strides=(2, 1), **options)(
        nchw(X), w, nchw(offset), bias, nchw(mask) if masked else None
    )
    options = {"strides": (2, 1), "padding": padding, "kernel_dilation": (1, 2), "feature_group_count": groups}
    assert_close(ops.deform_conv2d(X, offset, w.transpose(2, 3, 1, 0), bias, mask=mask, **options), nhwc(want))


def test_offsets_of_zero_are_a_convolution_and_can_learn():
    kernel = normal(1, 3, 3, 6, 2)
    zeros = np.zeros((2, 5, 8, 18), np.float32)
    across = np.tile(np.float32([0, 1]), (2, 5, 8, 9))
    y, slope = jax.jit(lambda: jax.jvp(lambda offset: ops.deform_conv2d(X, offset, kernel), (zeros,), (across,)))()
    assert_close(y, oracles.conv(X, kernel, padding=1))
    assert_close(slope, oracles.conv(X, kernel, padding=[(1, 1), (0, 2)]) - y)


def test_deform_conv2d_places_bfloat16_pixels_exactly_and_keeps_a_nan_offset():
    x = normal(0, 1, 1, 600, 1).astype(jnp.bfloat16)
    offset = np.tile(np.array([0, 1], jnp.bfloat16), (1, 1, 600, 1))
    offset[0, 0, :2, 1] = np.nan, 1e30
    got = ops.deform_conv2d(x, offset, np.ones((1, 1, 1, 1)))
    assert got.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.asarray(got, float).ravel(), [np.nan, 0, *x.ravel()[3:].astype(float), 0])


@pytest.mark.exhaustive
def test_the_memory_of_deform_conv2d_does_not_grow_with_the_window():
    def memory(side):
        shapes = [(1, 32, 48, 256), (1, 32, 48, 2 * side**2), (side, side, 256, 8)]
        gradient = jax.jit(jax.grad(lambda *args: ops.deform_conv2d(*args).sum(), (0, 1, 2)))
        compiled = gradient.lower(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(7) < 20 * 32 * 48 * 256 * 4  # the 49 taps at once would take 49 maps


def test_empty_batches_and_bfloat16():
    x = jax.ShapeDtypeStruct((0, 5, 8, 6), jnp.bfloat16)
    kernel = normal(1, 1, 1, 3, 4)
    for function, shape in [
        (lambda x: ops.conv_transpose2d(x, kernel, kernel[0, 0, 0], strides=2, feature_group_count=2), (0, 9, 15, 4)),
        (lambda x: ops.deform_conv2d(x, x[..., :2], kernel, kernel[0, 0, 0], feature_group_count=2), (0, 5, 8, 4)),
    ]:
        y = jax.eval_shape(function, x)
        assert (y.shape, y.dtype) == (shape, x.dtype)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((3, 3), (2, 2), [(1, 1), (1, 1)]), ((2, 4), (2, 3), [(1, 1), (0, 2)]), ((2, 3), (2, 2), [(0, 0), (0, 0)])],
)
def test_avg_pool_counts_padding_but_not_what_ceil_mode_adds(window, strides, padding, ceil_mode):
    options = {"strides": strides, "ceil_mode": ceil_mode}
    want = operator("AveragePool", kernel_shape=window, pads=pads(padding), count_include_pad=1, **options)(nchw(X))
    pool = jdl.nn.AvgPool(window, padding=padding, count_padding=True, **options)
    assert_close(jax.jit(pool.__call__)(X), nhwc(want))
    assert_close(jdl.for_inference(pool)(X), nhwc(want))


KERNEL = np.zeros((3, 3, 6, 2), np.float32)
OFFSET = np.zeros((2, 5, 8, 18), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.conv_transpose2d(X, KERNEL.swapaxes(2, 3)), r"needs a kernel of shape \(\.\.\., 6, filters\)"),
        (lambda: ops.conv_transpose2d(X, KERNEL, padding="SAME"), "must be given in pixels"),
        (lambda: ops.conv_transpose2d(X, KERNEL, padding=4), "leave no result"),
        (lambda: ops.conv_transpose2d(X, KERNEL, output_padding=-1), "output_padding must be"),
        (lambda: ops.conv_transpose2d(X, KERNEL, np.zeros(6)), r"bias must have shape \(2,\)"),
        (lambda: ops.deform_conv2d(X, OFFSET, KERNEL, padding=0), r"offset must be \(2, 3, 6\) by G \* 18"),
        (lambda: ops.deform_conv2d(X, np.tile(OFFSET, 4), KERNEL), "G divides the 6 channels"),
        (lambda: ops.deform_conv2d(X, OFFSET, KERNEL, mask=OFFSET), r"mask must have shape \(2, 5, 8, 9\)"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jdl.JdlError, match=message):
        call()
