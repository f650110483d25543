"""Joins maps along their channels. In a native call their producers write straight into the result."""

import jax

from jdl import ops
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op
from jdl_kernels import cpu


class Concat(Op):
    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if site.op.name != "concatenate":
            return None
        if site.params["dimension"] != site.order[3]:
            return "it joins another axis than the channels"
        return Match(cls(), site.inputs, site.order)

    def __call__(self, *maps: jax.Array) -> jax.Array:
        return ops.concat(*maps)

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor | cpu.Array:
        if call.are_maps(node.inputs):
            return call.concat([*map(call.read, node.inputs)])
        return call.join([*map(call.array, node.inputs)], 3, node.outputs[0] in call.wanted_in_order)

    def __str__(self) -> str:
        return "concat"
