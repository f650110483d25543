import collections

import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx

import jdl
from jdl.export import _integers
from tests.export.runtimes import in_onnx_runtime
from tests.quantization.networks import IMAGES, Mine, relative_error, small_mine
from tests.support import assert_close, normal


def operators_that_run(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_stem("optimised"))
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return collections.Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def kernels_in(path):
    return [onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer if len(each.dims) == 4]


def test_onnx_runtime_runs_it_in_integers_that_cannot_saturate(tmp_path):
    path = tmp_path / "m.onnx"
    assert jdl.export_onnx(small_mine(), path, input_shape=(10, 14, 3), dynamic_batch=True) < 1e-4
    assert operators_that_run(path)["QLinearConv"] == 1  # The last layer's output is not rounded.
    (model := Mine()).eval()
    assert relative_error(in_onnx_runtime(path, IMAGES)[0], model(IMAGES)) < 0.05
    signed = [kernel.astype(int) for kernel in kernels_in(path) if kernel.dtype == np.int8]
    assert len(signed) == 2 and all(255 * abs(kernel[:, ::2] + kernel[:, 1::2]).max() < 2**15 for kernel in signed)


def test_a_kernel_that_could_saturate_is_unsigned_and_few_levels_are_kept(tmp_path):
    kernel = np.random.default_rng(0).integers(100, 128, (1, 2, 4, 3)).astype(np.float32) / 64

    def model(x):
        return jdl.ops.conv2d(jdl.ops.fake_quantize(x, 0.25, low=-3, high=5), kernel, np.float32([1, -2, 0.5]))

    jdl.export_onnx(model, path := tmp_path / "m.onnx", input_shape=(3, 5, 4))
    assert [each.dtype for each in kernels_in(path)] == [np.uint8]
    x = 2 * normal(0, 1, 3, 5, 4)
    assert_close(in_onnx_runtime(path, x)[0], model(x))


def test_an_error_before_a_rounding_is_noticed(tmp_path, monkeypatch):
    """The check hands jdl the runtime's integers, which must not hide what went wrong in making them."""
    monkeypatch.setattr(_integers, "_unsaturating", lambda values: (values // 2, np.int8(0)))
    with pytest.raises(jdl.JdlError, match="nothing was written"):
        jdl.export_onnx(nnx.clone(small_mine()), tmp_path / "m.onnx", input_shape=(10, 14, 3))


def test_a_class_that_the_images_lack_is_not_cut_off(tmp_path):
    head = nnx.Conv(32, 32, (1, 1), rngs=nnx.Rngs(0))
    small = jdl.quantize(head, normal(0, 4, 6, 10, 32), log=None)
    jdl.export_onnx(small, path := tmp_path / "m.onnx", input_shape=(6, 10, 32))
    x = np.broadcast_to(2 * np.sign(head.kernel[0, 0, :, 0]), (1, 6, 10, 32))  # what filter 0 was made to find
    np.testing.assert_allclose(in_onnx_runtime(path, x)[0][..., 0], head(x)[..., 0], rtol=0.05)
