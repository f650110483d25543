"""A softmax over one axis of any array, which a native call runs as one step."""

import dataclasses

import jax
import numpy as np

from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op, Value
from jdl_kernels import cpu


@dataclasses.dataclass(frozen=True)
class Softmax(Op):
    axis: int

    on_maps = False
    on_arrays = True

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        """Matches exp(x - max(x)) / sum(exp(x - max(x)))."""
        exponential = site.maker(site.inputs[0]) if site.op.name == "div" else None
        shifted = exponential.before("sub") if exponential and exponential.op.name == "exp" else None
        if shifted is None or (x := shifted.inputs[0]).shape != site.output.shape:
            return None
        axis = _reduced_axis(site, "reduce_sum", site.inputs[0])
        return None if axis is None or axis != _reduced_axis(shifted, "reduce_max", x) else Match(cls(axis), (x,))

    def __call__(self, x: jax.Array, *_: jax.Array) -> jax.Array:
        return jax.nn.softmax(x, self.axis)

    def lower(self, call: NativeCall, node: Node) -> cpu.Array:
        x = call.array(node.inputs[0])
        order = sorted(range(len(x.shape)), key=lambda axis: axis == self.axis)
        return call.along_rows("softmax", x.transposed(order)).transposed(np.argsort(order).tolist())

    def __str__(self) -> str:
        return f"softmax over axis {self.axis}"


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
