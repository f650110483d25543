"""Writes rounded maps and kernels as QuantizeLinear and DequantizeLinear, which runtimes fuse into integer kernels."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from jdl._backend.rounding import integer_kernel
from jdl._graph.nodes import Conv, Quantize
from jdl._graph.onnx_graph import Translation
from jdl._graph.plan import ARITHMETIC, NCHW, Node, Opaque, Plan, Value

_MAX_BIAS = 2**30  # which leaves the products room in an int32


def fits_a_byte(node: Node) -> bool:
    """Whether this is a rounding that becomes a QuantizeLinear."""
    op = node.op
    return isinstance(op, Quantize) and op.low <= 0 <= op.high < op.low + 256 and node.outputs[0].dtype == np.float32


def write_rounding(graph: Translation, node: Node) -> None:
    op = node.op
    assert isinstance(op, Quantize)
    x = graph.get(node.inputs[0], NCHW)
    scale, zero = np.float32(op.scale), np.uint8(-op.low)
    if op.high - op.low < 255:
        x = graph.add("Min", x, op.high * scale)
    integers = graph.add("QuantizeLinear", x, scale, zero)
    graph.set(node.outputs[0], graph.add("DequantizeLinear", integers, scale, zero), NCHW)


def write_convolution(graph: Translation, node: Node, rounding: Quantize) -> None:
    """Writes a convolution of a rounded input. Its kernel stays in floats unless it is rounded too."""
    conv = node.op
    assert isinstance(conv, Conv)
    if (kernel := integer_kernel(conv.folded_kernel())) is None:
        return conv.to_onnx(graph, node)
    is_blank = ~kernel.values.any((0, 1, 2))
    scales = np.where(is_blank, kernel.scales.min(), kernel.scales)  # The scale also sets the bias's resolution.
    values, zero = _unsaturating(kernel.values)
    weights = graph.add("DequantizeLinear", values.transpose(3, 2, 0, 1), scales, np.full(len(scales), zero), axis=0)
    steps = scales * np.float32(rounding.scale)
    bias: str | np.ndarray = conv.bias.astype(np.float32)
    if (abs(conv.bias) < _MAX_BIAS * steps).all():
        bias = graph.add("DequantizeLinear", np.rint(conv.bias / steps).astype(np.int32), steps, axis=0)
    return conv.to_onnx(graph, node, (weights, bias))


def _unsaturating(values: np.ndarray) -> tuple[np.ndarray, np.generic]:
    """Returns an HWIO kernel and its zero point: signed where that is safe, and else unsigned, which is slower.

    On x86 without VNNI, runtimes add the products of neighbouring signed weights in 16 bits, with saturation.
    """
    rows = values.reshape(-1, values.shape[3]).astype(np.int16)
    if abs(rows[1:] + rows[:-1]).max(initial=0) <= 128:
        return values, np.int8(0)
    return (rows + 128).astype(np.uint8).reshape(values.shape), np.uint8(128)


@dataclasses.dataclass(frozen=True, eq=False)
class _Affine:
    scale: np.ndarray
    shift: np.ndarray

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.scale.astype(x.dtype) + self.shift.astype(x.dtype)

    def then(self, name: str, vector: np.ndarray) -> "_Affine":
        if name in ("add", "sub"):
            return _Affine(self.scale, self.shift + (vector if name == "add" else -vector))
        factor = vector if name == "mul" else 1 / vector
        return _Affine(self.scale * factor, self.shift * factor)


def with_merged_arithmetic(plan: Plan) -> Plan:
    """A rounding keeps batch norm from folding. What follows it becomes one multiplication and one addition."""
    uses = plan.uses()
    one = np.ones((1, 1, 1, 1))
    chains: dict[Value, tuple[Value, _Affine]] = {}  # each value as a function of a rounded map
    nodes = []
    for node in plan.nodes:
        if fits_a_byte(node):
            chains[node.outputs[0]] = node.outputs[0], _Affine(one, 0 * one)
        elif _continues(node, chains) and uses[node.inputs[0]] == 1:
            assert isinstance(node.op, Opaque)
            x, affine = chains[node.inputs[0]]
            affine = affine.then(node.op.name, node.inputs[1].constant.astype(float))
            chains[node.outputs[0]] = x, affine
            node = Node(affine, (x,), node.outputs)
        nodes.append(node)
    return plan.with_nodes(nodes).without_dead_nodes()


def _continues(node: Node, chains: Mapping[Value, object]) -> bool:
    if not isinstance(node.op, Opaque) or node.op.name not in ARITHMETIC or node.inputs[0] not in chains:
        return False
    x, vector = node.inputs
    is_per_channel = vector.constant is not None and vector.shape in ((), (1, 1, 1, 1), (1, 1, 1, x.shape[3]))
    return is_per_channel and np.isfinite(vector.constant).all() and (node.op.name != "div" or vector.constant.all())
