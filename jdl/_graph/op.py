"""What each file in nodes/ defines."""

import abc
from typing import ClassVar

import jax
import numpy as np

from jdl._graph.matching import Answer, Site
from jdl._graph.native_call import NativeCall
from jdl._graph.onnx_graph import Graph
from jdl._graph.plan import Node, Value
from jdl._graph.weights import WeightCache
from jdl_kernels import cpu


class Op(abc.ABC):
    """A fused op, from NHWC maps to one NHWC map. Its `str` is its line in `Predictor.explain`."""

    # XLA does better with cheap ops, which it fuses with their neighbours. They only join a call that is made anyway.
    worth_a_call: ClassVar[bool] = False

    @classmethod
    @abc.abstractmethod
    def match(cls, site: Site) -> Answer:
        """Its patterns. They may reach back from `site` over any number of equations."""

    @abc.abstractmethod
    def __call__(self, x: jax.Array, /, *others: jax.Array) -> jax.Array:
        """Its formula, which XLA runs."""

    def why_not_native(self, x: Value) -> str | None:
        """Its support check: why `lower` cannot take this first input, or None if it can."""
        return None if x.dtype == np.float32 else f"only float32 ops share a native call, and it is {x.dtype}"

    def lower(self, call: NativeCall, x: cpu.Tensor, *others: cpu.Tensor) -> cpu.Tensor:
        """Appends its steps to a call of the CPU kernels."""
        raise NotImplementedError(f"{self} has no CPU kernel, so its why_not_native must say so")

    def lower_alone(self, node: Node, implementation: str | None, weights: WeightCache) -> Node:
        """The node that runs it outside such a call."""
        return node

    def to_onnx(self, graph: Graph, node: Node) -> None:
        """Its ONNX form; by default that of its formula."""
        graph.expand(self, node)
