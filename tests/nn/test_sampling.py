"""The modules over resizing, transposed convolution and deformable convolution pass their options on."""

import numpy as np
import pytest
from flax import nnx

import jdl
from jdl import nn
from tests import oracles
from tests.support import assert_close, normal, randomised

X = normal(0, 1, 3, 5, 4)
OPTIONS = {"strides": [2, 1], "padding": [[1, 0], [0, 1]], "kernel_dilation": [1, 2], "feature_group_count": 2}
call = nnx.jit(lambda module, *arrays: module(*arrays))


def weights(module):
    return np.asarray(module.kernel[...]), np.asarray(module.bias[...])


def test_resize():
    assert_close(call(nn.Resize([4, 2], method="bilinear", rule="pytorch"), X), oracles.resize(X, (4, 2), "bilinear"))
    stretched = nn.Resize([3, 7], rule="asymmetric", rounding="ceil", scale=[1, 1.5])
    assert_close(call(stretched, X), X[:, :, [0, 1, 2, 2, 3, 4, 4]])
    with pytest.raises(jdl.JdlError, match="Resize: frameworks differ"):
        nn.Resize(4, method="bilinear")


def test_conv_transpose():
    module = nn.ConvTranspose(4, 6, (3, 2), **OPTIONS, output_padding=[1, 0], activation="relu", rngs=nnx.Rngs(0))
    want = oracles.conv_transpose(
        X, *weights(randomised(module)), (2, 1), OPTIONS["padding"], (1, 0), (1, 2), 2, "relu"
    )
    assert_close(call(module, X), want)
    assert nn.ConvTranspose(4, 6, 2, use_bias=False, rngs=nnx.Rngs(0)).bias is None
    with pytest.raises(jdl.ShapeError, match="ConvTranspose: feature_group_count=2 must divide out_features=5"):
        nn.ConvTranspose(4, 5, 2, **OPTIONS, rngs=nnx.Rngs(0))


def test_deform_conv():
    module = randomised(nn.DeformConv(4, 6, (3, 2), **OPTIONS, activation="relu", rngs=nnx.Rngs(0)))
    offset = normal(1, 1, 1, 4, 12)
    mask = normal(2, 1, 1, 4, 6)
    want = oracles.deform_conv(X, offset, mask, *weights(module), *OPTIONS.values())
    assert_close(call(module, X, offset, mask), np.maximum(want, 0))
