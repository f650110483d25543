"""Turns a traced model into ONNX operators. No kind of layer is known here, so a user's own exports as any other."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jdl._graph.operations import Activate, Conv, MaxPool, Opaque, Reorg, Upsample
from jdl._graph.plan import Node, Plan, Value
from jdl._graph.tracing import flatten
from jdl.export._equations import OPERATORS, REWRITES
from jdl.export._graph import NCHW, Graph, UntranslatableError, permuted
from jdl_kernels.geometry import Geometry

_ACTIVATIONS: dict[str, Callable[[Graph, str], str]] = {
    "linear": lambda graph, x: x,
    "leaky": lambda graph, x: graph.add("LeakyRelu", x, alpha=0.1),
    "relie": lambda graph, x: graph.add("LeakyRelu", x, alpha=0.01),
    "relu": lambda graph, x: graph.add("Relu", x),
    "relu6": lambda graph, x: graph.add("Clip", x, np.float32(0), np.float32(6)),
    "elu": lambda graph, x: graph.add("Elu", x),
    "mish": lambda graph, x: graph.add("Mul", x, graph.add("Tanh", graph.add("Softplus", x))),  # runtimes fuse this
}


def translate(plan: Plan, batch: int | None) -> Graph:
    graph = Graph(plan.input, batch)
    for node in plan.nodes:
        _translate(graph, node)
    return graph


def _translate(graph: Graph, node: Node) -> None:
    op, [x, *_], [y, *_] = node
    if isinstance(op, Opaque):
        _equation(graph, node, op)
    elif isinstance(op, Conv):
        kernel, bias = op.folded_kernel().transpose(3, 2, 0, 1), op.bias.astype(y.dtype)
        options = {"dilations": op.geometry.dilation, "group": op.geometry.groups}
        name = graph.add("Conv", graph.get(x, NCHW), kernel, bias, **_window(kernel.shape[2:], op.geometry), **options)
        linear = Value(y.shape, y.dtype)
        graph.set(linear, name, NCHW)
        _translate(graph, Node(Activate(op.activation), (linear,), (y,)))
    elif isinstance(op, Activate) and op.name in _ACTIVATIONS:
        order = graph.order_of(x)
        graph.set(y, _ACTIVATIONS[op.name](graph, graph.get(x, order)), order)
    elif isinstance(op, MaxPool):
        graph.set(y, graph.add("MaxPool", graph.get(x, NCHW), **_window(op.window, op.geometry)), NCHW)
    elif isinstance(op, Upsample):
        scales = np.array([1, 1, *op.factors], np.float32)
        options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        graph.set(y, graph.add("Resize", graph.get(x, NCHW), "", scales, **options), NCHW)
    elif isinstance(op, Reorg):
        _reorg(graph, node, op)
    else:
        _expand(graph, node, op)


def _window(size: tuple[int, ...], geometry: Geometry) -> dict[str, Any]:
    before, after = zip(*geometry.padding, strict=True)
    return {"kernel_shape": size, "strides": geometry.strides, "pads": before + after}


def _reorg(graph: Graph, node: Node, op: Reorg) -> None:
    """YOLOv2's layout is the other one, applied to the same buffer seen in another shape."""
    [x], [y], s = node.inputs, node.outputs, op.stride
    name, shape = graph.get(x, NCHW), permuted(x.shape, NCHW)
    if op.layout == "reorg":
        seen = (shape[0], shape[1] // s**2, shape[2] * s, shape[3] * s)
        name, shape = graph.reshaped(name, shape, seen), seen
    n, c, h, w = shape
    if op.inverse:
        graph.set(y, graph.add("DepthToSpace", name, blocksize=s), NCHW, (n, c // s**2, h * s, w * s))
    else:
        graph.set(y, graph.add("SpaceToDepth", name, blocksize=s), NCHW, (n, c * s**2, h // s, w // s))


def _equation(graph: Graph, node: Node, op: Opaque) -> None:
    params = op.equation.params
    if op.name == "jit":
        _inline(graph, node, params["jaxpr"])
    elif op.name in REWRITES:
        _expand(graph, node, functools.partial(REWRITES[op.name], op))
    else:
        try:
            if op.name not in OPERATORS:
                raise UntranslatableError("jdl knows no ONNX for it")
            OPERATORS[op.name](graph, node, params)
        except UntranslatableError as error:
            raise UntranslatableError(f"JAX's {op.name!r}{_place(op)} cannot be exported: {error}") from None


def _place(op: Opaque) -> str:
    """The innermost line outside any installed library that led to the equation."""
    frames = getattr(op.equation.source_info.traceback, "frames", ())
    frame = next((each for each in frames if "-packages" not in each.file_name), None)
    return f", called in {frame.file_name}, line {frame.line_num}," if frame else ""


def _expand(graph: Graph, node: Node, function: Callable[..., Any]) -> None:
    """Translates the equations that `function` is made of, in place of the node."""
    shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in node.inputs]
    _inline(graph, node, jax.make_jaxpr(function)(*shapes))


def _inline(graph: Graph, node: Node, jaxpr: Any) -> None:
    parts: list[Node] = []
    results = flatten(jaxpr, node.inputs, parts)
    for part in parts:
        _translate(graph, part)
    for result, output in zip(results, node.outputs, strict=True):
        graph.alias(result, output)
