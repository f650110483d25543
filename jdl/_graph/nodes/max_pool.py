"""The maximum of each window of pixels."""

import dataclasses

import jax

from jdl._backend import pooling
from jdl._graph.onnx_graph import window_attributes
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op, Translation, Value
from jdl._graph.plan import NCHW, permuted
from jdl_kernels import cpu
from jdl_kernels.geometry import Geometry, Shape


@dataclasses.dataclass(frozen=True)
class MaxPool(Op):
    window: Shape
    geometry: Geometry

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if site.op.name != "reduce_window_max":
            return None
        pool = pool_window(site)
        return pool if isinstance(pool, str) else Match(cls(*pool), site.inputs, site.order)

    def __call__(self, x: jax.Array, *_: jax.Array) -> jax.Array:
        return pooling.MaxPool(self.window, self.geometry).formula([x])[0]

    def why_not_native(self, x: Value) -> str | None:
        return super().why_not_native(x) or cpu.why_unsupported(x.shape, self.window, x.dtype, self.geometry)

    def is_worth_a_call(self, node: Node) -> bool:
        return True

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor:
        x = call.read(node.inputs[0])
        passes = [(self.window, self.geometry)]
        if min(self.window) > 3:  # A large window, as in spatial pyramid pooling, is cheaper one axis at a time.
            (down, across), (vertical, horizontal) = self.geometry[:2]
            passes = [
                ((self.window[0], 1), Geometry((down, 1), (vertical, (0, 0)), (1, 1))),
                ((1, self.window[1]), Geometry((1, across), ((0, 0), horizontal), (1, 1))),
            ]
        for window, geometry in passes:
            x = call.step(cpu.pool_layer("max_pool", x.shape, window, geometry), x)
        return x

    def to_onnx(self, graph: Translation, node: Node) -> None:
        name = graph.add("MaxPool", graph.get(node.inputs[0], NCHW), **window_attributes(self.window, self.geometry))
        graph.set(node.outputs[0], name, NCHW)

    def __str__(self) -> str:
        return "max pool {}x{}".format(*self.window)


def pool_window(site: MatchSite) -> tuple[Shape, Geometry] | str:
    """Returns the window and geometry of a `reduce_window` over pixels, or why it is not one."""
    window = permuted(site.params["window_dimensions"], site.order)
    strides = permuted(site.params["window_strides"], site.order)
    padding = permuted(site.params["padding"], site.order)
    if any((window[axis], strides[axis], *padding[axis]) != (1, 1, 0, 0) for axis in (0, 3)):
        return "its window spans images or channels"
    if {*site.params["base_dilation"], *site.params["window_dilation"]} != {1}:
        return "it is dilated"
    if not all(0 <= side < window[axis] for axis in (1, 2) for side in padding[axis]):
        return "its padding is negative, or as wide as its window"
    return window[1:3], Geometry(strides[1:3], padding[1:3], (1, 1))
