"""Rewrites an export so that its network computes in float16. Its input, its decoding and its outputs stay float32."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jdl._base.extras import require

_PRODUCTS = ("Conv", "ConvTranspose", "MatMul")
# These take float16 when their inputs have it already. Sums, exponentials and roots would overflow in it.
_FOLLOWERS = frozenset(
    """Add AveragePool Clip Concat DepthToSpace Div Elu Expand Gather LeakyRelu Max MaxPool Min Mul Neg Pad PRelu Relu
    Reshape Resize Sigmoid Slice Softplus SpaceToDepth Sub Tanh Transpose""".split()
)
# A tensor's largest value must be a normal float16, and leave room for other images below the largest, 65,504.
_MIN_PEAK = 2.0**-14
_MAX_PEAK = 2.0**13

Run = Callable[[bytes, list[str]], list[np.ndarray]]  # gives a file's outputs of these names for a sample image


def in_float16(data: bytes, run: Run) -> bytes:
    onnx = require("onnx", "export")
    model = onnx.ModelProto.FromString(data)
    graph = model.graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    peaks = _peaks(data, constants, run)
    network = _network(graph, constants)
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    halves: dict[str, str] = {}  # the name of each tensor's float16 form
    narrowed = set[str]()  # the tensors that are computed in float16
    nodes = []

    def half(name: str) -> str:
        if name not in halves:
            halves[name] = f"{name}/float16"
            if name in constants:
                constants[halves[name]] = constants[name].astype(np.float16)
            else:
                nodes.append(onnx.helper.make_node("Cast", [name], [halves[name]], to=onnx.TensorProto.FLOAT16))
        return halves[name]

    for node in graph.node:
        output = node.output[0]
        floats = [name for name in node.input[: 1 if node.op_type == "Resize" else None] if name in peaks]
        fits = all(peaks.get(name) == 0 or _MIN_PEAK <= peaks.get(name, -1) <= _MAX_PEAK for name in (*floats, output))
        computed = [name for name in floats if name not in constants]
        is_square = node.op_type == "Mul" and node.input[0] == node.input[1]
        follows = node.op_type in _FOLLOWERS and computed and narrowed.issuperset(computed) and not is_square
        leads = node.op_type in _PRODUCTS and not dequantized.intersection(floats)
        if output not in network or not fits or not (leads or follows):
            nodes.append(node)
            continue
        node.input[:] = [half(name) if name in floats else name for name in node.input]
        node.output[0] = halves[output] = f"{output}/float16"
        narrowed.add(output)
        nodes += [node, onnx.helper.make_node("Cast", [halves[output]], [output], to=onnx.TensorProto.FLOAT)]

    needed = {*(each.name for each in graph.output), *(name for node in nodes for name in node.input)}
    kept = [node for node in nodes if needed.intersection(node.output)]
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items() if name in needed]
    graph.CopyFrom(onnx.helper.make_graph(kept, graph.name, graph.input, graph.output, weights))
    return model.SerializeToString()


def _network(graph: Any, constants: Mapping[str, np.ndarray]) -> set[str]:
    """The tensors up to the last layers with weights. All that follows those is decoding."""
    found = set[str]()
    for node in reversed(graph.node):
        weights = [constants[name] for name in node.input[:2] if name in constants]
        if found.intersection(node.output) or (node.op_type in _PRODUCTS and any(map(_is_learned, weights))):
            found.update(node.input, node.output)
    return found


def _is_learned(weights: np.ndarray) -> bool:
    """A head may take the mean of a distribution with a product, whose weights then count 0, 1, 2 and so on."""
    return weights.size != max(weights.shape) or not np.allclose(weights.ravel(), np.arange(weights.size), atol=0.25)


def _peaks(data: bytes, constants: Mapping[str, np.ndarray], run: Run) -> dict[str, float]:
    """The largest magnitude in each float32 tensor. Constants may hold infinities, as float16 has those too."""
    onnx = require("onnx", "export")
    model = onnx.shape_inference.infer_shapes(data)
    graph = model.graph
    tensors = (*graph.input, *graph.value_info, *graph.output)
    names = [*{each.name: None for each in tensors if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}]
    for name in names:
        graph.node.append(onnx.helper.make_node("Abs", [name], [f"{name}/size"]))
        graph.node.append(onnx.helper.make_node("ReduceMax", [f"{name}/size"], [f"{name}/peak"], keepdims=0))
        graph.output.append(onnx.ValueInfoProto(name=f"{name}/peak"))
    measured = run(model.SerializeToString(), [f"{name}/peak" for name in names])
    floats = {name: array for name, array in constants.items() if array.dtype == np.float32}
    peaks = {name: float(np.abs(array).max(initial=0, where=np.isfinite(array))) for name, array in floats.items()}
    return peaks | dict(zip(names, map(float, measured), strict=True))
