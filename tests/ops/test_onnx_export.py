"""The functions that detectors call at inference export to ONNX, and ONNX Runtime gives the same values."""

import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import jdl
from jdl import ops
from tests.support import assert_close, normal

SIZE = (4, 6)


def cells(x):
    return x.reshape(len(x), 24, 8)


def attend(x):
    maps = [each.reshape(*each.shape[:3], 2, 4) for each in (x, x[:, ::2, ::2])]
    points = cells(x).reshape(len(x), 12, 2, 2, 2, 2)
    return ops.deformable_attention(maps, points, points[..., 0])


def select(x):
    features = cells(x + ops.sine_position_embedding(SIZE, 8)[None])
    return ops.select_queries(cells(x), features, count=5)[1]


def rotated(x):
    angles = ops.decode_angles(cells(x)[..., 0])
    boxes, _ = ops.decode_rotated(cells(x), cells(x), angles, SIZE, strides=[1])
    return jnp.concatenate([boxes, ops.rotated_bounds(boxes)], -1)


FUNCTIONS = {
    "deformable_attention": attend,
    "select_queries": select,
    "decode_rotated": rotated,
    "decode_keypoints": lambda x: ops.decode_keypoints(cells(x)[..., :6].reshape(-1, 24, 2, 3), SIZE, strides=[1]),
    "grid_sample": lambda x: ops.grid_sample(x, x[..., :2]),
    "grid_sample, nearest": lambda x: ops.grid_sample(x, x[..., :2], mode="nearest", padding_mode="reflection"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_exports_with_a_dynamic_batch(name, tmp_path):
    path, x = tmp_path / "model.onnx", normal(0, 3, *SIZE, 8)
    jdl.export_onnx(FUNCTIONS[name], path, input_shape=x.shape[1:], dynamic_batch=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [got] = session.run(None, {session.get_inputs()[0].name: np.ascontiguousarray(x.transpose(0, 3, 1, 2))})
    want = FUNCTIONS[name](x)
    assert_close(got.transpose(0, 2, 3, 1) if got.ndim == 4 else got, want)
