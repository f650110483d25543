"""The last rewrites, which decide what runs each node."""

import collections
import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.stand_in import Function, unless_exported
from jdl._graph.focus import fold_focus
from jdl._graph.fusion import fuse_arrays
from jdl._graph.native_call import NativeCall
from jdl._graph.nodes import Conv
from jdl._graph.nodes.equations import RESHAPES
from jdl._graph.op import Op
from jdl._graph.plan import Node, Opaque, Plan, Value, run_nodes
from jdl._graph.precision import allow_sixteen_bits, fuse_rounding
from jdl._graph.upsampling import convolve_before_upsampling
from jdl._graph.weights import WeightCache
from jdl.inference._scheduling import schedule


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
        elif all(value.dtype == dtype for value in outputs):
            node = Node(op, tuple(read(value, dtype) for value in inputs), outputs)
        else:
            node = Node(op, tuple(read(value, dtype) for value in inputs), (Value(outputs[0].shape, dtype),))
            forms[outputs[0]] = {dtype: node.outputs[0]}
        nodes.append(node)
    results = tuple(read(value, value.dtype) for value in plan.outputs)
    return plan._replace(nodes=tuple(nodes), outputs=results)


def for_cpu_kernels(plan: Plan, dtype: np.dtype | None) -> Plan:
    """Applies the rewrites that only the CPU kernels gain by. `dtype` is the precision that the user asked for."""
    return fuse_arrays(allow_sixteen_bits(convolve_before_upsampling(fold_focus(fuse_rounding(plan))), dtype))


def lower(plan: Plan, implementation: str, named: str | None, weights: WeightCache) -> Plan:
    """Replaces each native group with one call.

    `named` is the implementation that the caller asked for. If it is None, XLA stands in under `jax.export`.
    """
    nodes = []
    uses = plan.uses()
    model_bytes = sum(4 * node.op.kernel.size for node in plan.nodes if isinstance(node.op, Conv))
    for group in schedule(plan, implementation):
        if not group.native:
            nodes += [lower_alone(node, named, weights) for node in group.nodes]
            continue
        inside = collections.Counter(value for node in group.nodes for value in node.inputs)
        outputs = [value for node in group.nodes for value in node.outputs if uses[value] > inside[value]]
        program = _native_call(group.nodes, outputs, weights, model_bytes)
        if not named:
            stand_in = functools.partial(_on_xla, group.nodes, program)
            program = program._replace(op=functools.partial(unless_exported, cast(Function, program.op), stand_in))
        nodes.append(program)
    return plan.with_nodes(nodes)


def _native_call(nodes: Sequence[Node], outputs: Sequence[Value], weights: WeightCache, model_bytes: int) -> Node:
    in_order = set(outputs)
    for node in reversed(nodes):
        if isinstance(node.op, Opaque) and node.op.name in RESHAPES and node.outputs[0] in in_order:
            in_order.update(node.inputs)
    call = NativeCall(weights, in_order, model_bytes)
    for node in nodes:
        assert isinstance(node.op, Op)
        call.views[node.outputs[0]] = node.op.lower(call, node)
    return call.node(outputs)


def lower_alone(node: Node, named: str | None, weights: WeightCache) -> Node:
    return node.op.lower_alone(node, named, weights) if isinstance(node.op, Op) else node


def _on_xla(nodes: Sequence[Node], program: Node, *arguments: jax.Array) -> list[jax.Array]:
    constants = {value: value.constant for node in nodes for value in node.inputs if value.constant is not None}
    return run_nodes(nodes, constants | dict(zip(program.inputs, arguments, strict=True)), program.outputs)
