"""Rewrites that let the CPU kernels multiply in fewer bits. Maps stay in float32 between the layers."""

import dataclasses

import numpy as np

from jdl._backend.dtypes import is_above_default
from jdl._backend.rounding import integer_kernel
from jdl._graph.nodes import Conv, Quantize
from jdl._graph.plan import Node, Plan


def fuse_rounding(plan: Plan) -> Plan:
    """Lets each convolution round its own input, and gives it its kernel as int8 if that is rounded too."""
    roundings = {node.outputs[0]: node for node in plan.nodes if isinstance(node.op, Quantize)}

    def fused(node: Node) -> list[Node] | None:
        conv = node.op
        if not isinstance(conv, Conv) or node.inputs[0] not in roundings or conv.geometry.groups > 1:
            return None
        rounding, [x], _ = roundings[node.inputs[0]]
        assert isinstance(rounding, Quantize)
        if rounding.why_not_native(x) or conv.why_not_native(x):
            return None
        conv = dataclasses.replace(conv, rounding=rounding)
        if rounding.fits_a_byte and not conv.has_integers and (integers := integer_kernel(conv.kernel)):
            conv = dataclasses.replace(conv, kernel=integers.values, scale=conv.scale * integers.scales)
        return [Node(conv, (x, *node.inputs[1:]), node.outputs)]

    return plan.rewritten(fused)


def allow_sixteen_bits(plan: Plan, dtype: np.dtype | None) -> Plan:
    """In bfloat16, and by default in a quantised model, permits errors of bfloat16's size at the default precision."""
    convs = {node.outputs: node.op for node in plan.nodes if isinstance(node.op, Conv)}
    if not (any(conv.has_integers for conv in convs.values()) if dtype is None else dtype.name == "bfloat16"):
        return plan
    ops = {y: dataclasses.replace(conv, sixteen_bits=not is_above_default(conv.precision)) for y, conv in convs.items()}
    return plan.with_nodes([node._replace(op=ops.get(node.outputs, node.op)) for node in plan.nodes])
