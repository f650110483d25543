"""Finds the layers that jdl has kernels for among a traced model's equations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend import conv_primitive, marks, pallas
from jdl._backend.reorg_xla import LAYOUTS
from jdl._graph.operations import Activate, Add, Concat, Conv, MaxPool, Opaque, Reorg, SliceChannels, Upsample
from jdl._graph.plan import Node, Plan, Value
from jdl_kernels import layers
from jdl_kernels.geometry import Geometry

Match = tuple[Any, tuple[Value, ...]] | None


def recognise(plan: Plan) -> Plan:
    """Gives a meaning to the nodes on NHWC floats that have one. The others stay opaque."""
    return plan.with_nodes([_recognise(node) for node in plan.nodes])


def _recognise(node: Node) -> Node:
    if not isinstance(node.op, Opaque) or node.op.name not in _MATCHERS or len(node.outputs) != 1:
        return node
    [output] = node.outputs
    if len(output.shape) != 4 or 0 in output.shape or not jnp.issubdtype(output.dtype, jnp.floating):
        return node
    if any(value.dtype != output.dtype or 0 in value.shape for value in node.inputs):
        return node
    match = _MATCHERS[node.op.name](node.op.equation.params, node.inputs, output)
    return node if match is None else Node(*match, node.outputs)


def _conv(inputs: tuple[Value, ...], geometry: Geometry, precision: Any, activation: str = "linear") -> Match:
    x, kernel, *bias = inputs
    if any(value.constant is None for value in inputs[1:]) or min(map(min, geometry.padding)) < 0:
        return None
    filters = kernel.shape[3]
    offset = bias[0].constant.astype(float) if bias else np.zeros(filters)
    return Conv(kernel.constant, np.ones(filters), offset, geometry, precision, activation), (x,)


def _jdl_conv(params: Any, inputs: tuple[Value, ...], output: Value) -> Match:
    call = params["call"]
    return _conv(inputs, call.geometry, call.precision, call.activation) if call.role == conv_primitive.OUTPUT else None


def _pallas_kernel(params: Any, inputs: tuple[Value, ...], output: Value) -> Match:
    layer = params["call"].layer
    if isinstance(layer, layers.Reorg):
        return Reorg(layer.stride, layer.layout, layer.inverse), inputs
    return None if layer.residual else _conv(inputs, layer.geometry, params["call"].precision, layer.activation)


def _lax_conv(params: Any, inputs: tuple[Value, ...], output: Value) -> Match:
    channels_last = tuple(map(tuple, params["dimension_numbers"])) == ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
    if not channels_last or tuple(params["lhs_dilation"]) != (1, 1) or params["batch_group_count"] != 1:
        return None
    padding = tuple((int(before), int(after)) for before, after in params["padding"])
    strides, dilation = (tuple(map(int, params[name])) for name in ("window_strides", "rhs_dilation"))
    return _conv(inputs, Geometry(strides, padding, dilation, params["feature_group_count"]), params["precision"])


def _marked(params: Any, inputs: tuple[Value, ...], output: Value) -> Match:
    name = params["name"].removeprefix(marks.PREFIX)
    if len(inputs) != 1 or len(inputs[0].shape) != 4:
        return None
    [x] = inputs
    factors = tuple(max(1, output.shape[axis] // x.shape[axis]) for axis in (1, 2))
    op: Callable[[jax.Array], jax.Array]
    if name in LAYOUTS:
        op = Reorg(max(factors[0], x.shape[1] // output.shape[1]), name, inverse=factors[0] > 1)
    else:
        op = Upsample(factors) if name == "upsample" else Activate(name)
    # A transform keeps the name of the function that it changes, and the derivative of leaky is not leaky.
    # An untouched call has the very jaxpr that jit has cached for the op.
    again = jax.make_jaxpr(op)(jax.ShapeDtypeStruct(x.shape, x.dtype)).eqns[-1]
    return (op, inputs) if again.params["jaxpr"] is params["jaxpr"] else None


def _relu(params: Any, inputs: tuple[Value, ...], output: Value) -> Match:
    x, floor = inputs
    return (Activate("relu"), (x,)) if floor.shape == () and floor.constant == 0 else None


def _add(params: Any, inputs: tuple[Value, ...], output: Value) -> Match:
    return (Add(), inputs) if all(v.shape == output.shape and v.constant is None for v in inputs) else None


def _max_pool(params: Any, inputs: tuple[Value, ...], output: Value) -> Match:
    window, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    spatial = all((window[axis], strides[axis], tuple(padding[axis])) == (1, 1, (0, 0)) for axis in (0, 3))
    if not spatial or {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return None
    if not all(0 <= side < window[axis] for axis in (1, 2) for side in padding[axis]):
        return None
    return MaxPool(tuple(window[1:3]), Geometry(tuple(strides[1:3]), tuple(padding[1:3]), (1, 1))), inputs


def _concat(params: Any, inputs: tuple[Value, ...], output: Value) -> Match:
    return (Concat(), inputs) if params["dimension"] == 3 else None


def _slice(params: Any, inputs: tuple[Value, ...], output: Value) -> Match:
    if output.shape[:3] != inputs[0].shape[:3] or set(params["strides"] or [1]) != {1}:
        return None
    return SliceChannels(params["start_indices"][3], params["limit_indices"][3]), inputs


_MATCHERS: dict[str, Callable[[Any, tuple[Value, ...], Value], Match]] = {
    conv_primitive.conv_p.name: _jdl_conv,
    pallas.pallas_p.name: _pallas_kernel,
    "conv_general_dilated": _lax_conv,
    "jit": _marked,
    "max": _relu,
    "add": _add,
    "reduce_window_max": _max_pool,
    "concatenate": _concat,
    "slice": _slice,
}
