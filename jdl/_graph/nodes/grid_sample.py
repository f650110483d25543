"""Bilinear `grid_sample` with zeros around the map, as in deformable attention."""

import dataclasses

import jax
import numpy as np

from jdl._backend.marks import mark_of
from jdl._backend.sampling import GRID_SAMPLE_MARK, grid_sampler
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op
from jdl_kernels import cpu


@dataclasses.dataclass(frozen=True)
class GridSample(Op):
    align_corners: bool

    on_maps = False
    on_arrays = True

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if mark_of(site.op.equation) != GRID_SAMPLE_MARK or [len(value.shape) for value in site.inputs] != [4, 4]:
            return None
        return next((Match(op, site.inputs) for op in map(cls, (False, True)) if site.is_call_of(op)), None)

    def __call__(self, x: jax.Array, *grid: jax.Array) -> jax.Array:
        return grid_sampler("bilinear", "zeros", self.align_corners)(x, *grid)

    def is_worth_a_call(self, node: Node) -> bool:
        return True

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor:
        x = call.read(node.inputs[0])
        to_pixels = [((side - self.align_corners) / 2, (side - 1) / 2) for side in (x.shape[2], x.shape[1])]
        step = cpu.StepSpec("grid_sample", x.shape, node.outputs[0].shape)
        return call.step(step, x, kernel=call.copy(call.array(node.inputs[1])), scales=call.table(np.array(to_pixels)))

    def __str__(self) -> str:
        return "grid sample"
