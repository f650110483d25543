"""Folds a graph's constants, and gives each weight to one node."""

import numpy as np

from jdl._base.errors import JdlError, WeightsError
from jdl._graph.onnx_builder import Editor, OnnxNode
from jdl._imported.graph import MAX_CONSTANT_VALUES, Graph, blaming
from jdl._imported.operators import OPERATORS, Layout
from jdl._imported.running import run_node

# The inputs after the first that are learned, by the names that their modules give them.
_WEIGHTS = {
    "BatchNormalization": ("scale", "bias", "mean", "var"),
    "Conv": ("kernel", "bias"),
    "ConvTranspose": ("kernel", "bias"),
    "Gemm": ("kernel", "bias"),
    "InstanceNormalization": ("scale", "bias"),
    "LayerNormalization": ("scale", "bias"),
    "MatMul": ("kernel",),
    "Normalize": ("scale",),
    "PRelu": ("slope",),
}


def weights_of(graph: Graph, node: OnnxNode) -> dict[str, str]:
    """The constants that the node learns, by their roles. Grids, priors and other tables are not among them."""
    roles = dict(zip(_WEIGHTS.get(node.op, ()), node.inputs[1:], strict=False))
    if node.op in ("Add", "Mul"):
        names = [name for name in node.inputs if _is_per_channel(graph.constants.get(name))]
        roles = {"bias" if node.op == "Add" else "scale": names[0]} if names else {}
    return {
        role: name for role, name in roles.items() if name in graph.constants and graph.constants[name].dtype == "f4"
    }


def _is_per_channel(array: np.ndarray | None, least: int = 2) -> bool:
    return array is not None and array.ndim in (3, 4) and least <= array.size == array.shape[-3]


def simplified(graph: Graph) -> Graph:
    return _with_own_weights(_with_plain_convolutions(folded(graph)))


def folded(graph: Graph, keep: str = "") -> Graph:
    """Computes the nodes that read only constants, except those of the operator `keep`."""
    constants = dict(graph.constants)
    total = sum(array.size for array in constants.values())
    nodes = []
    for node in graph.nodes:
        operator = OPERATORS.get(node.op)
        is_constant = all(name in constants for name in node.inputs if name)
        if not is_constant or operator is None or operator.layout is Layout.CHANNELS_LAST or node.op == keep:
            nodes.append(node)
            continue
        results = run_node(graph, node, [constants[name] if name else None for name in node.inputs], 1)
        constants |= {name: array for name, array in zip(node.outputs, results, strict=True) if name}
        _check_total(graph, total := total + sum(array.size for array in results))
    return graph.replace(nodes=tuple(nodes), constants=constants).pruned()


def _check_total(graph: Graph, values: int) -> None:
    if values > MAX_CONSTANT_VALUES:
        raise JdlError(f"{graph.path}: its weights and constants are over the limit of {MAX_CONSTANT_VALUES:,} values")


def _with_plain_convolutions(graph: Graph) -> Graph:
    """Makes a 1D convolution 2D, and gives a convolution the bias that a following Add holds."""
    editor = Editor(graph)
    absorbed = set()
    for node in graph.nodes:
        kernel = graph.constants.get(weights_of(graph, node).get("kernel", "")) if node.op == "Conv" else None
        reader = graph.only_reader(node.outputs[0])
        terms = map(graph.constants.get, reader.inputs if reader and reader.op == "Add" else ())
        bias = next((each for each in terms if _is_per_channel(each, least=1)), None)
        with blaming(graph.path, node):
            if kernel is not None and kernel.ndim == 3:
                _add_as_2d(editor, node, kernel)
            elif (
                reader and kernel is not None and bias is not None and (len(node.inputs), bias.size) == (2, len(kernel))
            ):
                inputs = (*node.inputs, editor.constant(f"{node.name}.bias", bias.ravel()))
                editor.nodes.append(node._replace(inputs=inputs, outputs=reader.outputs))
                absorbed.add(reader.name)
            elif node.name not in absorbed:
                editor.nodes.append(node)
    return editor.finished()


def _add_as_2d(editor: Editor[Graph], node: OnnxNode, kernel: np.ndarray) -> None:
    attributes = dict(node.attributes)
    attributes |= {key: [1, *attributes[key]] for key in ("strides", "dilations", "kernel_shape") if key in attributes}
    before, after = attributes.pop("pads", (0, 0))
    attributes |= {"pads": [0, before, 0, after]} if before or after else {}
    x = editor.add("Reshape", node.inputs[0], [0, 0, 1, -1])
    inputs = (x, editor.constant(f"{node.name}.kernel", kernel[:, :, None]), *node.inputs[2:])
    y = editor.names.new(f"{node.name}/2d")
    editor.nodes.append(OnnxNode(node.name, node.op, inputs, (y,), attributes))
    editor.add("Reshape", y, [0, 0, -1], output=node.outputs[0])


def _with_own_weights(graph: Graph) -> Graph:
    """Exporters store equal tensors once, so sharing in a file does not mean that two layers are tied."""
    editor = Editor(graph)
    total = 0
    for node in graph.nodes:
        learned = weights_of(graph, node).values()
        inputs = list(node.inputs)
        for at, name in enumerate(node.inputs):
            if name not in learned:
                continue
            _check_total(graph, total := total + graph.constants[name].size)
            if not np.isfinite(graph.constants[name]).all():
                raise WeightsError(f"{graph.path}, node {node.name!r} ({node.op}): {name!r} holds NaN or infinity")
            if graph.only_reader(name) is None or node.inputs.count(name) > 1:
                inputs[at] = editor.constant(name, graph.constants[name])
        editor.nodes.append(node._replace(inputs=tuple(inputs)))
    return editor.finished()
