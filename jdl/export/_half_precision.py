"""Rewrites an export so that its network computes in float16. Its input, its decoding and its outputs stay float32."""

from collections.abc import Callable

import numpy as np

from jdl._base.extras import require
from jdl._graph.onnx_builder import TYPES, Editor, OnnxGraph
from jdl.export.file import serialize

_PRODUCTS = ("Conv", "ConvTranspose", "MatMul")
# These take float16 when their inputs have it already. Sums, exponentials and roots would overflow in it.
_FOLLOWERS = frozenset(
    """Add AveragePool Clip Concat DepthToSpace Div Elu Expand Gather LeakyRelu Max MaxPool Min Mul Neg Pad PRelu Relu
    Reshape Resize Sigmoid Slice Softplus SpaceToDepth Sub Tanh Transpose""".split()
)
# A tensor's largest value must be a normal float16, and leave room for other images below the largest, 65,504.
_MIN_PEAK = 2.0**-14
_MAX_PEAK = 2.0**13

Run = Callable[[OnnxGraph], list[np.ndarray]]  # gives a graph's outputs for a sample image


def in_float16(graph: OnnxGraph, run: Run) -> OnnxGraph:
    peaks = _peaks(graph, run)
    network = _network(graph)
    dequantized = {node.outputs[0] for node in graph.nodes if node.op == "DequantizeLinear"}
    halves: dict[str, str] = {}  # the name of each tensor's float16 form
    narrowed = set[str]()  # the tensors that are computed in float16
    editor = Editor(graph)

    def half(name: str) -> str:
        if name in graph.constants and name not in halves:
            halves[name] = editor.constant(f"{name}/float16", graph.constants[name].astype(np.float16))
        elif name not in halves:
            halves[name] = editor.add("Cast", name, to=TYPES["float16"])
        return halves[name]

    for node in graph.nodes:
        output = node.outputs[0]
        floats = [name for name in node.inputs[: 1 if node.op == "Resize" else None] if name in peaks]
        fits = all(peaks.get(name) == 0 or _MIN_PEAK <= peaks.get(name, -1) <= _MAX_PEAK for name in (*floats, output))
        computed = [name for name in floats if name not in graph.constants]
        is_square = node.op == "Mul" and node.inputs[0] == node.inputs[1]
        follows = node.op in _FOLLOWERS and computed and narrowed.issuperset(computed) and not is_square
        leads = node.op in _PRODUCTS and not dequantized.intersection(floats)
        if output not in network or not fits or not (leads or follows):
            editor.nodes.append(node)
            continue
        inputs = tuple(half(name) if name in floats else name for name in node.inputs)
        halves[output] = editor.names.new(f"{output}/float16")
        narrowed.add(output)
        editor.nodes.append(node._replace(inputs=inputs, outputs=(halves[output],)))
        editor.add("Cast", halves[output], output=output, to=TYPES["float32"])
    return editor.finished()


def _network(graph: OnnxGraph) -> set[str]:
    """The tensors up to the last layers with weights. All that follows those is decoding."""
    products = [node for node in graph.nodes if node.op in _PRODUCTS]
    learned = [
        node.outputs[0] for node in products if any(_is_learned(graph.constants.get(x)) for x in node.inputs[:2])
    ]
    return {name for node in graph.behind(learned) for name in node.outputs}


def _is_learned(weights: np.ndarray | None) -> bool:
    """A head may take the mean of a distribution with a product, whose weights then count 0, 1, 2 and so on."""
    if weights is None:
        return False
    return weights.size != max(weights.shape) or not np.allclose(weights.ravel(), np.arange(weights.size), atol=0.25)


def _peaks(graph: OnnxGraph, run: Run) -> dict[str, float]:
    """The largest magnitude in each float32 tensor. Constants may hold infinities, as float16 has those too."""
    typed = require("onnx", "export").shape_inference.infer_shapes(serialize(graph)).graph
    tensors = (*typed.input, *typed.value_info, *typed.output)
    names = [*{each.name: None for each in tensors if each.type.tensor_type.elem_type == TYPES["float32"]}]
    editor = Editor(graph, keep_nodes=True)
    probes = tuple(editor.add("ReduceMax", editor.add("Abs", name), keepdims=0) for name in names)
    measured = run(editor.finished(outputs=(*probes, *graph.outputs)))
    floats = {name: array for name, array in graph.constants.items() if array.dtype == np.float32}
    peaks = {name: float(np.abs(array).max(initial=0, where=np.isfinite(array))) for name, array in floats.items()}
    return peaks | dict(zip(names, map(float, measured[: len(names)]), strict=True))
