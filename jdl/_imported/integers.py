"""ONNX's 64-bit integers, which JAX holds in 32 bits once they depend on the image."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jdl._base.errors import JdlError
from jdl._graph.onnx_builder import TYPES, OnnxNode
from jdl._imported.graph import Graph, blaming

_INT32 = np.iinfo(np.int32)
_CAST_FLOAT = 2**15  # No bound follows from a float. Those that detectors cast are pixels, cells and classes.
_OF_ALL_INPUTS = ("Concat", "Max", "Min", "Clip", "Mod", "Pad", "ScatterND", "Where")


def saturated(value: Any) -> Any:
    """JAX would wrap a constant around. `check_integers` leaves such constants only where they are bounds."""
    is_narrowed = isinstance(value, np.ndarray) and value.dtype == np.int64 and not jax.config.values["jax_enable_x64"]
    return np.asarray(value.clip(_INT32.min, _INT32.max)) if is_narrowed else value


def check_integers(graph: Graph, values: Mapping[str, Any]) -> None:
    """Bounds the size of each int64 value that depends on the image, and refuses one that may pass 32 bits."""
    if jax.config.values["jax_enable_x64"]:
        return
    bounds: dict[str, float] = {}
    for node in graph.nodes:
        result = values[node.outputs[-1]]
        if isinstance(result, np.ndarray) or result.dtype != np.int32:
            continue
        with blaming(graph.path, node):
            if (bound := _bound(node, values, bounds)) is not None:
                if bound > _INT32.max:
                    raise JdlError("its integers may need over 32 bits; set JAX_ENABLE_X64=1 to compute in 64")
                bounds |= dict.fromkeys(node.outputs, bound)
    for name in graph.outputs:
        if isinstance(values[name], np.ndarray) and not np.array_equal(saturated(values[name]), values[name], True):
            raise JdlError(f"{graph.path}: its output {name!r} needs over 32 bits; set JAX_ENABLE_X64=1")


def _bound(node: OnnxNode, values: Mapping[str, Any], bounds: Mapping[str, float]) -> float | None:
    """The largest magnitude of the node's result, or None if that is not int64 in the file."""
    first = values[node.inputs[0]]
    if node.op in ("ArgMax", "ArgMin", "TopK"):
        return max(*first.shape, bounds.get(node.inputs[0], 0))
    if node.op == "Cast":
        bound = bounds.get(node.inputs[0], 1 if first.dtype == bool else _CAST_FLOAT)
        return bound if node.attributes["to"] == TYPES["int64"] else None

    def size(at: int, name: str) -> float | None:
        value = values[name]
        if not isinstance(value, np.ndarray) or value.dtype != np.int64:
            return bounds.get(name)
        if node.op == "Min" or (node.op, at) == ("Clip", 2):
            value = value.clip(max=0)
        elif node.op == "Max" or (node.op, at) == ("Clip", 1):
            value = value.clip(min=0)
        return np.abs(value.astype(float)).max(initial=0)

    sizes = [size(at, name) for at, name in enumerate(node.inputs)]
    known = [each for each in sizes if each is not None]
    if not known or (sizes[0] is None and node.op != "Where"):
        return None
    terms = math.prod(first.shape) // max(math.prod(values[node.outputs[0]].shape), 1)
    match node.op:
        case "Add" | "Sub" | "Sum":
            return sum(known)
        case "Mul":
            return math.prod(known)
        case "MatMul":
            return math.prod(known) * first.shape[-1]
        case "CumSum" | "Einsum":
            return math.prod(known) * math.prod(math.prod(values[name].shape) for name in node.inputs)
        case "ReduceSum":
            return known[0] * terms
        case "ReduceProd":
            return np.power(known[0], float(terms))
        case "Pow":
            exponent = values[node.inputs[1]]
            return np.power(known[0], float(exponent.max()) if isinstance(exponent, np.ndarray) else math.inf)
        case "Div":
            return known[0] if max(known) <= _INT32.max else math.inf
    return max(known) if node.op in _OF_ALL_INPUTS else known[0]
