"""Finds the fused ops among a traced model's equations, in whatever layout the model has."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jdl._backend import dispatch
from jdl._graph.flattening import Flattener
from jdl._graph.matching import Answer, Match, MatchSite, Wiring
from jdl._graph.nodes import OPS
from jdl._graph.op import Op
from jdl._graph.plan import ARITHMETIC, NHWC, Node, Opaque, Order, Plan, Value, permuted
from jdl_kernels import cpu

_ON_MAPS = [op for op in OPS if op.on_maps]


def recognise(plan: Plan) -> Plan:
    """Replaces the last equation of each pattern on maps with its op, and drops the equations that are then dead."""
    orders: dict[Value, Order] = {}
    wiring = Wiring(plan.makers(), plan.uses(), orders)
    result = _Transposer()
    for node in plan.nodes:
        if not isinstance(node.op, Opaque) or [len(value.shape) for value in node.outputs] != [4]:
            result.nodes.append(node)
            continue
        site = MatchSite(node.op, node.inputs, node.outputs[0], wiring)
        answer = _match(site, _ON_MAPS)
        is_by_constant = site.op.name in ARITHMETIC and any(value.constant is not None for value in site.inputs)
        if not isinstance(answer, Match) and is_by_constant and _is_of_floats(site):
            # It stays an equation, but moves to NHWC, where it may be folded into a convolution as batch norm.
            answer = Match(dataclasses.replace(site.op, reason=answer), site.inputs, site.order)
        if isinstance(answer, Match):
            result.add(answer, site.output)
        else:
            result.keep(node._replace(op=dataclasses.replace(node.op, reason=answer)))
        if order := _layout(site, answer):
            orders[site.output] = order
    return plan.with_nodes(result.nodes).without_dead_nodes()


def recognise_arrays(plan: Plan, ops: Sequence[type[Op]]) -> Plan:
    """Does the same for these ops on arrays of any rank that the CPU kernels can hold. Nothing is transposed."""
    wiring = Wiring(plan.makers(), plan.uses(), {})

    def recognised(node: Node) -> list[Node] | None:
        if isinstance(node.op, Opaque) and len(node.outputs) == 1:
            answer = _match(MatchSite(node.op, node.inputs, node.outputs[0], wiring), ops)
            if isinstance(answer, Match) and all(map(_is_native_array, (*answer.inputs, *node.outputs))):
                return [Node(answer.op, answer.inputs, node.outputs)]
        return None

    with dispatch.plain_convolutions(True):  # `trace` does so too, and a marked call is known by jit's cached trace.
        return plan.rewritten(recognised)


def _is_native_array(value: Value) -> bool:
    is_fixed = all(isinstance(size, int) for size in value.shape)
    return is_fixed and value.dtype == jnp.float32 and sum(size > 1 for size in value.shape) < cpu.MAX_AXES


def _is_of_floats(site: MatchSite) -> bool:
    is_empty = any(0 in value.shape for value in (site.output, *site.inputs))
    return jnp.issubdtype(site.output.dtype, jnp.floating) and not is_empty


def _match(site: MatchSite, ops: Sequence[type[Op]]) -> Answer:
    answers = [answer for op in ops if (answer := op.match(site))] if _is_of_floats(site) else []
    for answer in answers:
        if isinstance(answer, Match) and all(value.dtype == site.output.dtype for value in answer.inputs):
            return answer
    return next((answer if isinstance(answer, str) else "it changes the dtype" for answer in answers), None)


def _layout(site: MatchSite, answer: Answer) -> Order | None:
    """Returns the layout of a site's output. It is known from a convolution until a reshape or a matrix product."""
    inputs = answer.inputs if isinstance(answer, Match) else site.inputs
    known = any(value in site.wiring.orders for value in inputs)
    if isinstance(answer, Match):
        return answer.output_order or (answer.order if known else None)
    if not known or site.op.name in ("reshape", "dot_general"):
        return None
    return tuple(map(site.params["permutation"].index, site.order)) if site.op.name == "transpose" else site.order


class _Transposer(Flattener):
    """Puts transposes around each op, and skips those that undo each other."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[Value, tuple[Value, Order]] = {}  # value = source.transpose(axes)
        self._copies: dict[tuple[Value, Order], Value] = {}

    def keep(self, node: Node) -> None:
        if isinstance(node.op, Opaque) and node.op.name == "transpose":
            self._sources[node.outputs[0]] = node.inputs[0], node.op.equation.params["permutation"]
        self.nodes.append(node)

    def add(self, match: Match, output: Value) -> None:
        inputs = tuple(self._transposed(value, match.order) if value.shape else value for value in match.inputs)
        order = match.output_order or match.order
        moved = output if order == NHWC else Value(permuted(output.shape, order), output.dtype)
        self.nodes.append(Node(match.op, inputs, (moved,)))
        if moved is not output:
            self._transpose(moved, tuple(map(order.index, NHWC)))
            self.keep(self.nodes.pop()._replace(outputs=(output,)))

    def _transposed(self, value: Value, axes: Order) -> Value:
        while value in self._sources:
            value, earlier = self._sources[value]
            axes = permuted(earlier, axes)
        if axes == NHWC:
            return value
        if (value, axes) not in self._copies:
            self._copies[value, axes] = self._transpose(value, axes)
        return self._copies[value, axes]

    def _transpose(self, value: Value, axes: Order) -> Value:
        return self.call(functools.partial(jax.lax.transpose, permutation=axes), [value])[0]
