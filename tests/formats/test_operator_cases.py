"""The `onnx` package's own test cases, for every operator that jdl supports."""

import re
import warnings

import jax
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import jdl
from jdl._imported.operators import CAFFE_ONLY, OPERATORS
from jdl.onnx._compounds import COMPOUNDS

pytestmark = pytest.mark.exhaustive

# Each of these must be refused. docs/onnx.md lists them.
EXCLUDED = [
    r"(averagepool|maxpool|convtranspose)_[13]d",
    r"(averagepool|maxpool)_2d_dilations",
    r"maxpool_with_argmax",
    r"resize_.*(cubic|antialias|tf_crop|not_larger|not_smaller)",
    r"batchnorm_.*training_mode",
    r"training_dropout|dropout_.*mask",
    r"scatternd_.*(add|multiply|max|min|mean)",
    r"reduce_(max|min)_empty_set",
    r"gridsample_volumetric",
    r"constant_pad_negative_pads$",
]
DTYPES = {"float32", "int64", "int32", "bool"}
QUANTISED = {"uint8", "int8", "uint16", "int16", "uint4", "int4"}
STANDARD = {op for op in (*OPERATORS, *COMPOUNDS) if "." not in op} - {*CAFFE_ONLY}


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def wrapped(case, inputs, route):
    """Puts the case's node behind an image input. Its first input comes as a map, as any value, or as a constant."""
    graph = case.model.graph
    node = onnx.NodeProto.FromString(graph.node[0].SerializeToString())
    if node.op_type == "LayerNormalization":
        del node.output[1:]
    first = inputs[0]
    constants = {each.name: array for each, array in zip(graph.input, inputs, strict=True)}
    nodes = []
    size = [1, 1, 1, 1]
    if route != "constant":
        name = graph.input[0].name
        del constants[name]
        size[3] = first.size
        constants["shape of the case"] = np.array(first.shape, np.int64)
        nodes.append(helper.make_node("Reshape", ["image", "shape of the case"], ["shaped"]))
        step = {"op_type": "MaxPool", "kernel_shape": [1, 1]} if route == "map" else {"op_type": "Identity"}
        nodes.append(helper.make_node(inputs=["shaped"], outputs=[name], **step))
    model = helper.make_model(
        helper.make_graph(
            [*nodes, node],
            "case",
            [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 1, 1, size[3]])],
            [onnx.ValueInfoProto(name=name) for name in node.output],
            [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
        ),
        opset_imports=[helper.make_opsetid("", max(case.model.opset_import[0].version, 7))],
    )
    x = np.zeros((1, 1, 1, 1), np.float32) if route == "constant" else first.reshape(1, 1, -1, 1)
    return model, x


def routes_of(op, inputs):
    first = inputs[0]
    if first.dtype != np.float32 or not first.size or op in ("Range", "DequantizeLinear"):
        return ["constant"]
    return ["constant", "any", *["map"] * (first.ndim == 4 and bool(np.isfinite(first).all()))]


@pytest.mark.parametrize("op", sorted(STANDARD))
def test_the_standards_cases(op, cases, tmp_path):
    passed = 0
    faults = []
    for case in cases:
        if case.model.graph.node[0].op_type != op or case.model.graph.node[0].domain:
            continue
        inputs, outputs = ([as_array(each) for each in arrays] for arrays in case.data_sets[0])
        if op == "Einsum":  # All its cases are in float64.
            inputs, outputs = ([np.asarray(each, np.float32) for each in arrays] for arrays in (inputs, outputs))
        kinds = [getattr(getattr(each, "dtype", None), "name", "") for each in (*inputs, *outputs)]
        if not set(kinds) <= DTYPES | (QUANTISED if re.search("Linear|Integer", op) else set()):
            continue
        inputs = [np.asarray(each) for each in inputs]
        is_excluded = any(re.match(f"test_({pattern})", case.name) for pattern in EXCLUDED)
        for route in routes_of(op, inputs):
            model, x = wrapped(case, inputs, route)
            onnx.save(model, tmp_path / "case.onnx")
            try:
                results = jax.jit(jdl.load(tmp_path / "case.onnx").__call__)(x)
                for got, want in zip(results, outputs, strict=False):
                    assert got.shape == (want.shape or (1,)), f"{got.shape} is not {want.shape}"
                    want = want.astype(np.int8) if "int4" in want.dtype.name else want
                    np.testing.assert_allclose(np.reshape(got, want.shape), want, case.rtol, max(case.atol, 1e-6))
                assert not is_excluded, "it runs, so take it off the list"
                passed += 1
            except jdl.JdlError as error:
                faults += [] if is_excluded else [f"{case.name}, {route}: {error}"]
            except AssertionError as error:
                faults.append(f"{case.name}, {route}: {error}")
    assert not faults, "\n".join(faults)
    assert passed or op == "Cast"  # Its cases are all between float32 and other widths.
