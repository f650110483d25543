"""One call of the CPU kernels under construction, with the arrays that it takes."""

from collections.abc import Sequence

import numpy as np

from jdl._graph.plan import Node, Value
from jdl._graph.weights import WeightCache, derived
from jdl_kernels import cpu

# Each argument of a call costs microseconds, so the weights of small layers travel together.
_MAX_BUNDLED_FLOATS = 1 << 15


class NativeCall(cpu.Program):
    """A program that also records which value of the plan each tensor and argument holds."""

    def __init__(self, weights: WeightCache) -> None:
        super().__init__()
        self.weights = weights
        self.tensors: dict[Value, cpu.Tensor] = {}
        self._arguments: list[Value] = []
        self._bundle = self.bundle()
        self._bundled = [np.zeros(cpu.CACHE_LINE, np.float32)]
        self._sources: list[Value] = []

    def read(self, value: Value) -> cpu.Tensor:
        """Returns the tensor that holds a map. A map that no earlier step wrote becomes an argument."""
        if value not in self.tensors:
            self.tensors[value] = self.input(value.shape)
            self._arguments.append(value)
        return self.tensors[value]

    def place(self, packed: Value) -> cpu.Place:
        """Passes a flat array of weights to the call, and says where its steps find it."""
        [size] = packed.shape
        if size > _MAX_BUNDLED_FLOATS:
            self._arguments.append(packed)
            return self.bundle()
        place = self._bundle._replace(offset=sum(map(len, self._bundled)))
        self._sources.append(packed)
        self._bundled.append(np.pad(np.asarray(packed.constant), (0, -size % cpu.CACHE_LINE)))
        return place

    def node(self, outputs: Sequence[Value]) -> Node:
        """Finishes the call, and returns the node that makes it."""
        run = self.finish([self.tensors[value] for value in outputs])
        return Node(run, (derived(np.concatenate(self._bundled), self._sources), *self._arguments), tuple(outputs))
