"""The last rewrites, which decide what runs each node."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.stand_in import unless_exported
from jdl._graph.native_call import NativeCall
from jdl._graph.op import Op
from jdl._graph.plan import Node, Opaque, Plan, Value, run_nodes
from jdl._graph.weights import WeightCache


def compute_in(plan: Plan, dtype: np.dtype) -> Plan:
    """Runs the recognised nodes in `dtype`. Opaque nodes and the results keep the dtypes that they were traced in."""
    nodes: list[Node] = []
    forms: dict[Value, dict[np.dtype, Value]] = {}  # each traced value, in the dtypes that it exists in so far

    def read(value: Value, wanted: np.dtype) -> Value:
        known = forms.setdefault(value, {value.dtype: value})
        if wanted not in known:
            source = next(iter(known.values()))
            known[wanted] = Value(value.shape, wanted)
            nodes.append(Node(functools.partial(jnp.asarray, dtype=wanted), (source,), (known[wanted],)))
        return known[wanted]

    for op, inputs, outputs in plan.nodes:
        if isinstance(op, Opaque):
            node = Node(op, tuple(read(value, value.dtype) for value in inputs), outputs)
        else:
            node = Node(op, tuple(read(value, dtype) for value in inputs), (Value(outputs[0].shape, dtype),))
            forms[outputs[0]] = {dtype: node.outputs[0]}
        nodes.append(node)
    results = tuple(read(value, value.dtype) for value in plan.outputs)
    return plan._replace(nodes=tuple(nodes), outputs=results)


class Group(NamedTuple):
    """Consecutive nodes. If `native` they share one call of the CPU kernels; otherwise each runs on its own."""

    nodes: list[Node]
    native: bool


def schedule(plan: Plan, implementation: str) -> list[Group]:
    """Gathers the nodes that have CPU kernels into as few calls as their order allows."""
    turns: dict[int, list[Node]] = collections.defaultdict(list)  # XLA has the even turns, and the kernels the odd
    ready_at: dict[Value, int] = {}
    last_call = 0
    for node in plan.nodes:
        native = implementation == "native" and isinstance(node.op, Op) and not node.op.why_not_native(node.inputs[0])
        # Convolutions keep their order, or every branch's maps would be alive at once.
        earliest = max([ready_at.get(value, 0) for value in node.inputs] + [last_call if native else 0])
        turn = earliest + (earliest % 2 != native)
        turns[turn].append(node)
        ready_at |= dict.fromkeys(node.outputs, turn)
        last_call = turn if native and _is_worth_a_call(node) else last_call
    return [Group(nodes, turn % 2 == 1 and any(map(_is_worth_a_call, nodes))) for turn, nodes in sorted(turns.items())]


def _is_worth_a_call(node: Node) -> bool:
    return isinstance(node.op, Op) and node.op.worth_a_call


def lower(plan: Plan, implementation: str, named: str | None, weights: WeightCache) -> Plan:
    """Replaces each native group with one call.

    `named` is the implementation that the caller asked for. If it is None, XLA stands in under `jax.export`.
    """
    nodes = []
    uses = plan.uses()
    for group in schedule(plan, implementation):
        if not group.native:
            nodes += [lower_alone(node, named, weights) for node in group.nodes]
            continue
        call = NativeCall(weights)
        for op, inputs, [output] in group.nodes:
            assert isinstance(op, Op)
            call.tensors[output] = op.lower(call, *map(call.read, inputs))
        inside = collections.Counter(value for node in group.nodes for value in node.inputs)
        program = call.node([value for node in group.nodes for value in node.outputs if uses[value] > inside[value]])
        if not named:
            stand_in = functools.partial(_on_xla, group.nodes, program)
            program = program._replace(op=functools.partial(unless_exported, program.op, stand_in))
        nodes.append(program)
    return plan.with_nodes(nodes)


def lower_alone(node: Node, named: str | None, weights: WeightCache) -> Node:
    return node.op.lower_alone(node, named, weights) if isinstance(node.op, Op) else node


def _on_xla(nodes: Sequence[Node], program: Node, *arrays: jax.Array) -> list[jax.Array]:
    return run_nodes(nodes, dict(zip(program.inputs, arrays, strict=True)), program.outputs)
