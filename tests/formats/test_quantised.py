"""Quantised ONNX files, most of them written by ONNX Runtime's own quantiser, against ONNX Runtime."""

import contextlib
import functools

import jax
import numpy as np
import onnx
import pytest
from flax import nnx
from onnxruntime import quantization

import jdl
from jdl._backend.marks import mark_of
from jdl._imported.model import ImportedModel
from jdl._imported.rounding import unrounded
from jdl._imported.writing import as_onnx
from jdl.export.file import serialize
from jdl.models.best_onnx import write_best_onnx
from tests.formats import onnx_files
from tests.formats.onnx_files import METADATA, Builder
from tests.formats.test_fine_tuning import refitted
from tests.support import assert_close, normal

X = normal(0, 2, 12, 20, 3)
MS = {"domain": "com.microsoft"}
SIGNED = quantization.QuantType.QInt8
UNSIGNED = quantization.QuantType.QUInt8
SLOW = pytest.mark.exhaustive

runtime = functools.partial(onnx_files.runtime, optimised=False)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.images = iter(x.transpose(0, 3, 1, 2))

    def get_next(self):
        return next(({"images": image[None]} for image in self.images), None)


def quantised(path, kind, x=X, **options):
    """Inputs and kernels have one type, as ONNX Runtime's products of uint8 and int8 saturate on older processors."""
    out = path.with_name(f"{kind}.onnx")
    if kind == "dynamic":
        quantization.quantize_dynamic(path, out, weight_type=UNSIGNED, **options)
    else:
        options = {"activation_type": SIGNED, "weight_type": SIGNED, "per_channel": True} | options
        quantization.quantize_static(path, out, Samples(x), quantization.QuantFormat[kind], **options)
    return out


def jitted(model, x):
    return jax.jit(lambda model, x: model(x))(model, x)


def assert_same_levels(got, want):
    """A sum in another order can cross the edge between two levels, and that spreads to a few neighbours."""
    for ours, theirs in zip(got, want, strict=True):
        assert ours.shape == theirs.shape
        errors = np.abs(np.float32(ours) - theirs) / np.ptp(np.float32(theirs))
        assert errors.max() < 0.02 and (errors > 1e-5).mean() < 0.02


def network(folder):
    b = Builder((1, 3, 12, 20))
    x = b.Relu(b.conv("images", 3, 8, 3))
    x = b.Add(x, b.silu(b.Conv(x, b.normal(8, 1, 3, 3) / 3, group=8, pads=[1, 1, 1, 1])))
    small = b.LeakyRelu(b.conv(b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), 8, 4), alpha=0.1)
    x = b.Concat(b.Resize(small, "", [1.0, 1, 2, 2]), b.Split(x, [3, 5], axis=1, outputs=2)[1], axis=1)
    x = b.Clip(b.conv(b.Pad(x, [0, 0, 1, 0, 0, 0, 0, 2]), 9, 6, gain=3), 0.0, 6.0)
    rows = b.MatMul(b.Reshape(b.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2]), [1, 6, 60]), b.normal(60, 30) / 30)
    dense = b.Gemm(b.Flatten(b.GlobalAveragePool(x)), b.normal(5, 6), b.normal(5), transB=1)
    return b.save(folder / "float.onnx", x, b.Softmax(rows), dense)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dynamic", {}),
        ("QDQ", {}),
        ("QDQ", {"activation_type": UNSIGNED, "weight_type": UNSIGNED, "per_channel": False}),
        ("QDQ", {"extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}}),
        ("QOperator", {}),
    ],
)
@SLOW
def test_each_kind_runs_saves_and_has_gradients(tmp_path, kind, options):
    path = quantised(network(tmp_path), kind, **options)
    model = jdl.load(path)
    want = runtime(path, X)
    assert_same_levels(jdl.for_inference(model)(X), want)
    jdl.save(model, tmp_path / "saved.safetensors")
    assert_same_levels(jitted(again := jdl.load(tmp_path / "saved.safetensors"), X), want)
    (tmp_path / "written.onnx").write_bytes(serialize(as_onnx(again.graph(), None)))
    assert_same_levels(runtime(tmp_path / "written.onnx", X), want)
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)
    loss = jax.grad(lambda parameters: sum((y * y).sum() for y in nnx.merge(graph, parameters, rest)(X)))
    slopes = jax.tree.leaves(jax.jit(loss)(parameters))
    assert len(slopes) >= 9 and all(map(np.any, slopes))


@pytest.mark.parametrize("kind", ["QDQ", "QOperator"])
def test_convolutions_take_both_operands_straight_from_a_rounding(tmp_path, kind):
    model = jdl.load(quantised(network(tmp_path), kind))
    equations = jax.make_jaxpr(model.__call__)(X).eqns
    rounded = {each.outvars[0] for each in equations if mark_of(each) == "fake_quantize"}
    kernels = {module.kernel.shape for module in model.layers.values() if isinstance(module, jdl.nn.ConvBlock)}
    convs = [each for each in equations if each.invars[1:] and each.invars[1].aval.shape in kernels]
    convs = [each for each in convs if each.invars[0].aval.shape[0] == len(X)]
    assert [rounded.issuperset(each.invars[:2]) for each in convs] == [True] * 4


@pytest.mark.parametrize("kind", ["QDQ", "QOperator"])
def test_leaving_out_the_rounding_brings_back_the_relus_that_it_stood_for(tmp_path, kind):
    path = quantised(original := network(tmp_path), kind)
    assert not {"Relu", "Clip"} & {node.op_type for node in onnx.load(path).graph.node}
    got = jitted(ImportedModel(unrounded(jdl.load(path).graph())), X)[0]
    assert (got.min(), got.max()) == (0, 6)
    assert np.abs(got - runtime(original, X)[0]).mean() < 0.02


def test_the_operators_that_the_quantiser_seldom_writes(tmp_path):
    b = Builder((1, 3, 12, 20), opset=21)
    levels, coarse = (np.float32(0.031), np.int8(3)), (np.float32(0.11), np.int8(-7))
    x = b.QuantizeLinear("images", *levels)
    last = b.Transpose(x, perm=[0, 2, 3, 1])
    weights = b.random.integers(-60, 60, (20, 5), np.int8)
    kernel = b.random.integers(-60, 60, (4, 3, 3, 3), np.int8), np.float32(0.004), np.int8(0)
    integers = [
        b.QLinearWhere(b.Less("images", 0.5), x, *levels, x, *coarse, *coarse, **MS),
        b.QLinearAdd(x, *levels, x, *coarse, coarse[0], **MS),
        b.QLinearAveragePool(last, *levels, *coarse, kernel_shape=[2, 3], channels_last=1, **MS),
        b.QLinearConv(last, *levels, *kernel, *coarse, channels_last=1, **MS),
        b.QLinearConv(x, *levels, *kernel, *coarse, auto_pad="SAME_LOWER", strides=[2, 2]),
        b.Clip(b.Pad(b.Cast(x, to=3), [0, 0, 1, 1, 0, 0, 1, 1]), np.int8(-20), np.int8(50)),
    ]
    per_channel = [0.1, 0.2, 0.3], np.int16([1, -2, 3])
    int4 = onnx.helper.make_tensor("int4", onnx.TensorProto.INT4, [], [1])
    b.constants.append(int4)
    path = b.save(
        tmp_path / "m.onnx",
        *(b.DequantizeLinear(each, *coarse) for each in integers),
        b.DequantizeLinear(b.QuantizeLinear("images", *per_channel), *per_channel),
        b.DequantizeLinear(b.QuantizeLinear("images", 0.2, "int4"), 0.2, "int4"),
        b.DynamicQuantizeMatMul("images", weights, b.random.uniform(0.01, 0.02, 5), "", b.normal(5), **MS),
        b.MatMulIntegerToFloat(
            b.QuantizeLinear("images", 0.02, np.uint8(128)), weights, 0.02, 0.01, np.uint8(128), **MS
        ),
        b.ConvInteger(x, kernel[0], levels[1], pads=[1, 0, 1, 2]),
        b.MaxPool(x, kernel_shape=[2, 2]),
    )
    assert_same_levels(jitted(jdl.load(path), X), runtime(path, X))


def test_the_operators_that_onnx_runtime_fuses(tmp_path):
    b = Builder((1, 3, 12, 20))
    blocked = {"domain": "com.microsoft.nchwc"}
    x = b.QuickGelu(
        b.FusedConv("images", b.normal(16, 3, 1, 1), activation="LeakyRelu", activation_params=[0.2], **MS), **MS
    )
    fused = x, b.FusedMatMul("images", "images", transA=1, alpha=0.5, **MS)
    path = b.save(tmp_path / "fused.onnx", *fused, b.MaxPool(x, kernel_shape=[2, 3]))
    want = runtime(path, X)
    b.nodes.pop()  # Whether ONNX Runtime has the blocked operators depends on the processor.
    pooled = b.MaxPool(b.ReorderInput(x, **blocked), kernel_shape=[2, 3], **blocked)
    model = jdl.load(b.save(path, *fused, b.ReorderOutput(pooled, channels=16, **blocked)))
    write_best_onnx(model, tmp_path / "written.onnx")
    for got in (jitted(model, X), runtime(tmp_path / "written.onnx", X)):
        for ours, theirs in zip(got, want, strict=True):
            assert_close(ours, theirs)
    with pytest.raises(jdl.JdlError, match=r"from before ONNX Runtime optimised it.* com.microsoft.nchwc.MaxPool"):
        jdl.load(b.save(path, b.Flatten(pooled)))


IMAGES = np.random.default_rng(0).random((4, 32, 64, 3), np.float32)


def detector(folder, fractions=False):
    b = Builder()
    y = onnx_files.ultralytics(b)
    return b.save(folder / "v8.onnx", b.Div(y, [[64.0], [32], [64], [32], [1], [1]]) if fractions else y, **METADATA)


@pytest.mark.parametrize("kind", ["QDQ", pytest.param("QOperator", marks=SLOW)])
def test_a_rounding_that_ruins_the_scores_is_left_out(tmp_path, kind):
    path = quantised(original := detector(tmp_path), kind, IMAGES)
    [want] = runtime(original, IMAGES)
    assert np.abs(runtime(path, IMAGES)[0] - want)[:, 4:].max() > 0.2
    with pytest.warns(jdl.JdlWarning, match=r"rounds its scores to multiples of 0\.\d+ .* leaves out"):
        [got] = jitted(jdl.load(path), IMAGES)
    assert np.abs(got - want)[:, 4:].max() < 0.02
    assert np.abs(got - want)[:, :4].max() < 1


def test_boxes_in_fractions_of_the_input(tmp_path):
    pixels, fractions = (jdl.load(detector(tmp_path, each)) for each in (False, True))
    want, got = (model.detector_spec.decode(jitted(model, IMAGES), (32, 64))[0] for model in (pixels, fractions))
    assert_close(got, want)


@pytest.mark.parametrize("kind", ["QDQ", *(pytest.param(each, marks=SLOW) for each in ("dynamic", "QOperator"))])
def test_fine_tuning_starts_from_the_same_weights_in_floats(tmp_path, kind):
    path = quantised(original := detector(tmp_path, fractions=kind == "dynamic"), kind, IMAGES)
    with contextlib.nullcontext() if kind == "dynamic" else pytest.warns(jdl.JdlWarning, match="leaves out"):
        model = refitted(jdl.load(path), 2)
    write_best_onnx(model, tmp_path / "best.onnx")
    [got], [want] = runtime(tmp_path / "best.onnx", IMAGES), runtime(original, IMAGES)
    assert (np.abs(got - want) / want.max((0, 2), keepdims=True)).max() < 0.02
    assert jdl.load(tmp_path / "best.onnx").detector_spec.decode == model.detector_spec.decode


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b: b.DequantizeLinear(b.QuantizeLinear("images", 0.0), 0.0), "scale must be finite and above zero"),
        (lambda b: b.QuantizeLinear("images", 0.1, output_dtype=17), "anything but integers"),
        (lambda b: b.QLinearConv("images", 0.1), r"node 'QLinearConv_0' \(QLinearConv\)"),
    ],
)
def test_bad_files(tmp_path, build, message):
    b = Builder(opset=21)
    onnx.save(b.model(build(b)), tmp_path / "m.onnx")
    with pytest.raises(jdl.JdlError, match=message):
        jdl.load(tmp_path / "m.onnx")
