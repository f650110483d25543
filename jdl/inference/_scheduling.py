"""Decides which nodes of a plan share a call of the CPU kernels."""

import collections
from typing import NamedTuple

from jdl._graph.nodes import Activate, Add
from jdl._graph.nodes.equations import POOLS, VIEWS
from jdl._graph.op import Op
from jdl._graph.plan import Node, Opaque, Plan, Value

# A native call takes a pass over memory for each equation of a formula, and XLA one for all of them.
_MAX_FORMULA = 6


class Group(NamedTuple):
    """Consecutive nodes. If `native` they share one call of the CPU kernels; otherwise each runs on its own."""

    nodes: list[Node]
    native: bool


def schedule(plan: Plan, implementation: str) -> list[Group]:
    """Gathers the nodes that have CPU kernels into as few calls as their order allows."""
    results = _native_results(plan) if implementation == "native" else set()
    turns: dict[int, list[Node]] = collections.defaultdict(list)  # Even turns run on XLA, and odd ones natively.
    ready_at: dict[Value, int] = {}
    last_call = 0
    for node in plan.nodes:
        native = not results.isdisjoint(node.outputs)
        # Convolutions keep their order, or every branch's maps would be alive at once.
        earliest = max([ready_at.get(value, 0) for value in node.inputs] + [last_call if native else 0])
        turn = earliest + (earliest % 2 != native)
        turns[turn].append(node)
        ready_at |= dict.fromkeys(node.outputs, turn)
        last_call = turn if native and _is_worth_a_call(node) else last_call
    return [Group(nodes, turn % 2 == 1 and any(map(_is_worth_a_call, nodes))) for turn, nodes in sorted(turns.items())]


def has_kernel(node: Node) -> bool:
    return isinstance(node.op, Op) and not node.op.why_not_native(node.inputs[0])


def _is_worth_a_call(node: Node) -> bool:
    return isinstance(node.op, Op) and node.op.is_worth_a_call(node)


def _native_results(plan: Plan) -> set[Value]:
    """Returns the outputs of the nodes that have a kernel, less those that XLA does better."""
    results = {node.outputs[0] for node in plan.nodes if has_kernel(node)}
    for formula in _formulas(plan):
        if len(formula) > _MAX_FORMULA or not formula <= results:
            results -= formula
    needed = set(plan.outputs)
    for node in reversed(plan.nodes):
        if isinstance(node.op, Opaque) and node.op.name in (*VIEWS, *POOLS) and node.outputs[0] not in needed:
            results.discard(node.outputs[0])  # Only XLA reads it, and XLA fuses it with its reader.
        if not results.isdisjoint(node.outputs):
            needed.update(node.inputs)
    return results


def _formulas(plan: Plan) -> list[set[Value]]:
    """Returns the outputs of each connected set of equations that keep their input's shape, as elementwise ones do."""
    formulas: dict[Value, set[Value]] = {}
    for node in plan.nodes:
        if len(node.outputs) != 1 or not _can_join_a_formula(node):
            continue
        if sources := [value for value in node.inputs if value.shape == node.outputs[0].shape]:
            formula = set(node.outputs).union(*(formulas.get(value, ()) for value in sources))
            formulas |= dict.fromkeys(formula, formula)
    return list({id(formula): formula for formula in formulas.values()}.values())


def _can_join_a_formula(node: Node) -> bool:
    if isinstance(node.op, Activate | Add):  # On a map these are layers, which stay beside their convolutions.
        return len(node.outputs[0].shape) != 4 or not has_kernel(node)
    return isinstance(node.op, Opaque) and node.op.name not in ("transpose", "dot_general")
