"""The last rewrites, which decide what runs each node."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jdl._backend.dtypes import is_above_default
from jdl._backend.stand_in import unless_exported
from jdl._graph.operations import Activate, Add, Concat, Conv, MaxPool, Opaque, Reorg, SliceChannels, Upsample
from jdl._graph.plan import Node, Plan, Value, run_nodes
from jdl.inference._weights import WeightCache, derived
from jdl_kernels import cpu

# Each argument of a call costs microseconds, so the weights of small layers travel together. In floats:
_MOST_BUNDLED = 1 << 15


def compute_in(plan: Plan, dtype: Any) -> Plan:
    """Runs the recognised nodes in `dtype`. Opaque nodes and the results keep the dtypes that they were traced in."""
    nodes: list[Node] = []
    forms: dict[Value, dict[Any, Value]] = {}  # each traced value, in the dtypes that it exists in so far

    def read(value: Value, wanted: Any) -> Value:
        known = forms.setdefault(value, {value.dtype: value})
        if wanted not in known:
            source, known[wanted] = next(iter(known.values())), Value(value.shape, wanted)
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
    return Plan(plan.input, tuple(nodes), results)


def lower_reorgs(plan: Plan, implementation: str | None) -> Plan:
    """Reorg has no CPU kernel, so under "native" it stays with XLA."""
    named = "xla" if implementation == "native" else implementation
    return plan.with_nodes(
        [
            node._replace(op=functools.partial(node.op, implementation=named)) if isinstance(node.op, Reorg) else node
            for node in plan.nodes
        ]
    )


def lower_convolutions(plan: Plan, implementation: str | None, weights: WeightCache) -> Plan:
    """Turns each convolution that is left into a call of `conv2d` on folded weights."""

    def lower(node: Node) -> Node:
        if not isinstance(node.op, Conv):
            return node
        apply = functools.partial(node.op.apply, implementation)
        return Node(apply, (*weights.folded(node.op, node.inputs[0].dtype), *node.inputs), node.outputs)

    return plan.with_nodes([lower(node) for node in plan.nodes])


def lower_to_programs(plan: Plan, weights: WeightCache, required: bool) -> Plan:
    """Gathers the nodes that have CPU kernels into as few calls as their order allows.

    Unless the kernels are `required`, XLA stands in for them under `jax.export`.
    """
    stages: list[tuple[list[Node], list[Node]]] = []  # nodes for XLA, then nodes for one program
    ready_at: dict[Value, int] = {}  # 2 * stage for XLA's results, and one more for the program's
    last_program = 0
    for node in plan.nodes:
        native = _has_kernel(node)
        # Convolutions keep their order, or every branch's maps would be alive at once.
        earliest = max([ready_at.get(value, 0) for value in node.inputs] + [last_program if native else 0])
        turn = earliest + (earliest % 2 != native)
        stages += [([], [])] * (turn // 2 == len(stages))
        stages[turn // 2][native].append(node)
        ready_at |= dict.fromkeys(node.outputs, turn)
        last_program = turn if native else last_program

    nodes, uses = [], plan.uses()
    for others, run in stages:
        nodes += others
        if any(isinstance(node.op, Conv | MaxPool) for node in run):
            inside = Plan(plan.input, tuple(run), ()).uses()
            outputs = [value for node in run for value in node.outputs if uses[value] > inside[value]]
            program = _program(run, outputs, weights)
            stand_in = functools.partial(_on_xla, run, program)
            with_stand_in = program._replace(op=functools.partial(unless_exported, program.op, stand_in))
            nodes.append(program if required else with_stand_in)
        else:
            nodes += run  # XLA does better to fuse these with their neighbours
    return plan.with_nodes(nodes)


def _on_xla(nodes: Sequence[Node], program: Node, *arrays: Any) -> list[Any]:
    return run_nodes(nodes, dict(zip(program.inputs, arrays, strict=True)), program.outputs)


def _has_kernel(node: Node) -> bool:
    op = node.op
    if not isinstance(op, Conv | Activate | Add | MaxPool | Upsample | Concat | SliceChannels):
        return False
    x = node.inputs[0]
    if x.dtype != np.float32:
        return False
    if isinstance(op, Conv):
        return cpu.why_unsupported(x.shape, op.kernel.shape, x.dtype, op.geometry) is None
    if isinstance(op, MaxPool):
        return cpu.why_unsupported(x.shape, op.window, x.dtype, op.geometry) is None
    return not isinstance(op, Activate) or op.name in cpu.ACTIVATIONS


def _program(nodes: Sequence[Node], outputs: Sequence[Value], weights: WeightCache) -> Node:
    program, arguments, sources = cpu.Program(), [], []
    bundle, bundled = program.bundle(), [np.zeros(cpu.CACHE_LINE, np.float32)]
    tensors: dict[Value, cpu.Tensor] = {}
    for op, inputs, [output] in nodes:
        for value in inputs:
            if value not in tensors:
                tensors[value] = program.input(value.shape)
                arguments.append(value)
        x, *rest = (tensors[value] for value in inputs)
        match op:
            case Conv():
                direct = is_above_default(op.precision)
                layer = cpu.convolution_layer(
                    x.shape, op.kernel.shape, op.geometry, op.activation, pooled=op.pooled, packed=True, direct=direct
                )
                packed, place = weights.packed(op, layer), None
                [size] = packed.shape
                if size > _MOST_BUNDLED:
                    arguments.append(packed)
                else:
                    sources.append(packed)
                    place = bundle._replace(offset=sum(map(len, bundled)))
                    bundled.append(np.pad(np.asarray(packed.constant), (0, -size % cpu.CACHE_LINE)))
                tensors[output] = program.conv(layer, x, size, rest[0] if rest else None, place)
            case Activate():
                tensors[output] = program.elementwise(x, op.name)
            case Add():
                tensors[output] = program.elementwise(x, residual=rest[0])
            case MaxPool():
                tensors[output] = program.max_pool(x, op.window, op.geometry)
            case Upsample():
                tensors[output] = program.upsample(x, op.factors)
            case Concat():
                tensors[output] = program.concat([x, *rest])
            case SliceChannels():
                tensors[output] = x.slice_channels(op.first, op.end)
    run = program.finish([tensors[value] for value in outputs])
    return Node(run, (derived(np.concatenate(bundled), sources), *arguments), tuple(outputs))
