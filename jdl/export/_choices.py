"""Runs a model with the choices that ONNX Runtime made in each top-k and argmax.

Among nearly equal values the two may choose differently, and their outputs then differ by far more than rounding.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend import dispatch
from jdl._graph.plan import Node, Opaque
from jdl._graph.tracing import Snapshot

OPERATORS = ("TopK", "ArgMax", "ArgMin")
_EQUATIONS = ("top_k", "argmax", "argmin")

Pair = tuple[np.ndarray, np.ndarray]  # the values at the given indices, and those at the model's own


def run_with_choices(
    snapshot: Snapshot, x: np.ndarray, choices: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], list[Pair]] | None:
    """Returns the outputs, and a pair for each choice. None means that the model makes other choices than these."""
    with dispatch.plain_convolutions(True):
        plan = snapshot.flatten(jax.ShapeDtypeStruct(x.shape, x.dtype))
    choosing = [node for node in plan.nodes if isinstance(node.op, Opaque) and node.op.name in _EQUATIONS]
    if [node.outputs[-1].shape for node in choosing] != [each.shape for each in choices]:
        return None
    given = {node.outputs: indices for node, indices in zip(choosing, choices, strict=True)}
    constants = plan.constants()

    @jax.jit
    def run(x: jax.Array, weights: list[jax.Array]) -> tuple[list[jax.Array], list[tuple[jax.Array, jax.Array]]]:
        pairs: list[tuple[jax.Array, jax.Array]] = []
        nodes = [
            node._replace(op=functools.partial(_choose, node, given[node.outputs], pairs))
            if node.outputs in given
            else node
            for node in plan.nodes
        ]
        return plan.with_nodes(nodes).run(x, dict(zip(constants, weights, strict=True))), pairs

    return jax.device_get(run(x, [value.constant for value in constants]))


def _choose(node: Node, given: np.ndarray, pairs: list[tuple[jax.Array, jax.Array]], x: jax.Array) -> list[jax.Array]:
    assert isinstance(node.op, Opaque)
    params = node.op.equation.params
    own = node.op(x)[-1]
    indices = jnp.asarray(given, own.dtype)
    if node.op.name == "top_k":
        chosen, best = (jnp.take_along_axis(x, each, params.get("axis", -1)) for each in (indices, own))
        pairs.append((chosen, best))
        return [chosen, indices]
    [axis] = params["axes"]
    chosen, best = (jnp.take_along_axis(x, jnp.expand_dims(each, axis), axis) for each in (indices, own))
    pairs.append((chosen, best))
    return [indices]
