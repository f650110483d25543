"""`roi_align` against ONNX Runtime, on boxes of every size and place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdl
from jdl import ops
from jdl.ops import _roi_align
from tests import oracles
from tests.ops.onnx_operator import nchw, nhwc, operator
from tests.support import assert_close, normal

X = normal(0, 2, 9, 14, 3)
# The whole map, a point, under a pixel, far larger than the map, outside it, and across its corner.
AWKWARD = [[0, 0, 28, 18], [6, 4, 6, 4], [5, 3, 5.5, 3.2], [-90, -70, 130, 85], [40, 30, 50, 44], [-5, -4, 3, 2]]
CORNERS = np.sort(np.random.default_rng(0).uniform(-6, 34, (2, 30, 2, 2)), 2).reshape(2, 30, 4)
BOXES = np.concatenate([[AWKWARD] * 2, CORNERS], 1).astype(np.float32)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [0, 3])
def test_values(ratio, aligned):
    options = {"spatial_scale": 0.5, "sampling_ratio": ratio}
    mode = "half_pixel" if aligned else "output_half_pixel"
    oracle = operator("RoiAlign", output_height=2, output_width=3, coordinate_transformation_mode=mode, **options)
    want = nhwc(oracle(nchw(X), BOXES.reshape(-1, 4), np.arange(2).repeat(36)))
    assert_close(ops.roi_align(X, BOXES, (2, 3), aligned=aligned, **options), want.reshape(2, 36, 2, 3, 3))


def test_boxes_that_do_not_fit_in_memory_together_are_taken_in_turns(monkeypatch):
    monkeypatch.setattr(_roi_align, "_MAX_PARTIAL_SUMS", 3 * 14 * 3)
    boxes = BOXES[:, 6:13] / 2
    assert_close(ops.roi_align(X, boxes, 1, aligned=True), oracles.roi_align(X, boxes, (1, 1), 1, 0, True))


@pytest.mark.exhaustive
@pytest.mark.parametrize("ratio", [-1, 2])
def test_no_boxes_a_nan_box_and_bfloat16(ratio):
    options = {"aligned": True, "sampling_ratio": ratio}
    assert ops.roi_align(X, BOXES[:, :0], 2, **options).shape == (2, 0, 2, 2, 3)
    x = normal(0, 1, 2, 600, 1).astype(jnp.bfloat16)
    boxes = np.float32([[[515.3, 0, 518.9, 2], [0, 0, np.nan, 2]]])
    got = ops.roi_align(x, boxes, (1, 3), **options)
    assert got.dtype == jnp.bfloat16 and jnp.isnan(got[0, 1]).all()
    assert_close(got[:, :1], oracles.roi_align(x, boxes[:, :1], (1, 3), 1, ratio, True), 2**-8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("ratio", [-1, 4])
def test_training_needs_memory_for_a_few_results_only(ratio):
    gradient = jax.grad(lambda x, boxes: (ops.roi_align(x, boxes, 7, aligned=True, sampling_ratio=ratio) ** 2).sum())
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(1, 100, 150, 256), (1, 1024, 4)]]
    needed = jax.jit(gradient).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert needed < 8 * 1024 * 7 * 7 * 256 * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boxes": BOXES[0]}, r"boxes must be \[N, K, 4\]"),
        ({"boxes": np.zeros((7, 5))}, r"\[\.\.\., 4\]"),
        ({"x": X[:, :0]}, "no pixels"),
        ({"sampling_ratio": 1.5}, "sampling_ratio must be"),
        ({"spatial_scale": 0}, "spatial_scale must be"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(jdl.JdlError, match=message):
        ops.roi_align(**{"x": X, "boxes": BOXES, "output_size": 2, "aligned": True} | options)
