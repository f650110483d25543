"""A graph without its weights as JSON, which is how a .safetensors file describes an imported model."""

import base64
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jdl._base.errors import JdlError
from jdl._graph.onnx_builder import OnnxNode
from jdl._imported.convention import Convention
from jdl._imported.graph import MAX_CONSTANT_VALUES, MAX_NODES, Graph, Input, check_size

VERSION = 1


def to_json(graph: Graph, weights: Collection[str]) -> dict[str, Any]:
    """Only the shapes of the constants named in `weights` are kept."""
    nodes = [
        [
            *node[:4],
            {key: _array(each) if isinstance(each, np.ndarray) else each for key, each in node.attributes.items()},
        ]
        for node in graph.nodes
    ]
    return {
        "version": VERSION,
        "opset": graph.opset,
        "input": graph.input._asdict(),
        "nodes": nodes,
        "constants": {name: _array(array) for name, array in graph.constants.items() if name not in weights},
        "weights": {name: array.shape for name, array in graph.constants.items() if name in weights},
        "outputs": graph.outputs,
        "logits": graph.logits,
        "metadata": dict(graph.metadata),
        "convention": graph.convention.to_json(),
    }


def from_json(stored: Mapping[str, Any], path: str) -> Graph:
    """The weights are all 1."""
    if stored["version"] != VERSION:
        raise JdlError(f"its graph has version {stored['version']!r}, and this jdl reads version {VERSION}")
    check_size([len(stored["nodes"])], MAX_NODES)
    weights = {name: np.broadcast_to(np.float32(1), shape) for name, shape in stored["weights"].items()}
    check_size([sum(array.size for array in weights.values())], MAX_CONSTANT_VALUES)
    nodes = tuple(
        OnnxNode(name, op, tuple(inputs), tuple(outputs), {key: _decoded(each) for key, each in attributes.items()})
        for name, op, inputs, outputs, attributes in stored["nodes"]
    )
    return Graph(
        path=path,
        opset=stored["opset"],
        input=Input(**stored["input"] | {"shape": tuple(stored["input"]["shape"])}),
        nodes=nodes,
        constants={name: _decoded(each) for name, each in stored["constants"].items()} | weights,
        outputs=tuple(stored["outputs"]),
        metadata=stored["metadata"],
        convention=Convention.from_json(stored["convention"]),
        logits=tuple(stored["logits"]),
    )


def _array(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": array.dtype.str, "shape": array.shape, "data": base64.b64encode(array.tobytes()).decode()}


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return np.frombuffer(base64.b64decode(value["data"]), value["dtype"]).reshape(value["shape"])
