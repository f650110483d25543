"""Takes batch norm out of convolutions for training, and folds it into them again for a file."""

import jax
import numpy as np

from jdl._backend.normalization import with_norm_folded
from jdl._graph.onnx_builder import Editor, OnnxNode
from jdl._imported.graph import Graph
from jdl._imported.running import run_graph, traced_values
from jdl._imported.simplifying import weights_of
from jdl._imported.steps import is_block, steps_of
from jdl._imported.values import channels_last

EPSILON = 1e-3
_MIN_CELLS = 9  # A smaller map gives a batch too few values for its statistics.
FILTER_NORM = 0.5  # A filter's norm, near PyTorch's initial one. Larger filters learn too slowly, and validate worse.


def with_batch_norm(graph: Graph, images: np.ndarray) -> tuple[Graph, int]:
    """Gives the convolutions before the head a batch norm that changes nothing, with the statistics of these inputs."""
    shapes = traced_values(graph)
    head = {node.name for node in graph.behind(graph.logits, lambda node: node.op == "Conv")}
    body = {node.name for node in graph.behind(graph.logits)} - head
    bare = {step.node.name for step in steps_of(graph) if is_block(step.node, step.weights) and not step.norm}
    chosen = [
        node
        for node in graph.nodes
        if node.name in bare and node.name in body and np.prod(shapes[node.outputs[0]].shape[2:]) >= _MIN_CELLS
    ]
    statistics = _statistics(graph, chosen, images) if chosen else {}
    editor = Editor(graph)
    for node in graph.nodes:
        if node.name in statistics:
            _add_normalized(editor, node, *statistics[node.name])
        else:
            editor.nodes.append(node)
    return editor.finished(), len(chosen)


def _statistics(graph: Graph, nodes: list[OnnxNode], images: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    weights = {name: graph.constants[name] for node in graph.nodes for name in weights_of(graph, node).values()}

    def outputs(weights: dict[str, jax.Array], x: jax.Array) -> dict[str, jax.Array]:
        values = run_graph(graph.replace(constants={**graph.constants, **weights}), x)
        return {node.name: channels_last(values[node.outputs[0]], 1) for node in nodes}

    # One image at a time, and reduced on the host: this needs little memory, and compiles quickly.
    run = jax.jit(outputs)
    weights = jax.device_put(weights)
    moments: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {node.name: [] for node in nodes}
    for image in images:
        for name, y in jax.device_get(run(weights, image[None])).items():
            moments[name].append((y.mean((0, 1, 2)), y.var((0, 1, 2))))
    stacks = {name: np.stack(each, 1) for name, each in moments.items()}
    return {name: (means.mean(0), variances.mean(0) + means.var(0)) for name, (means, variances) in stacks.items()}


def _add_normalized(editor: Editor[Graph], node: OnnxNode, mean: np.ndarray, variance: np.ndarray) -> None:
    kernel = editor.constants[node.inputs[1]]
    bias = editor.constants[node.inputs[2]] if len(node.inputs) > 2 else 0
    # Adam's steps have one size, and folding left the kernels at any scale. Batch norm makes the scale free to choose.
    gain = np.float32(FILTER_NORM * np.sqrt(len(kernel)) / (np.linalg.norm(kernel) or 1))
    editor.constants[node.inputs[1]] = kernel * gain
    inner = editor.names.new(f"{node.name}/before_norm")
    editor.nodes.append(node._replace(inputs=node.inputs[:2], outputs=(inner,)))
    scaled = variance * gain**2
    arrays = (np.sqrt(scaled + EPSILON) / gain, mean, (mean - bias) * gain, scaled)
    name = f"{node.name}/norm"
    editor.add(
        "BatchNormalization", inner, *np.array(arrays, np.float32), name=name, output=node.outputs[0], epsilon=EPSILON
    )


def without_batch_norm(graph: Graph) -> Graph:
    """Folds each batch norm that follows a convolution."""
    norms = {step.node.name: step.norm for step in steps_of(graph) if step.norm}
    folded = {norm.name for norm in norms.values()}
    editor = Editor(graph)
    for node in graph.nodes:
        if norm := norms.get(node.name):
            scale, offset, mean, variance = (graph.constants[name].astype(float) for name in norm.inputs[1:])
            bias = graph.constants[node.inputs[2]] if len(node.inputs) > 2 else 0
            epsilon = norm.attributes.get("epsilon", 1e-5)
            kernel, bias = with_norm_folded(
                graph.constants[node.inputs[1]].T, bias, mean, variance, scale, offset, epsilon
            )
            editor.constants[node.inputs[1]] = kernel.T.astype(np.float32)
            name = editor.constant(f"{node.name}.bias", bias.astype(np.float32))
            editor.nodes.append(node._replace(inputs=(*node.inputs[:2], name), outputs=norm.outputs))
        elif node.name not in folded:
            editor.nodes.append(node)
    return editor.finished()
