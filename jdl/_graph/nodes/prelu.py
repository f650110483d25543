"""A leaky ReLU with any slope, or with one for each channel."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jdl._graph.formulas import Formula
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op
from jdl._graph.plan import NHWC, permuted
from jdl_kernels import cpu

_SLOPE = 0.5  # stands for the model's own in the formulas


@functools.cache
def _formulas() -> list[Formula]:
    return [Formula(lambda x: jax.nn.leaky_relu(x, _SLOPE)), Formula(lambda x: jnp.where(x > 0, x, _SLOPE * x))]


@dataclasses.dataclass(frozen=True, eq=False)
class Prelu(Op):
    slopes: np.ndarray  # [C]

    precedence = -1  # The slopes that have names are activations, which accelerators fuse too.

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        found = next(filter(None, (formula.find(site) for formula in _formulas())), None)
        if found is None or found.shared or site.output.dtype != np.float32:
            return None
        if any((theirs != ours).any() for ours, theirs in found.constants if (ours != _SLOPE).any()):
            return None
        order = site.wiring.orders.get(found.x, NHWC)
        [slopes] = (theirs for ours, theirs in found.constants if (ours == _SLOPE).all())
        slopes = slopes.transpose(order) if slopes.ndim else slopes.reshape(1, 1, 1, 1)
        if (slopes != slopes[:1, :1, :1]).any() or not np.isfinite(slopes).all():
            return None
        channels = permuted(site.output.shape, order)[3]
        return Match(cls(np.broadcast_to(slopes[0, 0, 0], channels)), (found.x,), order)

    def __call__(self, x: jax.Array, *_: jax.Array) -> jax.Array:
        return jnp.where(x > 0, x, self.slopes.astype(x.dtype)[None, None, None] * x)

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor:
        return call.rectify(call.read(node.inputs[0]), call.table(self.slopes))

    def __str__(self) -> str:
        return "prelu"
