"""The single equations that a native call can run as they are: those of heads, attention and gates."""

import math
from collections.abc import Callable

import numpy as np

from jdl._graph.nodes.conv import Conv
from jdl._graph.nodes.dense import LARGE_PRODUCT
from jdl._graph.nodes.max_pool import pool_window
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op, Value
from jdl._graph.plan import ARITHMETIC, Opaque, permuted
from jdl_kernels import cpu
from jdl_kernels.geometry import Geometry

RESHAPES = ("reshape", "squeeze")
VIEWS = (*RESHAPES, "broadcast_in_dim", "slice")  # These need no copy, on XLA or in a native call.
POOLS = {"reduce_sum": "sum_pool", "reduce_max": "max_pool"}

_MAX_MATRICES = 64  # in a batch, since each is a step of its own
_MAX_SHORT_ROW = 32  # A pool must transpose rows to reduce them, so XLA is faster at long ones.


class NativeEquation(Opaque, Op):
    """It is matched in a pass of its own, once the patterns and the fusions have taken their equations."""

    on_maps = False

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        return Match(cls(site.op.equation, site.op.reason), site.inputs) if _has_kernel(site) else None

    def is_worth_a_call(self, node: Node) -> bool:
        if self.name != "dot_general":
            return False
        inner = permuted(node.inputs[0].shape, self.equation.params["dimension_numbers"][0][0])
        return math.prod([*node.outputs[0].shape, *inner]) >= LARGE_PRODUCT

    def lower(self, call: NativeCall, node: Node) -> cpu.Array:
        return _LOWERINGS[self.name](call, self, *node.inputs, y=node.outputs[0])


def _has_kernel(site: MatchSite) -> bool:
    name = site.op.name
    if name not in _LOWERINGS:
        return False
    shape = site.inputs[0].shape
    if name == "dot_general":
        return math.prod(permuted(shape, site.params["dimension_numbers"][1][0])) <= _MAX_MATRICES
    if name in POOLS:
        window = permuted(shape, site.params["axes"])
        is_along_rows = site.params["axes"] == (len(shape) - 1,) and shape[-1] > _MAX_SHORT_ROW
        return bool(window) and not is_along_rows and max(math.prod(window[:-1]), window[-1]) <= cpu.MAX_WINDOW
    if name == "reduce_window_sum":  # of an average pool that counts its padding
        pool = pool_window(site) if len(shape) == 4 else ""
        return not isinstance(pool, str) and not cpu.why_unsupported(shape, pool[0], np.float32, pool[1])
    if name == "pad":
        return all(min(before, after) >= 0 == between for before, after, between in site.params["padding_config"])
    return name != "integer_pow" or site.params["y"] == 2


def _reshape(call: NativeCall, op: Opaque, x: Value, y: Value) -> cpu.Array:
    order = op.equation.params["dimensions"] if op.name == "reshape" else None
    return call.reshape(call.array(x).transposed(order or range(len(x.shape))), y.shape)


def _slice(call: NativeCall, op: Opaque, x: Value, y: Value) -> cpu.Array:
    params = op.equation.params
    steps = params["strides"] or [1] * len(x.shape)
    array = call.array(x)
    for axis, bounds in enumerate(zip(params["start_indices"], params["limit_indices"], steps, strict=True)):
        array = array.sliced(axis, *map(int, bounds))
    return array


def _transpose(call: NativeCall, op: Opaque, x: Value, y: Value) -> cpu.Array:
    return call.array(x).transposed(op.equation.params["permutation"])


def _broadcast(call: NativeCall, op: Opaque, x: Value, y: Value) -> cpu.Array:
    return call.array(x).broadcast(y.shape, op.equation.params["broadcast_dimensions"])


def _concatenate(call: NativeCall, op: Opaque, *parts: Value, y: Value) -> cpu.Array:
    return call.join([*map(call.array, parts)], op.equation.params["dimension"], y in call.wanted_in_order)


def _pad(call: NativeCall, op: Opaque, x: Value, filler: Value, y: Value) -> cpu.Array:
    inner = call.array(x)
    rest = whole = cpu.Array.new(y.shape, inner.innermost)
    for axis, (before, after, _) in enumerate(op.equation.params["padding_config"]):
        end = y.shape[axis] - after
        for margin in (rest.sliced(axis, 0, before), rest.sliced(axis, end, y.shape[axis])):
            if margin.shape[axis]:
                call.copy(call.array(filler).broadcast(margin.shape), margin)
        rest = rest.sliced(axis, int(before), int(end))
    call.copy(inner, rest)
    return whole


def _binary(call: NativeCall, op: Opaque, a: Value, b: Value, y: Value) -> cpu.Array:
    return call.combine(op.name, call.array(a), call.array(b), y.shape)


def _square(call: NativeCall, op: Opaque, x: Value, y: Value) -> cpu.Array:
    array = call.activated(call.array(x))
    return call.combine("mul", array, array, y.shape)


def _reduce(call: NativeCall, op: Opaque, x: Value, y: Value) -> cpu.Array:
    """Runs as a pool, whose pixels are the reduced axes."""
    array = call.array(x)
    axes = op.equation.params["axes"]
    kept = sorted((axis for axis in range(len(x.shape)) if axis not in axes), key=lambda axis: axis == array.innermost)
    parts = kept[:-1], axes[:-1], axes[-1:], kept[-1:]
    shape = tuple(math.prod(permuted(x.shape, tuple(part))) for part in parts)
    maps = call.tensor(call.reshape(array.transposed([axis for part in parts for axis in part]), shape))
    pooled = call.step(cpu.pool_layer(POOLS[op.name], shape, shape[1:3], cpu.POINTWISE), maps)
    return call.reshape(pooled.as_array(), permuted(x.shape, tuple(kept))).transposed(np.argsort(kept).tolist())


def _sum_pool(call: NativeCall, op: Opaque, x: Value, y: Value) -> cpu.Array:
    window, strides, padding = (
        op.equation.params[name][1:3] for name in ("window_dimensions", "window_strides", "padding")
    )
    return call.step(
        cpu.pool_layer("sum_pool", x.shape, window, Geometry(strides, padding, (1, 1))), call.read(x)
    ).as_array()


def _dot(call: NativeCall, op: Opaque, a: Value, b: Value, y: Value) -> cpu.Array:
    (inner_a, inner_b), (batch_a, batch_b) = op.equation.params["dimension_numbers"]
    rows = [axis for axis in range(len(a.shape)) if axis not in (*inner_a, *batch_a)]
    columns = [axis for axis in range(len(b.shape)) if axis not in (*inner_b, *batch_b)]
    count, height, depth = (math.prod(permuted(a.shape, tuple(axes))) for axes in (batch_a, rows, inner_a))
    width = math.prod(y.shape) // (count * height)
    left = call.array(a).transposed([*batch_a, *rows, *inner_a])
    order = [*batch_b, *inner_b, *columns]
    if b.constant is not None and count == 1:  # A dense layer's weights are packed once, as a convolution's are.
        kernel = b.constant.transpose(order).reshape(1, 1, depth, width)
        dense = Conv(kernel, np.ones(width), np.zeros(width), cpu.POINTWISE)
        product = dense.append_to(call, call.rows(call.reshape(left, (height, depth)))).as_array()
    else:
        right = call.reshape(call.array(b).transposed(order), (count, depth, width))
        product = call.matmul(call.reshape(left, (count, height, depth)), right)
    return call.reshape(product, y.shape)


_LOWERINGS: dict[str, Callable[..., cpu.Array]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys((*ARITHMETIC, "max", "min"), _binary),
    **dict.fromkeys(POOLS, _reduce),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dot_general": _dot,
    "integer_pow": _square,
    "pad": _pad,
    "reduce_window_sum": _sum_pool,
    "slice": _slice,
    "square": _square,
    "transpose": _transpose,
}
