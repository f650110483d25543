"""Turns an imported graph back into plain ONNX, with the names, the opset and the metadata of its file."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jdl._graph.onnx_builder import Editor, OnnxNode, Port
from jdl._imported.graph import Graph
from jdl._imported.operators import DYNAMIC_FAKE_QUANTIZE, FAKE_QUANTIZE, SWAP_LAST_AXES
from jdl._imported.running import traced_values
from jdl._imported.unfolding import without_batch_norm
from jdl.export.file import own_metadata


def as_onnx(graph: Graph, class_names: Sequence[str] | None) -> Graph:
    graph = without_batch_norm(_with_rounded_kernels(graph.replace(logits=()).pruned()))
    if any(node.op == "PriorBox" for node in graph.nodes):  # ONNX can hold priors only as constants
        graph = graph.replace(input=graph.input._replace(batch=1, any_size=False))
    values = traced_values(graph)
    graph = _in_plain_onnx(graph, values)
    height, width, channels = graph.input.shape
    batch = graph.input.batch or "batch"
    size = ("height", "width") if graph.input.any_size else (height, width)
    shape = (batch, *size, channels) if graph.input.channels_last else (batch, channels, *size)
    ports = {graph.input.name: Port(shape)}
    for name in graph.outputs:
        ports[name] = Port([batch, *(None if graph.input.any_size else length for length in values[name].shape[1:])])
    facts = graph.convention.to_json()
    facts = facts.pop("spec", {}) | facts | {"input_shape": graph.input.shape}
    return graph.replace(ports=ports, metadata=filled_metadata(graph.metadata, facts, class_names))


def filled_metadata(given: Mapping[str, str], facts: Mapping[str, Any], names: Sequence[str] | None) -> dict[str, str]:
    """Brings the names and the size in an exporter's own entries up to date, and adds jdl's entry."""
    metadata = dict(given)
    if "names" in metadata and names is not None:
        metadata["names"] = repr(dict(enumerate(names)))
    if "imgsz" in metadata:
        metadata["imgsz"] = repr(list(facts["input_shape"][:2]))
    return metadata | own_metadata("raw", facts, names)


def _with_rounded_kernels(graph: Graph) -> Graph:
    """Training moves a quantised kernel's floats off its levels, and the model computes with the rounded ones."""
    editor = Editor(graph)
    for node in graph.nodes:
        attributes = dict(node.attributes)
        if scale := attributes.pop("kernel_scale", None):
            step = np.array(scale, np.float32).reshape(-1, 1, 1, 1)
            editor.constants[node.inputs[1]] = (graph.constants[node.inputs[1]] / step).round().clip(-128, 127) * step
        editor.nodes.append(node._replace(attributes=attributes))
    return editor.finished()


def _in_plain_onnx(graph: Graph, values: Mapping[str, Any]) -> Graph:
    """Spells out what ONNX lacks. For one fixed shape, it also stores all that follows from shapes."""
    editor = Editor(graph)
    is_fixed = graph.input.batch is not None and not graph.input.any_size
    for node in graph.nodes:
        if is_fixed and all(isinstance(values[name], np.ndarray) for name in node.outputs):
            editor.constants |= {name: values[name] for name in node.outputs}
        elif node.op == "Normalize":
            _add_normalize(editor, node)
        elif node.op == FAKE_QUANTIZE:
            _add_rounding(editor, node, len(values[node.inputs[0]].shape))
        elif node.op == DYNAMIC_FAKE_QUANTIZE:
            integers = tuple(editor.names.new(f"{node.name}/{part}") for part in ("integers", "scale", "zero"))
            editor.nodes.append(node._replace(op="DynamicQuantizeLinear", outputs=integers))
            editor.add("DequantizeLinear", *integers, output=node.outputs[0])
        elif node.op == SWAP_LAST_AXES:
            axes = list(range(len(values[node.inputs[0]].shape)))
            editor.nodes.append(node._replace(op="Transpose", attributes={"perm": axes[:-2] + axes[-2:][::-1]}))
        else:
            editor.nodes.append(node)
    for name in graph.outputs:
        if name in editor.constants:
            editor.add("Identity", editor.constants.pop(name), output=name)
    return editor.finished()


def _add_rounding(editor: Editor[Graph], node: OnnxNode, rank: int) -> None:
    scale, zero, low, high, axis = (node.attributes[key] for key in ("scale", "zero", "low", "high", "axis"))
    if len(scale) == 1 and high - low == 255:
        levels = np.float32(scale[0]), np.array(zero[0], np.int8 if low else np.uint8)
        editor.add(
            "DequantizeLinear", editor.add("QuantizeLinear", *node.inputs, *levels), *levels, output=node.outputs[0]
        )
        return
    step, offset = (np.array(each, np.float32).reshape([-1] + [1] * (rank - 1 - axis % rank)) for each in (scale, zero))
    steps = editor.add("Round", editor.add("Div", *node.inputs, step))
    editor.add(
        "Mul", editor.add("Min", editor.add("Max", steps, low - offset), high - offset), step, output=node.outputs[0]
    )


def _add_normalize(editor: Editor[Graph], node: OnnxNode) -> None:
    x, scale = node.inputs
    sums = editor.add("ReduceSum", editor.add("Mul", x, x), [1, 2, 3] if node.attributes["across_spatial"] else [1])
    length = editor.add("Sqrt", editor.add("Add", sums, np.float32(node.attributes["epsilon"])))
    editor.add(
        "Mul", editor.add("Div", x, length), editor.constants[scale].reshape(1, -1, 1, 1), output=node.outputs[0]
    )
