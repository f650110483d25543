"""Rewrites that let the CPU kernels multiply in fewer bits. Maps stay in float32 between the layers."""

import dataclasses

from jdl._backend.dtypes import is_above_default
from jdl._backend.rounding import integer_kernel
from jdl._graph.nodes import Conv, Quantize
from jdl._graph.plan import Node, Plan


def fuse_rounding(plan: Plan) -> Plan:
    """Lets each convolution round its own input, and gives it its kernel as int8 if that is rounded too."""
    roundings = {node.outputs[0]: node for node in plan.nodes if isinstance(node.op, Quantize)}

    def fused(node: Node) -> Node:
        conv = node.op
        if not isinstance(conv, Conv) or node.inputs[0] not in roundings or conv.geometry.groups > 1:
            return node
        rounding, [x], _ = roundings[node.inputs[0]]
        assert isinstance(rounding, Quantize)
        if rounding.why_not_native(x) or conv.why_not_native(x):
            return node
        conv = dataclasses.replace(conv, rounding=rounding)
        if rounding.fits_a_byte and not conv.has_integers and (integers := integer_kernel(conv.kernel)):
            conv = dataclasses.replace(conv, kernel=integers.values, scale=conv.scale * integers.scales)
        return Node(conv, (x, *node.inputs[1:]), node.outputs)

    return plan.with_nodes([*map(fused, plan.nodes)]).without_dead_nodes() if roundings else plan


def has_integers(plan: Plan) -> bool:
    return any(isinstance(node.op, Conv) and node.op.has_integers for node in plan.nodes)


def allow_sixteen_bits(plan: Plan) -> Plan:
    """Permits errors of bfloat16's size in each convolution that does not ask for more than the default precision."""
    return plan.with_nodes(
        [
            node._replace(op=dataclasses.replace(node.op, sixteen_bits=True))
            if isinstance(node.op, Conv) and not is_above_default(node.op.precision)
            else node
            for node in plan.nodes
        ]
    )
