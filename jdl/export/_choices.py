"""Runs a model with the choices that ONNX Runtime made in each top-k, argmax and rounding.

Among nearly equal values the two may choose differently, and their outputs then differ widely.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend import dispatch
from jdl._graph.nodes import Conv, Quantize
from jdl._graph.plan import Node, Opaque, Plan, Value
from jdl._graph.tracing import Snapshot, trace
from jdl._graph.weights import WeightCache
from jdl.export._integers import fits_a_byte

CHOOSING_OPERATORS = ("TopK", "ArgMax", "ArgMin")
_EQUATIONS = ("top_k", "argmax", "argmin")

Pair = tuple[np.ndarray, np.ndarray]  # the values at the given indices, and those at the model's own


def run_with_choices(
    snapshot: Snapshot, x: np.ndarray, choices: Sequence[np.ndarray], levels: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], list[Pair], float] | None:
    """Returns the outputs, a pair for each choice, and how far any value was from rounding to its given level.

    `levels` are the results of QuantizeLinear. None means that the model makes other choices than these.
    """
    with dispatch.plain_convolutions(True):
        plan = _with_roundings(snapshot, x) if levels else snapshot.flatten(jax.ShapeDtypeStruct(x.shape, x.dtype))
    choosing = [node for node in plan.nodes if isinstance(node.op, Opaque) and node.op.name in _EQUATIONS]
    rounding = [node for node in plan.nodes if fits_a_byte(node)]
    levels = [each.transpose(0, 2, 3, 1) if each.ndim == 4 else each for each in levels]
    if [math.prod(node.outputs[-1].shape) for node in choosing + rounding] != [a.size for a in (*choices, *levels)]:
        return None
    constants = plan.constants()

    @jax.jit
    def run(
        x: jax.Array, weights: list[jax.Array], levels: list[jax.Array]
    ) -> tuple[list[jax.Array], object, list[jax.Array]]:
        pairs: list[tuple[jax.Array, jax.Array]] = []
        misses: list[jax.Array] = []
        ops: dict[tuple[Value, ...], Callable[..., jax.Array | Sequence[jax.Array]]] = {}
        for node, indices in zip(choosing, choices, strict=True):
            ops[node.outputs] = functools.partial(_choose, node, indices, pairs)
        for node, integers in zip(rounding, levels, strict=True):
            ops[node.outputs] = functools.partial(_round, node, integers, misses)
        nodes = [node._replace(op=ops.get(node.outputs, node.op)) for node in plan.nodes]
        return plan.with_nodes(nodes).run(x, dict(zip(constants, weights, strict=True))), pairs, misses

    outputs, pairs, misses = jax.device_get(run(x, [value.constant for value in constants], levels))
    return outputs, pairs, float(np.max(misses, initial=0))


def _with_roundings(snapshot: Snapshot, x: np.ndarray) -> Plan:
    """The plan as it was exported, with its kernels as constants that jit can take as arguments."""
    plan = trace(snapshot, x.shape)
    weights = WeightCache()
    nodes = [node.op.lower_alone(node, None, weights) if isinstance(node.op, Conv) else node for node in plan.nodes]
    return plan.with_nodes(nodes)


def _round(node: Node, given: jax.Array, misses: list[jax.Array], x: jax.Array) -> jax.Array:
    """A miss is a share of the whole range."""
    op = node.op
    assert isinstance(op, Quantize)
    multiples = given.astype(x.dtype) + op.low
    misses.append((abs(jnp.clip(x / op.scale, op.low, op.high) - multiples).max() - 0.5) / 255)
    return multiples * op.scale


def _choose(node: Node, given: np.ndarray, pairs: list[tuple[jax.Array, jax.Array]], x: jax.Array) -> list[jax.Array]:
    assert isinstance(node.op, Opaque)
    params = node.op.equation.params
    own = node.op(x)[-1]
    indices = jnp.asarray(given, own.dtype).reshape(own.shape)  # An imported model has one more axis, for its runs.
    if node.op.name == "top_k":
        chosen, best = (jnp.take_along_axis(x, each, params.get("axis", -1)) for each in (indices, own))
        pairs.append((chosen, best))
        return [chosen, indices]
    [axis] = params["axes"]
    chosen, best = (jnp.take_along_axis(x, jnp.expand_dims(each, axis), axis) for each in (indices, own))
    pairs.append((chosen, best))
    return [indices]
