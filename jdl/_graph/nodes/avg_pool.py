"""The mean of the real cells of each window: a windowed sum, divided by the number of those cells."""

import dataclasses

import jax
import numpy as np

from jdl import ops
from jdl._graph.flattening import Flattener
from jdl._graph.nodes.max_pool import pool_window
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op, Value
from jdl._graph.plan import constant
from jdl_kernels import cpu
from jdl_kernels.geometry import Geometry, Shape


@dataclasses.dataclass(frozen=True)
class AvgPool(Op):
    window: Shape
    geometry: Geometry

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        sums = site.before("reduce_window_sum") if site.op.name == "div" else None
        if sums is None or site.inputs[1].constant is None or sums.output.shape != site.output.shape:
            return None
        if isinstance(pool := pool_window(sums), str):
            return pool
        if (site.inputs[1].constant != _real_cells(sums)).any():
            return "an average pool must divide by the number of cells that are not padding"
        return Match(cls(*pool), sums.inputs, sums.order)

    def __call__(self, x: jax.Array, *_: jax.Array) -> jax.Array:
        return ops.avg_pool(x, self.window, strides=self.geometry.strides, padding=self.geometry.padding)

    def why_not_native(self, x: Value) -> str | None:
        return super().why_not_native(x) or cpu.why_unsupported(x.shape, self.window, x.dtype, self.geometry)

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor:
        x = call.read(node.inputs[0])
        return call.step(cpu.pool_layer("avg_pool", x.shape, self.window, self.geometry), x)

    def __str__(self) -> str:
        return "average pool {}x{}".format(*self.window)


def _real_cells(sums: MatchSite) -> np.ndarray:
    """Counts the cells of each window that are not padding, by summing one channel of ones."""
    shape = [size if axis in sums.order[1:3] else 1 for axis, size in enumerate(sums.inputs[0].shape)]
    return Flattener().call(sums.op, [constant(np.ones(shape, np.float32))])[0].constant
