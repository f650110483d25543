"""What the demo and the benchmark compare with: the same network on bare `lax.conv_general_dilated`."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jdl import ops
from jdl._backend import conv_xla
from jdl._graph.fusion import fold_batch_norm
from jdl._graph.operations import Conv
from jdl._graph.plan import Node
from jdl._graph.recognition import recognise
from jdl._graph.tracing import Snapshot
from jdl.inference._predictor import compile_plan
from jdl.inference._weights import WeightCache


def plain_jax(model: Callable[[jax.Array], Any], x: jax.Array) -> functools.partial:
    """A jitted function for inputs like x, with batch norm folded as any careful port would have it."""
    snapshot, weights = Snapshot(model), WeightCache()
    plan, structure = snapshot.trace(jax.ShapeDtypeStruct(x.shape, x.dtype))

    def lower(node: Node) -> Node:
        if not isinstance(node.op, Conv):
            return node
        return Node(functools.partial(_convolve, node.op), (*weights.folded(node.op), *node.inputs), node.outputs)

    plan = fold_batch_norm(recognise(plan))
    return compile_plan(plan.with_nodes([lower(node) for node in plan.nodes]), structure, snapshot)


def _convolve(conv: Conv, kernel: jax.Array, bias: jax.Array, x: jax.Array) -> jax.Array:
    y = conv_xla.convolve(x, kernel, conv.geometry, conv.precision)
    return ops.activate(y + bias[None, None, None], conv.activation)
