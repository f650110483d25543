"""The sum of two arrays of one shape."""

import jax

from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op
from jdl_kernels import cpu


class Add(Op):
    on_arrays = True

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if site.op.name != "add" or any(value.constant is not None for value in site.inputs):
            return None
        if any(value.shape != site.output.shape for value in site.inputs):
            return "it broadcasts"
        return Match(cls(), site.inputs, site.order)

    def __call__(self, x: jax.Array, *others: jax.Array) -> jax.Array:
        return x + others[0]

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor | cpu.Array:
        a, b = node.inputs
        if call.are_maps(node.inputs):
            return call.elementwise(call.read(a), residual=call.read(b))
        return call.combine("add", call.array(a), call.array(b), a.shape)

    def __str__(self) -> str:
        return "add"
