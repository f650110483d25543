"""The interface that each file in nodes/ implements, with the types that it takes."""

import abc
from typing import ClassVar

import jax
import numpy as np

from jdl._graph.matching import Answer, Match, MatchSite
from jdl._graph.native_call import NativeCall
from jdl._graph.onnx_graph import Translation
from jdl._graph.plan import Node, Value
from jdl._graph.weights import WeightCache
from jdl_kernels import cpu

__all__ = ["Answer", "Match", "MatchSite", "NativeCall", "Node", "Op", "Translation", "Value", "WeightCache"]


class Op(abc.ABC):
    """A fused op with one result. Its `str` is its line in `Predictor.explain`."""

    on_maps: ClassVar[bool] = True  # It is matched on arrays of four axes, and takes NHWC, for every device and export.
    on_arrays: ClassVar[bool] = False  # It is then matched on arrays of any rank, as they lie, for the CPU kernels.
    precedence: ClassVar[int] = 0  # Where several ops match, the highest wins.

    @classmethod
    @abc.abstractmethod
    def match(cls, site: MatchSite) -> Answer:
        """Tries the op's patterns, which end at `site` and may reach back over any number of equations."""

    @abc.abstractmethod
    def __call__(self, x: jax.Array, /, *others: jax.Array) -> jax.Array | list[jax.Array]:
        """Computes the op in JAX, for XLA to run."""

    def why_not_native(self, x: Value) -> str | None:
        """Returns why `lower` cannot take this first input, or None if it can."""
        return None if x.dtype == np.float32 else f"only float32 ops share a native call, and it is {x.dtype}"

    def is_worth_a_call(self, node: Node) -> bool:
        """XLA fuses cheap ops with their neighbours, so those only join a native call that is made anyway."""
        return False

    @abc.abstractmethod
    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor | cpu.Array:
        """Appends the op's steps to a call of the CPU kernels. `call.read` and `call.array` give its inputs."""

    def lower_alone(self, node: Node, implementation: str | None, weights: WeightCache) -> Node:
        """Returns the node that runs the op outside a shared native call."""
        return node

    def to_onnx(self, graph: Translation, node: Node) -> None:
        """Appends the op's ONNX operators. By default they are translated from `__call__`."""
        graph.expand(self, node)
