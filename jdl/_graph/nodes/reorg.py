"""Moves blocks of pixels into the channels, or back."""

import dataclasses
import functools

import jax

from jdl import ops
from jdl._backend import reorg_primitive
from jdl._backend.reorg_xla import LAYOUTS
from jdl._graph.matching import Answer, Match, MatchSite
from jdl._graph.native_call import NativeCall
from jdl._graph.onnx_graph import Translation
from jdl._graph.op import Op
from jdl._graph.plan import NCHW, NHWC, Node, permuted
from jdl._graph.weights import WeightCache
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
        if site.mark is None or site.mark not in LAYOUTS:
            return None
        before = site.inputs[0].shape[1]
        after = site.output.shape[1]
        return site.marked(cls(max(before // after, after // before), site.mark, inverse=after > before))

    def __call__(self, x: jax.Array, *_: jax.Array, implementation: str | None = "xla") -> jax.Array:
        return ops.reorg(x, self.stride, layout=self.layout, inverse=self.inverse, implementation=implementation)

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor:
        x = call.read(node.inputs[0])
        s = self.stride
        n, height, width, channels = x.shape
        h, w, c = (height, width, channels // s**2) if self.inverse else (height // s, width // s, channels)
        fine, coarse = (n, h * s, w * s, c), (n, h, w, c * s**2)
        if self.layout == "reorg":  # YOLOv2's layout moves the same blocks, of the NCHW buffer seen in another shape
            blocks = (n, s, s, c // s**2, h * s, w * s) if self.inverse else (n, c // s**2, h * s, s, w * s, s)
            order = (0, 3, 4, 1, 5, 2) if self.inverse else (0, 3, 5, 1, 2, 4)
            moved = call.reshape(x.as_array().transposed(NCHW), blocks).transposed(order)
            planes = call.reshape(moved, permuted(fine if self.inverse else coarse, NCHW))
            return call.tensor(planes.transposed((0, 2, 3, 1)))
        blocks = (n, h, w, s, s, c) if self.inverse else (n, h, s, w, s, c)
        moved = call.reshape(x.as_array(), blocks).transposed((0, 1, 3, 2, 4, 5))
        return call.tensor(call.reshape(moved, fine if self.inverse else coarse))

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
