"""Translates JAX's primitives to ONNX operators, or rewrites them as other primitives."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdl._graph.onnx_builder import TYPES
from jdl._graph.onnx_graph import Translation, UntranslatableError, plain
from jdl._graph.plan import Node, Opaque, Value, permuted
from jdl.export._indexing import add_at, move
from jdl.export._selection import dynamic_slice, extreme, gather, top_k

Params = Mapping[str, Any]  # the parameters of an equation
Rule = Callable[[Translation, Node, Params], None]

_ELEMENTWISE = {
    **{name: name.capitalize() for name in "add sub mul div max min pow neg abs sign floor ceil sqrt".split()},
    **{name: name.capitalize() for name in "exp log tanh erf sin cos tan atan and or xor not".split()},
    **{"eq": "Equal", "gt": "Greater", "lt": "Less", "ge": "GreaterOrEqual", "le": "LessOrEqual"},
    **{"logistic": "Sigmoid", "add_any": "Add"},
}


def _operands(graph: Translation, node: Node) -> tuple[list[str], tuple[int, ...]]:
    """Returns the names of the inputs in the layout of the largest, and that layout."""
    order = graph.order_of(max((v for v in node.inputs if v.constant is None), key=lambda v: math.prod(v.shape)))
    order = order or plain(node.outputs[0])
    return [graph.operand(value, order) for value in node.inputs], order


def _set_broadcast(graph: Translation, node: Node, name: str, order: tuple[int, ...]) -> None:
    """Records the result, expanding any axis whose length came only from a constant that `operand` collapsed."""
    [y] = node.outputs
    shape = np.broadcast_shapes(*map(graph.operand_shape, node.inputs))
    graph.set(y, graph.expanded(name, permuted(shape or (1,) * len(order), order), permuted(y.shape, order)), order)


def _elementwise(kind: str, graph: Translation, node: Node, params: Params, **attributes: Any) -> None:
    names, order = _operands(graph, node)
    _set_broadcast(graph, node, graph.add(kind, *names, **attributes), order)


def _select(graph: Translation, node: Node, params: Params) -> None:
    if len(node.inputs) != 3 or node.inputs[0].dtype != bool:
        raise UntranslatableError("only a choice between two arrays is supported")
    if node.outputs[0].dtype == bool:  # ONNX Runtime has no Where for them
        return graph.expand(lambda which, if_false, if_true: (which & if_true) | (~which & if_false), node)
    (which, if_false, if_true), order = _operands(graph, node)
    return _set_broadcast(graph, node, graph.add("Where", which, if_true, if_false), order)


def _convert(graph: Translation, node: Node, params: Params) -> None:
    [x] = node.inputs
    [y] = node.outputs
    if x.dtype == y.dtype:
        graph.alias(x, y)
    elif y.dtype.name in TYPES:
        _elementwise("Cast", graph, node, params, to=TYPES[y.dtype.name])
    else:
        raise UntranslatableError(f"it converts to {y.dtype.name}")


def _round(graph: Translation, node: Node, params: Params) -> None:
    if params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
        raise UntranslatableError("ONNX rounds halves to even only, as jnp.round does")
    _elementwise("Round", graph, node, params)


def _reduce(kind: str, graph: Translation, node: Node, params: Params) -> None:
    [x] = node.inputs
    [y] = node.outputs
    order = graph.order_of(x)
    axes = params["axes"]
    if not axes:
        return graph.alias(x, y)
    name = graph.get(x, order)
    places = sorted(order.index(axis) for axis in axes)
    name = graph.add(kind, name, places)
    kept = [axis for axis in plain(x) if axis not in axes]
    shape = [1 if axis in axes else x.shape[axis] for axis in order]
    return graph.set(y, name, tuple(kept.index(axis) for axis in order if axis in kept), shape)


def _transpose(graph: Translation, node: Node, params: Params) -> None:
    graph.transpose(node.inputs[0], node.outputs[0], params["permutation"])


def _reshape(graph: Translation, node: Node, params: Params) -> None:
    [x] = node.inputs
    [y] = node.outputs
    if axes := params.get("dimensions"):
        transposed = Value(permuted(x.shape, axes), x.dtype)
        graph.transpose(x, transposed, axes)
        x = transposed
    graph.reshape(x, y)


def _broadcast(graph: Translation, node: Node, params: Params) -> None:
    [x] = node.inputs
    [y] = node.outputs
    lengths = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    ranked = Value(tuple(lengths.get(axis, 1) for axis in plain(y)), x.dtype)
    graph.reshape(x, ranked)
    if ranked.shape == y.shape:
        return graph.alias(ranked, y)
    order = graph.order_of(ranked)
    name = graph.expanded(graph.get(ranked, order), permuted(ranked.shape, order), permuted(y.shape, order))
    return graph.set(y, name, order)


def _concatenate(graph: Translation, node: Node, params: Params) -> None:
    order = graph.order_of(next(value for value in node.inputs if value.constant is None))
    names = [graph.get(value, order) for value in node.inputs if 0 not in value.shape]
    graph.set(node.outputs[0], graph.add("Concat", *names, axis=order.index(params["dimension"])), order)


def _slice(graph: Translation, node: Node, params: Params) -> None:
    [x] = node.inputs
    [y] = node.outputs
    order = graph.order_of(x)
    steps = params["strides"] or (1,) * len(x.shape)
    axes = [axis for axis in order if x.shape[axis] != y.shape[axis]]
    if not axes:
        return graph.alias(x, y)
    starts, ends, steps = (
        [each[a] for a in axes] for each in (params["start_indices"], params["limit_indices"], steps)
    )
    bounds = [starts, ends, list(map(order.index, axes)), *([] if set(steps) == {1} else [steps])]
    name = graph.add("Slice", graph.get(x, order), *bounds)
    return graph.set(y, name, order)


def _pad(graph: Translation, node: Node, params: Params) -> None:
    [x, filler] = node.inputs
    [y] = node.outputs
    if any(min(low, high) < 0 or gap for low, high, gap in params["padding_config"]) or filler.constant is None:
        return move(graph, node, data=(0, 1))
    if x.shape == y.shape:
        return graph.alias(x, y)
    order = graph.order_of(x)
    before, after, _ = zip(*permuted(params["padding_config"], order), strict=True)
    return graph.set(y, graph.add("Pad", graph.get(x, order), [*before, *after], filler.constant), order)


def _pool(kind: str, graph: Translation, node: Node, params: Params) -> None:
    [x] = node.inputs
    [y] = node.outputs
    window = params["window_dimensions"]
    strides = params["window_strides"]
    padding = params["padding"]
    whole = [axis for axis in plain(x) if (window[axis], strides[axis], *padding[axis]) == (1, 1, 0, 0)]
    if 0 not in whole or len(whole) < 2 or {*params["base_dilation"], *params["window_dilation"]} != {1}:
        raise UntranslatableError("only an undilated window over the pixels is supported")
    axes = tuple(axis for axis in plain(x)[1:] if axis != whole[-1])
    order = (0, whole[-1], *axes)
    size = permuted(window, axes)
    before, after = zip(*permuted(padding, axes), strict=True)
    name = graph.get(x, order)
    if any(before + after):
        filler = np.array(0 if kind == "AveragePool" else -np.inf, x.dtype)
        name = graph.add("Pad", name, [0, 0, *before, 0, 0, *after], filler)
    name = graph.add(kind, name, kernel_shape=size, strides=permuted(strides, axes))
    graph.set(y, graph.add("Mul", name, np.array(math.prod(size), x.dtype)) if kind == "AveragePool" else name, order)


def _convolution(graph: Translation, node: Node, params: Params) -> None:
    """Translates a convolution that is not a `Conv`: one of another rank, transposed, or with a computed kernel."""
    [x, kernel] = node.inputs
    [y] = node.outputs
    numbers = params["dimension_numbers"]
    before, after = zip(*params["padding"], strict=True)
    strides = params["window_strides"]
    dilations = params["rhs_dilation"]
    groups = params["feature_group_count"]
    if params["batch_group_count"] != 1 or min(before + after) < 0:
        raise UntranslatableError("it has batch groups or negative padding")
    name = graph.get(x, numbers.lhs_spec)
    size = permuted(kernel.shape, numbers.rhs_spec[2:])
    options = {"kernel_shape": size, "dilations": dilations, "group": groups}
    if set(params["lhs_dilation"]) == {1}:
        name = graph.add(
            "Conv", name, graph.get(kernel, numbers.rhs_spec), strides=strides, pads=before + after, **options
        )
    else:
        reach = [(side - 1) * dilation for side, dilation in zip(size, dilations, strict=True)] * 2
        pads = [full - pad for full, pad in zip(reach, before + after, strict=True)]
        if kernel.constant is None or groups != 1 or set(strides) != {1} or min(pads) < 0:
            raise UntranslatableError("only an ungrouped transposed convolution with fixed weights is supported")
        flipped = np.flip(kernel.constant, numbers.rhs_spec[2:]).transpose(numbers.rhs_spec).swapaxes(0, 1)
        name = graph.add("ConvTranspose", name, flipped, strides=params["lhs_dilation"], pads=pads, **options)
    graph.set(y, name, numbers.out_spec)


def _matrix_product(graph: Translation, node: Node, params: Params) -> None:
    summed, batched = params["dimension_numbers"]
    [y] = node.outputs
    matrices = []
    lengths = []
    for side, value in enumerate(node.inputs):
        free = tuple(axis for axis in plain(value) if axis not in (*summed[side], *batched[side]))
        groups = (tuple(summed[side]), free) if side else (free, tuple(summed[side]))
        order = (*batched[side], *groups[0], *groups[1])
        stack = [math.prod(permuted(value.shape, batched[side]))] if batched[side] else []
        shape = (*stack, *(math.prod(permuted(value.shape, group)) for group in groups))
        if value.constant is None:
            matrices.append(graph.reshaped(graph.get(value, order), permuted(value.shape, order), shape))
        else:
            matrix = value.constant.transpose(order).reshape(shape)
            matrices.append(graph.get(Value(shape, value.dtype, matrix), tuple(range(len(shape)))))
        lengths.append(shape)
    graph.set(y, graph.add("MatMul", *matrices), plain(y), (*lengths[0][:-1], lengths[1][-1]))


OPERATORS: dict[str, Rule] = {
    **{name: functools.partial(_elementwise, kind) for name, kind in _ELEMENTWISE.items()},
    **{f"reduce_{name}": functools.partial(_reduce, f"Reduce{name.title()}") for name in ("sum", "max", "min", "prod")},
    **dict.fromkeys(["rev", "tile"], lambda graph, node, _: move(graph, node, data=(0,))),
    "scatter": lambda graph, node, _: move(graph, node, data=(0, 2)),
    "dynamic_update_slice": lambda graph, node, _: move(graph, node, data=(0, 1)),
    "gather": gather,
    "dynamic_slice": dynamic_slice,
    "top_k": top_k,
    "argmax": functools.partial(extreme, "ArgMax"),
    "argmin": functools.partial(extreme, "ArgMin"),
    "scatter-add": add_at,
    "transpose": _transpose,
    "squeeze": lambda graph, node, _: graph.reshape(*node.inputs, *node.outputs),
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "slice": _slice,
    "pad": _pad,
    "select_n": _select,
    "convert_element_type": _convert,
    "round": _round,
    "reduce_window_sum": functools.partial(_pool, "AveragePool"),
    "reduce_window_max": functools.partial(_pool, "MaxPool"),
    "conv_general_dilated": _convolution,
    "dot_general": _matrix_product,
}


def _power(op: Opaque, x: jax.Array) -> jax.Array:
    exponent = op.equation.params["y"]
    product = functools.reduce(lax.mul, [x] * abs(exponent)) if exponent else jnp.ones_like(x)
    return 1 / product if exponent < 0 else product


def _remainder(op: Opaque, x: jax.Array, y: jax.Array) -> jax.Array:
    quotient = lax.div(x, y)
    if jnp.issubdtype(x.dtype, jnp.floating):
        quotient = jnp.where(quotient < 0, jnp.ceil(quotient), jnp.floor(quotient))
    return x - quotient * y


def _stack(op: Opaque, *xs: jax.Array) -> jax.Array:
    axis = op.equation.params["axis"]
    return lax.concatenate([jnp.expand_dims(x, axis) for x in xs], axis)


def _unstack(op: Opaque, x: jax.Array) -> list[jax.Array]:
    axis = op.equation.params["axis"]
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


# Each rewrite takes the equation and its inputs.
REWRITES: dict[str, Callable[..., jax.Array | list[jax.Array]]] = {
    "square": lambda _, x: x * x,
    "rsqrt": lambda _, x: 1 / jnp.sqrt(x),
    "expm1": lambda _, x: jnp.exp(x) - 1,
    "exp2": lambda _, x: jnp.exp(x * math.log(2)),
    "log1p": lambda _, x: jnp.log(1 + x),
    "erfc": lambda _, x: 1 - lax.erf(x),
    "is_finite": lambda _, x: jnp.abs(x) < np.inf,
    "ne": lambda _, x, y: x ^ y if x.dtype == bool else ~lax.eq(x, y),
    "clamp": lambda _, low, x, high: lax.min(lax.max(x, low), high),
    "reduce_and": lambda op, x: x.astype(np.int32).min(op.equation.params["axes"]) > 0,
    "reduce_or": lambda op, x: x.astype(np.int32).max(op.equation.params["axes"]) > 0,
    "integer_pow": _power,
    "rem": _remainder,
    "stack": _stack,
    "unstack": _unstack,
}
