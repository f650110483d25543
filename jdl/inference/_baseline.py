"""The baseline of the demo and the benchmarks: the same network on bare `lax.conv_general_dilated`."""

import functools

import jax

from jdl import ops
from jdl._backend import conv_xla
from jdl._graph.nodes import Conv
from jdl._graph.plan import Node
from jdl._graph.tracing import AnyModel, Snapshot, trace
from jdl._graph.weights import WeightCache
from jdl.inference._predictor import compile_plan


def plain_jax(model: AnyModel, x: jax.Array) -> functools.partial:
    """Returns a jitted function for inputs like x, with batch norm folded as any careful port would have it.

    Args:
        model: an NNX module, an Equinox module or a function of one NHWC array.
        x: an example of the input, of which only the shape and dtype matter.
    """
    snapshot = Snapshot(model)
    weights = WeightCache()
    plan = trace(snapshot, x.shape, x.dtype)

    def lower(node: Node) -> Node:
        if not isinstance(node.op, Conv):
            return node
        inputs = (*node.op.folded(weights, node.inputs[0].dtype), *node.inputs)
        return Node(functools.partial(_convolve, node.op), inputs, node.outputs)

    return compile_plan(plan.with_nodes([lower(node) for node in plan.nodes]), snapshot)


def _convolve(conv: Conv, kernel: jax.Array, bias: jax.Array, x: jax.Array) -> jax.Array:
    y = conv_xla.convolve(x, kernel, conv.geometry, conv.precision)
    return ops.activate(y + bias[None, None, None], conv.activation)
