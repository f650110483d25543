"""`fake_quantize` of a map, with one fixed scale."""

import dataclasses

import jax
import numpy as np

from jdl import ops
from jdl._backend import rounding
from jdl._backend.marks import mark_of
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op, Value
from jdl_kernels import cpu


@dataclasses.dataclass(frozen=True)
class Quantize(Op):
    """Rounds to a multiple of `scale`, from `low` to `high` times it. The zero point has been taken off both."""

    scale: float
    low: int
    high: int

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if mark_of(site.op.equation) != rounding.MARK or len(site.inputs) != 4:
            return None
        x, *parameters = site.inputs
        if any(each.constant is None or each.constant.min() != each.constant.max() for each in parameters):
            return "its scale or zero point is not one constant"
        scale, low, high = (float(each.constant.flat[0]) for each in parameters)
        if not 1e-30 < scale < 1e30 or not low.is_integer() or max(-low, high) >= 1 << 22:
            return "its scale is out of range, or its zero point is no small integer"
        if any(len(each.shape) != 4 for each in site.inputs) or not site.is_call_of(rounding.fake_quantize):
            return "a transform such as grad or vmap has changed it"
        return Match(cls(scale, int(low), int(high)), (x,), site.order)

    def __call__(self, x: jax.Array, *_: jax.Array) -> jax.Array:
        return ops.fake_quantize(x, np.float32(self.scale), low=self.low, high=self.high)

    def why_not_native(self, x: Value) -> str | None:
        return super().why_not_native(x) if self.low <= 0 <= self.high else "0 is not one of its levels"

    @property
    def fits_a_byte(self) -> bool:
        return self.high - self.low < 256

    @property
    def levels(self) -> cpu.Rounding:
        return cpu.Rounding(self.scale, self.low, self.high)

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor:
        return call.rounded(call.read(node.inputs[0]), self.levels)

    def __str__(self) -> str:
        return f"round to {self.high - self.low + 1} levels"
