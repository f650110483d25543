"""A range of channels, from a slice or a split. In a native call it is only a view."""

import dataclasses

import jax

from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op
from jdl_kernels import cpu


@dataclasses.dataclass(frozen=True)
class SliceChannels(Op):
    first: int
    end: int

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if site.op.name != "slice":
            return None
        *others, channels = site.order
        whole = all(site.output.shape[axis] == site.inputs[0].shape[axis] for axis in others)
        if not whole or set(site.params["strides"] or [1]) != {1}:
            return "it has a step, or cuts another axis than the channels"
        op = cls(site.params["start_indices"][channels], site.params["limit_indices"][channels])
        return Match(op, site.inputs, site.order)

    def __call__(self, x: jax.Array, *_: jax.Array) -> jax.Array:
        return x[..., self.first : self.end]

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor | cpu.Array:
        if call.are_maps(node.inputs):
            return call.read(node.inputs[0]).slice_channels(self.first, self.end)
        return call.array(node.inputs[0]).sliced(3, self.first, self.end)

    def __str__(self) -> str:
        return f"channels {self.first}:{self.end}"
