"""Exports in float16, against the float32 original in ONNX Runtime."""

import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import nnx
from onnx.reference import ReferenceEvaluator

import jdl
from tests.cli.running import run
from tests.export.runtimes import in_onnx_runtime
from tests.formats import onnx_files
from tests.formats.onnx_files import METADATA, Builder, runtime
from tests.support import assert_close, normal


def dtypes(path):
    """Each node's operator, and the dtype of its output."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.output)}
    return [(node.op_type, onnx.helper.tensor_dtype_to_np_dtype(types[node.output[0]]).name) for node in graph.node]


def test_the_network_is_float16_and_the_decoding_is_not(tmp_path):
    b = Builder()
    original = b.save(tmp_path / "v8.onnx", onnx_files.ultralytics(b), **METADATA)
    path = tmp_path / "half.onnx"
    assert run("export", original, path, "--dtype", "float16").exit_code == 0
    nodes = dtypes(path)
    assert sorted(dtype for op, dtype in nodes if op == "Conv") == ["float16"] * 9 + ["float32"]  # and the mean
    assert sorted(dtype for op, dtype in nodes if op == "Sigmoid") == ["float16"] * 3 + ["float32"]
    x = np.abs(normal(0, 1, 32, 64, 3)) / 3
    want = runtime(original, x)[0][0].T
    boxes, scores = in_onnx_runtime(path, x)
    assert boxes.dtype == scores.dtype == np.float32
    assert np.abs((boxes[0, :, :2] + boxes[0, :, 2:]) * [32, 16] - want[:, :2]).max() < 0.05
    assert np.abs(scores[0] - want[:, 4:]).max() < 1e-3
    assert jdl.load(path).class_names == ("cat", "dog's")


def test_float16_with_nms_and_any_batch(tmp_path):
    x = np.stack([jdl.preprocess(jdl.demo.scene(seed).image, (64, 96, 3)) for seed in (0, 1)])
    rows = []
    for dtype in (jnp.float32, jnp.float16):
        options = {"nms": True, "dynamic_batch": True, "input_shape": (64, 96), "score_threshold": 0.5}
        jdl.export_onnx(jdl.load("demo"), path := tmp_path / f"{dtype.__name__}.onnx", dtype=dtype, **options)
        rows += in_onnx_runtime(path, x)
    assert len(rows[0]) > 1
    assert_close(rows[1], rows[0], 5e-3)
    assert (tmp_path / "float16.onnx").stat().st_size < 0.6 * (tmp_path / "float32.onnx").stat().st_size


@pytest.mark.parametrize("gain", [1e-7, 300, 1e6])
def test_values_that_float16_cannot_hold_stay_float32(tmp_path, gain):
    """ONNX Runtime adds in float32 on a CPU and would hide an overflow, so NumPy runs this file."""
    first, second, last = (nnx.Conv(3, 3, (1, 1), use_bias=False, rngs=nnx.Rngs(seed)) for seed in range(3))

    def model(x):
        y = second(first(x) * gain)
        return last(y / jnp.sqrt((y * y).mean((1, 2), keepdims=True)))

    jdl.export_onnx(model, tmp_path / "m.onnx", input_shape=(4, 6, 3), dtype="float16")
    x = np.abs(normal(0, 1, 4, 6, 3))
    [got] = ReferenceEvaluator(str(tmp_path / "m.onnx")).run(None, {"input": x.transpose(0, 3, 1, 2)})
    assert_close(got.transpose(0, 2, 3, 1), model(x), 1e-2)
    assert ("Conv", "float16") in dtypes(tmp_path / "m.onnx")


def test_a_model_that_float16_ruins_is_refused(tmp_path):
    conv = nnx.Conv(3, 3, (1, 1), rngs=nnx.Rngs(0))
    with pytest.raises(jdl.JdlError, match=r"nothing was written, .* 0.05 is allowed"):
        jdl.export_onnx(lambda x: jnp.sin(1e3 * conv(x)), tmp_path / "m.onnx", input_shape=(4, 6, 3), dtype="float16")
    with pytest.raises(jdl.JdlError, match="unknown dtype"):
        jdl.export_onnx(conv, tmp_path / "m.onnx", input_shape=(4, 6, 3), dtype=jnp.bfloat16)
    assert not any(tmp_path.iterdir())
