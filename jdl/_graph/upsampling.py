"""Moves a 1x1 convolution ahead of the upsample that feeds it, as in the neck of most YOLOs."""

import collections
import dataclasses

import numpy as np

from jdl._graph.nodes import Activate, Concat, Conv, Upsample
from jdl._graph.plan import Node, Plan, Value
from jdl_kernels import cpu

_MIN_CHANNELS = 64  # With fewer upsampled channels, the products saved do not pay for two more passes over the result.


def convolve_before_upsampling(plan: Plan) -> Plan:
    """Rewrites conv(concat(upsample(a), b)) as upsample(conv(a)) + conv(b), which multiplies fewer pixels of a."""
    makers = plan.makers()
    uses = plan.uses()
    reads = collections.Counter(node.inputs[0] for node in plan.nodes if _is_pointwise(node))

    def moved(node: Node) -> list[Node] | None:
        concat = makers.get(node.inputs[0]) if _is_pointwise(node) else None
        if not concat or not isinstance(concat.op, Concat) or len(concat.inputs) != 2:
            return None
        for at, part in enumerate(concat.inputs):
            is_upsampled = part in makers and isinstance(makers[part].op, Upsample) and uses[part] == 1
            if is_upsampled and part.shape[3] >= _MIN_CHANNELS and reads[node.inputs[0]] == uses[node.inputs[0]]:
                return _split(node, concat, makers[part], at)
        return None

    return plan.rewritten(moved)


def _is_pointwise(node: Node) -> bool:
    conv = node.op
    if not isinstance(conv, Conv) or len(node.inputs) > 1 or conv.pooled or conv.rounding:
        return False
    return (conv.kernel.shape[:2], conv.geometry, node.outputs[0].dtype) == ((1, 1), cpu.POINTWISE, np.float32)


def _split(node: Node, concat: Node, upsample: Node, at: int) -> list[Node]:
    """`at` is the upsampled map's place in the concat."""
    conv, _, [y] = node
    assert isinstance(conv, Conv)
    kernels = np.split(conv.kernel, [concat.inputs[0].shape[3]], 2)
    of_coarse = dataclasses.replace(conv, kernel=kernels[at], bias=np.zeros_like(conv.bias), activation="linear")
    of_fine = dataclasses.replace(conv, kernel=kernels[1 - at], activation="linear")
    coarse = Value((*upsample.inputs[0].shape[:3], y.shape[3]), y.dtype)
    upsampled, total = (Value(y.shape, y.dtype) for _ in range(2))
    return [
        Node(of_coarse, upsample.inputs, (coarse,)),
        Node(upsample.op, (coarse,), (upsampled,)),
        Node(of_fine, (concat.inputs[1 - at], upsampled), (total,)),
        Node(Activate(conv.activation), (total,), (y,)),
    ]
