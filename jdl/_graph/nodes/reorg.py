"""Moves blocks of pixels into the channels, or back."""

import dataclasses
import functools

import jax

from jdl import ops
from jdl._backend import reorg_primitive, reorg_xla
from jdl._graph.flattening import Flattener
from jdl._graph.nodes.equations import NativeEquation
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op, Translation, WeightCache
from jdl._graph.plan import NCHW, NHWC, Opaque, permuted
from jdl_kernels import cpu


@dataclasses.dataclass(frozen=True)
class Reorg(Op):
    stride: int
    layout: str
    inverse: bool

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if site.op.name == reorg_primitive.reorg_p.name:
            call = site.params["call"]
            return Match(cls(call.stride, call.layout, call.inverse), site.inputs, NHWC)
        if site.mark is None or site.mark not in reorg_xla.LAYOUTS:
            return None
        before = site.inputs[0].shape[1]
        after = site.output.shape[1]
        return site.marked(cls(max(before // after, after // before), site.mark, inverse=after > before))

    def __call__(self, x: jax.Array, *_: jax.Array, implementation: str | None = "xla") -> jax.Array:
        return ops.reorg(x, self.stride, layout=self.layout, inverse=self.inverse, implementation=implementation)

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor:
        flattener = Flattener()
        [y] = flattener.call(lambda x: reorg_xla.reorg(x, self.stride, self.layout, self.inverse), node.inputs)
        for move in flattener.nodes:
            assert isinstance(move.op, Opaque)
            call.views[move.outputs[0]] = NativeEquation(move.op.equation).lower(call, move)
        return call.read(y)

    def lower_alone(self, node: Node, implementation: str | None, weights: WeightCache) -> Node:
        if implementation == "native":
            return node
        return node._replace(op=functools.partial(self, implementation=implementation))

    def to_onnx(self, graph: Translation, node: Node) -> None:
        s = self.stride
        name = graph.get(node.inputs[0], NCHW)
        shape = permuted(node.inputs[0].shape, NCHW)
        if self.layout == "reorg":  # YOLOv2's layout is the other one, applied to the same buffer in another shape
            seen = (shape[0], shape[1] // s**2, shape[2] * s, shape[3] * s)
            name = graph.reshaped(name, shape, seen)
            shape = seen
        n, c, h, w = shape
        kind = "DepthToSpace" if self.inverse else "SpaceToDepth"
        result = (n, c // s**2, h * s, w * s) if self.inverse else (n, c * s**2, h // s, w // s)
        graph.set(node.outputs[0], graph.add(kind, name, blocksize=s), NCHW, result)

    def __str__(self) -> str:
        return f"{self.layout} by {self.stride}"
