"""Groups a graph's nodes into jdl's layers: a convolution takes the batch norm and the activation that follow it."""

from typing import NamedTuple

from jdl._graph.onnx_builder import OnnxNode
from jdl._imported.graph import Graph
from jdl._imported.simplifying import weights_of

_MAX_SPELLED = 4  # nodes in one activation

# As `_spelling` writes them.
_ACTIVATIONS = {
    "Relu(x)": "relu",
    "Clip(x,0,6)": "relu6",
    "Clip(x,max=6,min=0)": "relu6",
    "LeakyRelu(x)": "relie",
    "LeakyRelu(x,alpha=0.01)": "relie",
    "LeakyRelu(x,alpha=0.1)": "leaky",
    "Mul(Sigmoid(x),x)": "swish",
    "Swish(x)": "swish",
    "Swish(x,alpha=1)": "swish",
    "Mish(x)": "mish",
    "Mul(Tanh(Softplus(x)),x)": "mish",
    "HardSwish(x)": "hard_swish",
    "HardSigmoid(x,alpha=0.166667)": "hard_sigmoid",
    "HardSigmoid(x,alpha=0.166667,beta=0.5)": "hard_sigmoid",
    "Mul(HardSigmoid(x,alpha=0.166667),x)": "hard_swish",
    "Mul(HardSigmoid(x,alpha=0.166667,beta=0.5),x)": "hard_swish",
    "Div(Mul(Clip(Add(3,x),0,6),x),6)": "hard_swish",
    "Mul(Div(Clip(Add(3,x),0,6),6),x)": "hard_swish",
    "Div(Mul(Clip(Add(3,x),max=6,min=0),x),6)": "hard_swish",
    "Mul(Div(Clip(Add(3,x),max=6,min=0),6),x)": "hard_swish",
}


class NodeGroup(NamedTuple):
    node: OnnxNode  # the first of the group, with the last one's outputs
    norm: OnnxNode | None
    activation: str | None
    weights: dict[str, str]  # each constant's name, by its path in the step's module


def is_block(node: OnnxNode, weights: dict[str, str]) -> bool:
    """Whether a `ConvBlock` can stand for the node. It has no padding like ONNX's SAME_LOWER."""
    has_all = "kernel" in weights and ("bias" in weights or len(node.inputs) == 2)
    return node.op == "Conv" and has_all and node.attributes.get("auto_pad") != "SAME_LOWER"


def steps_of(graph: Graph) -> tuple[NodeGroup, ...]:
    steps = []
    grouped = set[str]()
    for node in graph.nodes:
        if node.name in grouped:
            continue
        weights = weights_of(graph, node)
        norm = None
        activation = None
        last = node
        if is_block(node, weights):
            reader = graph.only_reader(node.outputs[0])
            if reader and reader.op == "BatchNormalization" and len(weights_of(graph, reader)) == 4:
                last = norm = reader
                weights |= {f"norm.{role}": name for role, name in weights_of(graph, norm).items()}
                grouped.add(norm.name)
            if found := _activation_of(graph, last.outputs[0]):
                activation, nodes = found
                last = nodes[0]
                grouped.update(each.name for each in nodes)
        steps.append(NodeGroup(node._replace(outputs=last.outputs), norm, activation, weights))
    return tuple(steps)


def _activation_of(graph: Graph, x: str) -> tuple[str, list[OnnxNode]] | None:
    """The activation that is all that reads x, and its nodes, the last one first."""
    ends = graph.readers[x][:_MAX_SPELLED]
    found = None
    for _ in range(_MAX_SPELLED):
        for end in ends:
            nodes: list[OnnxNode] = []
            name = _ACTIVATIONS.get(_spelling(graph, end.outputs[0], x, nodes))
            inner = [x, *(node.outputs[0] for node in nodes[1:])]
            readers = {node.name for value in inner for node in graph.readers[value]}
            if name and readers <= {node.name for node in nodes} and not {*inner} & {*graph.outputs, *graph.logits}:
                found = name, nodes
        ends = [reader for end in ends if (reader := graph.only_reader(end.outputs[0]))]
    return found


def _spelling(graph: Graph, name: str, x: str, nodes: list[OnnxNode]) -> str:
    """Writes a value as a formula of x, and adds the nodes that it passes to `nodes`."""
    if name == x:
        return "x"
    if name in graph.constants:
        constant = graph.constants[name]
        return f"{constant.item():.6g}" if constant.size == 1 and constant.ndim <= 4 else "?"
    node = graph.makers.get(name)
    if node is None or len(nodes) == _MAX_SPELLED or len(node.outputs) > 1:
        return "?"
    nodes.append(node)
    arguments = [_spelling(graph, each, x, nodes) for each in node.inputs]
    options = [f"{key}={each:.6g}" if isinstance(each, float) else "?" for key, each in sorted(node.attributes.items())]
    return f"{node.op}({','.join([*(sorted(arguments) if node.op in ('Add', 'Mul') else arguments), *options])})"
