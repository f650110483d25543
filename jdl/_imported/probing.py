"""Runs the two ends of a graph in NumPy: the nodes before its first layer, and those after its last ones."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jdl._graph.onnx_builder import OnnxNode
from jdl._imported.graph import Graph, blaming
from jdl._imported.operators import ROUNDINGS
from jdl._imported.running import run_node
from jdl._imported.simplifying import weights_of
from jdl._imported.values import Batched, stacked

_PRODUCTS = ("Conv", "Gemm", "MatMul")


def is_layer(graph: Graph, node: OnnxNode) -> bool:
    """Whether the node has learned weights. The fixed product that takes a distribution's mean has none."""
    if node.op == "Einsum":  # An open-vocabulary head multiplies its cells by the embeddings of its classes.
        return any(np.ndim(graph.constants.get(name, 0)) > 1 for name in node.inputs)
    return (node.op == "Conv" or bool(weights_of(graph, node))) and not _is_mean_of_bins(graph, node)


def _is_mean_of_bins(graph: Graph, node: OnnxNode) -> bool:
    """Looks for the Softmax before it, not at its values: a stored graph is rebuilt before its weights are read."""
    kernel = graph.constants.get(node.inputs[1]) if node.op in _PRODUCTS and len(node.inputs) == 2 else None
    if kernel is None or not 1 < kernel.size == max(kernel.shape):
        return False
    source = graph.makers.get(node.inputs[0])
    while source and source.op in (*ROUNDINGS, "Cast", "Identity", "Reshape", "Transpose"):
        source = graph.makers.get(source.inputs[0])
    return source is not None and source.op == "Softmax"


def evaluated(graph: Graph, nodes: Iterable[OnnxNode], known: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `known` with the results of these nodes. Rounding is left out, and selections ignore their scores."""
    values = dict(known)
    for node in nodes:
        inputs = [values[name] for name in node.inputs]
        if _is_mean_of_bins(graph, node):
            inputs[1] = np.arange(inputs[1].size, dtype=np.float32).reshape(inputs[1].shape)
        with blaming(graph.path, node):
            results = _in_numpy(graph, node, *inputs)
        if results is None:
            results = run_node(graph, node, inputs, 1)
        arrays = [np.asarray(stacked(each, 1))[0] if isinstance(each, Batched) else each for each in results]
        values |= zip(node.outputs, arrays, strict=True)
    return values


def _in_numpy(graph: Graph, node: OnnxNode, x: np.ndarray, *others: np.ndarray) -> list[np.ndarray] | None:
    """The usual operators of a graph's ends that would otherwise each be compiled by JAX."""
    options = node.attributes
    if node.op in ROUNDINGS:
        return [x]
    match node.op:
        case "Relu":
            return [np.maximum(x, 0)]
        case "Sigmoid":
            return [1 / (1 + np.exp(-x))]
        case "Softmax":
            axes = options.get("axis", -1) if graph.opset >= 13 else tuple(range(x.ndim)[options.get("axis", 1) :])
            powers = np.exp(x - x.max(axes, keepdims=True))
            return [powers / powers.sum(axes, keepdims=True)]
        case "Conv" if options.get("group", 1) == 1:  # without padding, strides or a bias
            windows = sliding_window_view(x, others[0].shape[2:], (2, 3))
            return [np.moveaxis(np.tensordot(windows, others[0], ((1, 4, 5), (1, 2, 3))), 3, 1)]
        case "BatchNormalization":
            scale, bias, mean, variance = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in others)
            return [(x - mean) * scale / np.sqrt(variance + options.get("epsilon", 1e-5)) + bias]
        case "TopK":
            places = _scattered(x, options.get("axis", -1), others[0].item())
            return [np.take_along_axis(x, places, options.get("axis", -1)), places]
        case "ArgMax":
            places = _scattered(x, options.get("axis", 0), 1)
            return [places if options.get("keepdims", 1) else places.squeeze(options.get("axis", 0))]
    return None


def _scattered(x: np.ndarray, axis: int, count: int) -> np.ndarray:
    """Places along an axis: the last one, which shows how many classes there are, and then others from all over."""
    length = x.shape[axis]
    places = np.append(length - 1, np.random.default_rng(0).permutation(length - 1))[:count]
    return np.moveaxis(np.broadcast_to(places, (*np.delete(x.shape, axis), count)), -1, axis)
