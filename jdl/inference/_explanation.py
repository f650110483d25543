"""Writes the text of `Predictor.explain`."""

import jax

from jdl._backend import conv_primitive, reorg_primitive
from jdl._backend.equations import nested
from jdl._backend.marks import mark_of
from jdl._graph.nodes import Conv
from jdl._graph.op import Op
from jdl._graph.plan import ARITHMETIC, Node, Opaque, Plan, Value
from jdl._graph.weights import WeightCache
from jdl.inference._lowering import lower_alone
from jdl.inference._scheduling import has_kernel, schedule

_ALONE = "there is no convolution or pool beside it to share a call with"


def explain(plan: Plan, implementation: str, named: str | None, weights: WeightCache) -> str:
    """Describes what `lower` would make of the same arguments."""
    lines = []
    calls = 0
    left = 0
    heading = None
    convolved = {node.outputs[0] for node in plan.nodes if isinstance(node.op, Conv)}
    for group in schedule(plan, implementation):
        for node in group.nodes:
            runner = "native" if group.native else _runner(lower_alone(node, named, weights))
            starts_call = runner == "native" and (not group.native or node is group.nodes[0])
            calls += starts_call
            left += runner == "XLA"
            if starts_call or runner != heading:
                lines.append(f"native call {calls}:" if starts_call else f"{runner}:")
            heading = runner
            reason = "" if group.native or runner == "Pallas" else f": {_reason(node, implementation, convolved)}"
            if group.native and isinstance(node.op, Opaque) and node.op.reason:
                reason = f": not fused, since {node.op.reason}"
            lines.append(f"  {_label(node)} -> {', '.join(str(list(y.shape)) for y in node.outputs)}{reason}")
    return "\n".join([f"Native calls: {calls}. Ops left to XLA: {left}.", *lines])


def _runner(node: Node) -> str:
    """Returns what runs a node outside a shared call. The layer picks its own kernel, which only a trace shows."""
    if isinstance(node.op, Opaque):
        equations = [node.op.equation]
    else:
        equations = jax.make_jaxpr(node.op)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in node.inputs)).eqns
    for equation in nested(equations):
        if equation.primitive is conv_primitive.conv_p and equation.params["call"].implementation == "native":
            return "native"
        if equation.primitive in (conv_primitive.conv_p, reorg_primitive.reorg_p):
            return "Pallas"
    return "XLA"


def _label(node: Node) -> str:
    if isinstance(node.op, Opaque):
        return mark_of(node.op.equation) or node.op.name
    residual = isinstance(node.op, Conv) and len(node.inputs) > 1
    return f"{node.op}{' + residual' * residual}" if isinstance(node.op, Op) else "convert"


def _reason(node: Node, implementation: str, convolved: set[Value]) -> str:
    if isinstance(node.op, Opaque):
        if node.op.reason:
            return node.op.reason
        scales = node.op.name in ARITHMETIC and any(x.constant is not None for x in node.inputs)
        if scales and convolved.intersection(node.inputs):
            return "a constant is folded only per channel, before any activation, and if nothing else reads the map"
        if implementation == "native" and has_kernel(node):
            return "XLA merges it with the ops beside it"
        return "it changes the layout" if node.op.name == "transpose" else "no fused op matches it"
    if not isinstance(node.op, Op):
        return "the predictor's dtype is not the model's"
    if implementation != "native":
        return f"the predictor's implementation is {implementation!r}"
    return node.op.why_not_native(node.inputs[0]) or _ALONE
