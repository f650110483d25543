"""A softmax over one axis of any array, which a native call runs as one step."""

import dataclasses

import jax
import numpy as np

from jdl._graph.arrays import is_native_array
from jdl._graph.matching import MatchSite, Wiring
from jdl._graph.native_call import NativeCall
from jdl._graph.plan import Node, Opaque, Plan, Value
from jdl_kernels import cpu


@dataclasses.dataclass(frozen=True)
class Softmax:
    axis: int

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.softmax(x, self.axis)

    def lower(self, call: NativeCall, x: cpu.Array) -> cpu.Array:
        order = sorted(range(len(x.shape)), key=lambda axis: axis == self.axis)
        return call.softmax(x.transposed(order)).transposed([order.index(axis) for axis in range(len(order))])

    def __str__(self) -> str:
        return f"softmax over axis {self.axis}"


def fuse_softmax(plan: Plan) -> Plan:
    """Replaces each exp(x - max(x)) / sum(exp(x - max(x))) with one node."""
    wiring = Wiring({value: node for node in plan.nodes for value in node.outputs}, plan.uses(), {})
    return plan.with_nodes([_fused(node, wiring) or node for node in plan.nodes]).without_dead_nodes()


def _fused(node: Node, wiring: Wiring) -> Node | None:
    if not isinstance(node.op, Opaque) or node.op.name != "div" or not is_native_array(node.outputs[0]):
        return None
    site = MatchSite(node.op, node.inputs, node.outputs[0], wiring)
    exponential = site.maker(site.inputs[0])
    shifted = exponential.before("sub") if exponential and exponential.op.name == "exp" else None
    if shifted is None or (x := shifted.inputs[0]).shape != site.output.shape:
        return None
    axis = _reduced_axis(site, "reduce_sum", site.inputs[0])
    if axis is None or axis != _reduced_axis(shifted, "reduce_max", x):
        return None
    return Node(Softmax(axis), (x,), node.outputs)


def _reduced_axis(site: MatchSite, primitive: str, x: Value) -> int | None:
    """If the site's second input is this reduction of x over one axis, with that axis kept, returns the axis."""
    kept = site.maker(site.inputs[1])
    if kept is None or kept.op.name != "broadcast_in_dim":
        return None
    reduction = kept.maker(kept.inputs[0])
    if reduction and reduction.op.name == "max":  # This is how JAX gives a maximum its initial value.
        initial, other = sorted(reduction.inputs, key=lambda value: value.constant is None)
        reduction = kept.maker(other) if np.all(initial.constant == -np.inf) else None
    if reduction is None or reduction.op.name != primitive or reduction.inputs[0] is not x:
        return None
    axes = reduction.params["axes"]
    others = tuple(axis for axis in range(len(x.shape)) if axis not in axes)
    return axes[0] if len(axes) == 1 and tuple(kept.params["broadcast_dimensions"]) == others else None
