"""The sum of two maps of one shape."""

import jax

from jdl import ops
from jdl._graph.matching import Answer, Match, MatchSite
from jdl._graph.native_call import NativeCall
from jdl._graph.op import Op
from jdl._graph.plan import Node
from jdl_kernels import cpu


class Add(Op):
    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if site.op.name != "add" or any(value.constant is not None for value in site.inputs):
            return None
        if any(value.shape != site.output.shape for value in site.inputs):
            return "it broadcasts"
        return Match(cls(), site.inputs, site.order)

    def __call__(self, x: jax.Array, *others: jax.Array) -> jax.Array:
        return ops.merge_sum(x, *others)

    def lower(self, call: NativeCall, x: cpu.Tensor, *others: cpu.Tensor) -> cpu.Tensor:
        return call.elementwise(x, residual=others[0])

    def lower_strided(self, call: NativeCall, node: Node) -> cpu.Array:
        a, b = map(call.array, node.inputs)
        return call.combine("add", a, b, a.shape)

    def __str__(self) -> str:
        return "add"
