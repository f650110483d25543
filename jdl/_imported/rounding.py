"""Takes the rounding of a quantised file out again: where it ruins the scores, and everywhere for fine-tuning."""

from collections.abc import Collection

import numpy as np

from jdl._base.errors import JdlError, warn
from jdl._graph.onnx_builder import Editor, OnnxNode
from jdl._imported.graph import Graph
from jdl._imported.operators import FAKE_QUANTIZE, ROUNDINGS
from jdl._imported.probing import is_layer
from jdl._imported.recognition import named_by_metadata
from jdl._imported.simplifying import simplified

# Every value in the result of one of these is a value of its first input, or for Concat of any. So is Resize's, unless
# it is linear.
MOVES = frozenset(
    """Concat DepthToSpace Expand Flatten Gather GatherElements GlobalMaxPool Identity MaxPool Reshape Resize Slice
    SpaceToDepth Split Squeeze Tile Transpose Unsqueeze Upsample""".split()
)
_ON_INTEGERS = ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear")
_LINEAR = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul")
_MAX_SCORE_STEP = 0.1


def with_usable_scores(graph: Graph) -> Graph:
    """Quantisers give boxes in pixels and scores one scale when they share an output, and every score becomes 0."""
    if not any(node.op == FAKE_QUANTIZE for node in graph.nodes):
        return graph
    decoding = _decoding(graph)
    scores = set[str]()
    for node in (each for each in graph.nodes if each.name in decoding):
        passes_on = node.op in (*MOVES, FAKE_QUANTIZE, "ReduceMax", "ScatterND", "TopK")
        if node.op == FAKE_QUANTIZE and node.inputs[0] in scores and min(node.attributes["scale"]) > _MAX_SCORE_STEP:
            warn(
                graph.path,
                f"rounds its scores to multiples of {min(node.attributes['scale']):.3g} (node {node.name!r}), which "
                "ruins them in any runtime. jdl leaves out the rounding after its last convolutions",
            )
            return _without(graph, decoding)
        is_product = node.op == "Mul" and scores.issuperset(node.inputs)  # of objectness and classes
        if node.op in ("Sigmoid", "Softmax") or is_product or (passes_on and scores.intersection(node.inputs)):
            scores.update(node.outputs)
    return graph


def unrounded(graph: Graph) -> Graph:
    """The same weights, with no rounding at all."""
    if node := next((each for each in graph.nodes if each.op in _ON_INTEGERS), None):
        raise JdlError(f"{graph.path}, node {node.name!r} ({node.op}): its integers have no gradient to train with")
    nodes = [
        node._replace(attributes={key: each for key, each in node.attributes.items() if key != "kernel_scale"})
        for node in graph.nodes
    ]
    return simplified(_without(graph.replace(nodes=tuple(nodes)), {node.name for node in nodes}))


def is_rounded(graph: Graph) -> bool:
    return any(node.op in (*ROUNDINGS, *_ON_INTEGERS) for node in graph.nodes)


def _decoding(graph: Graph) -> set[str]:
    """The names of the nodes after the last layers with weights."""

    def is_end(node: OnnxNode) -> bool:
        return node.op in ("ConvTranspose", "Gemm", "Shape") or (node.op == "Conv" and is_layer(graph, node))

    return {node.name for node in graph.behind(graph.outputs, is_end) if not is_end(node)}


def _without(graph: Graph, names: Collection[str]) -> Graph:
    """Leaves out those of these nodes that round."""
    editor = Editor(graph)
    # A head ends in plain convolutions, whose outputs may just happen to have been positive.
    linear = _decoding(graph) if graph.convention.family or named_by_metadata(graph) else ()
    aliases: dict[str, str] = {}
    for original in graph.nodes:
        node = original._replace(inputs=tuple(aliases.get(name, name) for name in original.inputs))
        if node.op not in ROUNDINGS or node.name not in names:
            editor.nodes.append(node)
        elif node.name not in linear and _is_relu_too(graph, original):
            _add_relu(editor, node)
        elif node.outputs[0] in graph.outputs:
            editor.nodes.append(node._replace(op="Identity", attributes={}))
        else:
            aliases[node.outputs[0]] = node.inputs[0]
    return editor.finished()


def _is_relu_too(graph: Graph, node: OnnxNode) -> bool:
    """Quantisers drop a ReLU or a ReLU6 where the lowest level is 0, since the rounding then clips as it would."""

    def is_unsigned(node: OnnxNode) -> bool:
        return node.op == FAKE_QUANTIZE and set(node.attributes["zero"]) == {node.attributes["low"]}

    # A sum of SiLUs may have 0 as its lowest level too, so at least one term must have no activation.
    terms = graph.behind(node.inputs, lambda each: each.op not in ("Add", FAKE_QUANTIZE) or is_unsigned(each))
    return is_unsigned(node) and any(each.op in _LINEAR for each in terms)


def _add_relu(editor: Editor[Graph], node: OnnxNode) -> None:
    highest = max(node.attributes["scale"]) * (node.attributes["high"] - node.attributes["low"])
    if not np.isclose(highest, 6, rtol=1e-3):
        editor.add("Relu", node.inputs[0], output=node.outputs[0])
    else:
        editor.add("Clip", node.inputs[0], np.float32(0), np.float32(6), output=node.outputs[0])
