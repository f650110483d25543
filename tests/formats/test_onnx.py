"""An ONNX graph as a module, against ONNX Runtime."""

import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import nnx

import jdl
from jdl._imported.operators import CAFFE_ONLY, OPERATORS
from jdl.caffe._layers import LAYERS
from jdl.onnx._compounds import COMPOUNDS
from tests.cli.running import run
from tests.formats import onnx_files
from tests.formats.onnx_files import METADATA, Builder, runtime
from tests.support import ROOT, assert_close, needs_kernels, normal

X = normal(0, 4, 12, 20, 3)


def assert_all_close(got, want):
    assert len(got) == len(want)
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs)


def jitted(model, x):
    return jax.jit(lambda model, x: model(x))(model, x)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    b = Builder((1, 3, 12, 20))
    return b.save(tmp_path_factory.mktemp("onnx") / "mixed.onnx", *onnx_files.mixed(b))


@pytest.fixture(scope="module")
def model(path):
    return jdl.load(path)


def test_any_batch_under_jit_vmap_and_the_predictor(path, model):
    want = runtime(path, X)
    assert_all_close(jitted(model, X), want)
    assert_all_close(
        [y.reshape(4, *y.shape[2:]) for y in jax.jit(jax.vmap(model.__call__))(X.reshape(2, 2, 12, 20, 3))], want
    )
    assert_all_close(pickle.loads(pickle.dumps(jdl.for_inference(model)))(X), want)


def test_gradients_reach_every_weight(path, model):
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)
    loss = jax.grad(lambda parameters, x: sum(y.sum() for y in nnx.merge(graph, parameters, rest)(x)), (0, 1))
    of_weights, of_x = jax.jit(loss)(parameters, X[:1])
    assert [bool(np.any(leaf)) for leaf in jax.tree.leaves(of_weights)] == [True] * 11
    step = normal(1, 1, 12, 20, 3) * 1e-3
    after, before = (sum(y.sum(dtype=float) for y in runtime(path, X[:1] + each)) for each in (step, -step))
    assert (of_x * step).sum() == pytest.approx((after - before) / 2, rel=0.02)


@needs_kernels
def test_layers_fuse_and_a_shuffle_stays_channels_last(model):
    text = jdl.for_inference(model).explain((1, 12, 20, 3))
    assert "conv 3x3 + scale + bias + hard_swish" in text
    assert "conv 1x3 + bias + relu" in text
    assert "[1, 8, 6, 10]" not in text.partition("conv 1x3")[0]


def test_a_file_for_a_batch_of_two(tmp_path):
    b = Builder((2, 3, 12, 20))
    path = b.save(tmp_path / "two.onnx", *onnx_files.mixed(b))
    assert_all_close(jitted(jdl.load(path), X[:3]), [y[:3] for y in runtime(path, X, batch=2)])


def test_dynamic_sizes_and_a_channels_last_input(tmp_path):
    b = Builder(("batch", "height", "width", 3), opset=11)
    x = b.conv(b.Transpose("images", perm=[0, 3, 1, 2]), 3, 4, 3, 2)
    shape = b.Shape(x)
    columns = b.Cast(b.Range(0, b.Gather(shape, 3), 1), to=1)
    rows = b.Reshape(b.Add(x, columns), b.Concat(b.Slice(shape, [0], [2]), [-1], axis=0))
    path = b.save(tmp_path / "dynamic.onnx", b.Softmax(rows))  # before opset 13, over both of the last axes
    model = jdl.load(path)
    for x in (X, X[:1, :7, :10]):
        assert_all_close(jitted(model, x), runtime(path, x, len(x), channels_last=True))


def test_a_dynamic_batch_is_one_batch(tmp_path):
    b = Builder(("batch", 3, 12, 20))
    x = b.conv("images", 3, 4)
    outputs = b.Transpose(x, perm=[1, 0, 2, 3]), b.Concat(x, b.Neg(x), axis=0), b.Softmax(x, axis=0), b.Shape(x)
    model = jdl.load(path := b.save(tmp_path / "batch.onnx", *outputs))
    assert_all_close(jdl.for_inference(model)(X[:3]), runtime(path, X[:3], batch=3))


def test_a_detector_takes_its_images_apart_as_its_constants_may_hold_a_batch_of_one(tmp_path):
    b = Builder(("batch", 3, 32, 64))
    path = b.save(tmp_path / "baked.onnx", onnx_files.ultralytics(b), **METADATA)
    x = normal(0, 2, 32, 64, 3)
    assert_all_close(jitted(jdl.load(path), x), runtime(path, x))


def test_integers_at_their_limits(tmp_path):
    b = Builder((1, 3, 12, 20))
    floats = b.Clip(b.Mul("images", 80.0), -128.0, 127.0)
    wide = b.Cast(floats, to=7)
    bounded = b.Clip(wide, 0, 2**63 - 1), b.Max(wide, -(2**40)), b.Less(wide, 2**32 + 5)
    least = [b.TopK(b.Cast(x, to=to), [3], largest=0, outputs=2)[0] for x, to in ((floats, 3), (b.Relu(floats), 2))]
    path = b.save(tmp_path / "integers.onnx", *bounded, *least)
    for got, want in zip(jitted(jdl.load(path), X), runtime(path, X), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("auto_pad", ["VALID", "SAME_UPPER", "SAME_LOWER"])
def test_pools_that_round_up_and_pad_by_name(tmp_path, auto_pad):
    b = Builder((1, 3, 11, 20))
    windows = [{"kernel_shape": [2, 3], "strides": [2, 2]}, {"kernel_shape": [3, 4], "strides": [3, 3]}]
    pools = [b.MaxPool, b.AveragePool, functools.partial(b.AveragePool, count_include_pad=1)]
    outputs = [pool("images", auto_pad=auto_pad, ceil_mode=1, **window) for pool in pools for window in windows]
    onnx.save(b.model(*outputs), path := tmp_path / "pools.onnx")
    assert_all_close(jitted(jdl.load(path), X[:, :11]), runtime(path, X[:, :11]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bits_last_until_the_boxes_are_decoded(tmp_path, dtype):
    b = Builder((1, 3, 12, 20))
    rows = b.Reshape(b.conv("images", 3, 4), [1, 4, 240])
    attention = b.Softmax(b.Mul(b.MatMul(rows, b.Transpose(rows, perm=[0, 2, 1])), 0.001))
    last = b.conv(b.Reshape(b.MatMul(attention, rows), [1, 4, 12, 20]), 4, 2)
    path = b.save(tmp_path / "attention.onnx", last, b.Add(b.Flatten(last), 600.0))
    maps, decoded = jitted(jdl.load(path), X.astype(dtype))
    assert (maps.dtype, decoded.dtype) == (dtype, np.float32)
    assert np.abs(decoded - runtime(path, X)[1]).max() < 0.05


def test_the_attributes_of_opset_9(tmp_path):
    b = Builder((1, 3, 12, 20), opset=9)
    x = b.Pad(b.Slice("images", starts=[1, -9], ends=[11, 99], axes=[2, 3]), pads=[0, 0, 1, 0, 0, 0, 0, 2], value=0.5)
    x = b.Clip(b.Conv(x, b.normal(4, 3, 2, 3), auto_pad="SAME_LOWER", strides=[2, 2]), min=0.0, max=6.0)
    first, second = b.Split(b.Upsample(x, [1.0, 1, 2, 3]), split=[1, 3], axis=1, outputs=2)
    path = b.save(tmp_path / "old.onnx", b.Squeeze(first, axes=[1]), b.ReduceMean(second, axes=[2], keepdims=0))
    assert_all_close(jitted(jdl.load(path), X), runtime(path, X))


def test_a_fixed_size_refuses_another_with_as_many_pixels(model):
    with pytest.raises(jdl.ShapeError, match=r"mixed.onnx: is made for an NHWC input of \[N, 12, 20, 3\]"):
        model(X.swapaxes(1, 2))


def test_external_data_and_nodes_out_of_order(path, tmp_path):
    proto = onnx.load(path)
    proto.graph.node.reverse()
    onnx.save(proto, tmp_path / "split.onnx", save_as_external_data=True, location="data.bin", size_threshold=0)
    assert (tmp_path / "data.bin").stat().st_size > 2000
    assert_all_close(jitted(jdl.load(tmp_path / "split.onnx"), X), runtime(path, X))


def test_saving_and_exporting_keep_changed_weights(path, tmp_path):
    model = jdl.load(path)
    model.layers["Conv_1"].norm.bias[...] += 1
    want = jitted(model, X)
    assert np.abs(want[0] - runtime(path, X)[0]).max() > 0.1
    jdl.save(model, tmp_path / "saved.safetensors")
    assert_all_close(jitted(jdl.load(tmp_path / "saved.safetensors"), X), want)
    jdl.save(model, tmp_path / "saved.onnx")
    assert_all_close(runtime(tmp_path / "saved.onnx", X), want)


def test_summary(path, model):
    first = jdl.summarize(model).layers[0]
    assert (first.name, first.type, first.shape) == ("Conv_1", "Conv+BatchNorm+hard_swish", (6, 10, 8))
    assert (first.weights_floats, first.flops) == (8 * 27 + 4 * 8, 2 * 6 * 10 * 8 * 27)
    assert "Conv+BatchNorm+hard_swish Conv_1" in run("summary", path).output


def test_compare_needs_no_dump_and_finds_a_changed_layer(path):
    result = run("compare", path)
    assert result.exit_code == 0
    assert "21 of 21 layers match" in result.output
    model = jdl.load(path)
    model.layers["Conv_1"].norm.epsilon = 0.1
    [wrong] = [row for row in jdl.compare(model).layers if not row.matches]
    assert wrong.layer == "Conv_1"
    assert "1e-3" in wrong.cause
    with pytest.raises(jdl.JdlError, match="only a model from an ONNX file"):
        jdl.compare(jdl.load("demo"))


def test_the_manual_lists_every_operator_and_layer():
    operators, layers = (ROOT / "docs" / "onnx.md").read_text("utf-8").split("## Operators")[1].split("Caffe's layers")
    names = {op.rpartition(".")[2] for op in (*OPERATORS, *COMPOUNDS) if not op.startswith("jdl.")}
    assert names - {*CAFFE_ONLY} <= {*re.findall(r"\w+", operators)}
    assert LAYERS.keys() <= {*re.findall(r"\w+", layers)}
