"""Takes the input size out of the constants into which an exporter baked it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jdl._graph.onnx_builder import Editor, OnnxNode
from jdl._imported.graph import Graph


def resized(graph: Graph, values: Mapping[str, Any], size: tuple[int, ...]) -> Graph:
    """`values` has the shapes at the graph's own size. Both sizes must be multiples of the largest stride."""
    old = graph.input.shape[:2]
    given = graph.input._replace(shape=(size[0], size[1], graph.input.shape[2]))
    if graph.input.any_size or tuple(size) == old:
        return graph.replace(input=given)
    editor = Editor(graph)
    maps = {graph.input.name: old}  # the size of the last map on the way to each value
    for node in graph.nodes:
        source = next((maps[name] for name in node.inputs if name in maps), None)
        if source is not None:
            own = values[node.outputs[0]].shape[2:] if node.op in ("Conv", "MaxPool", "Resize", "Upsample") else source
            maps |= dict.fromkeys(node.outputs, own)
            new = tuple(length * after // before for length, after, before in zip(own, size, old, strict=True))
            node = _with_size(editor, node, own, new)
        editor.nodes.append(node)
    return editor.finished(input=given)


def _with_size(editor: Editor[Graph], node: OnnxNode, old: tuple[int, ...], new: tuple[int, ...]) -> OnnxNode:
    at = {"Reshape": 1, "Resize": 3}.get(node.op, len(node.inputs))
    if at >= len(node.inputs) or node.inputs[at] not in editor.constants:
        return node
    shape = editor.constants[node.inputs[at]].tolist()
    if tuple(shape[-2:]) == old:
        shape[-2:] = new
    elif shape[-1:] == [math.prod(old)]:
        shape[-1] = math.prod(new)
    else:
        return node
    name = editor.constant(f"{node.name}/shape", np.int64(shape))
    return node._replace(inputs=(*node.inputs[:at], name, *node.inputs[at + 1 :]))
