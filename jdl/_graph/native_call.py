"""One call of the CPU kernels under construction, with the arrays that it takes."""

from collections.abc import Collection, Sequence

import numpy as np

from jdl._graph.plan import Node, Value, constant
from jdl._graph.weights import WeightCache, derived
from jdl_kernels import cpu

# Each argument of a call costs microseconds, so the weights of small layers travel together. Each input shape has a
# bundle of its own, so a large one takes only the smallest.
_MAX_BUNDLED_FLOATS = 1 << 15
_MAX_FLOATS_WHILE_SMALL = 1 << 18
_SMALL_BUNDLE = 1 << 21


class NativeCall(cpu.ProgramBuilder):
    """A program that also records which value of the plan each tensor and argument holds."""

    def __init__(self, weights: WeightCache, wanted_in_order: Collection[Value], model_bytes: int) -> None:
        super().__init__()
        self.weights = weights
        self._model_bytes = model_bytes  # of all its kernels
        self.wanted_in_order = wanted_in_order  # the values that leave the call, perhaps after a reshape
        self.views: dict[Value, cpu.Tensor | cpu.Array] = {}
        self._arguments: list[Value] = []
        self._bundle = self.bundle()
        self._bundled = [np.zeros(cpu.CACHE_LINE, np.float32)]
        self._sources: list[Value] = []

    @property
    def memory_price(self) -> int:
        packed = sum(value.constant.nbytes for value in self._arguments if value.constant is not None)
        return cpu.price_of_memory(self._model_bytes, packed)

    def view(self, value: Value) -> cpu.Tensor | cpu.Array:
        """Returns what holds a value: a tensor, if that takes no copy. One that no step wrote becomes an argument."""
        if value not in self.views:
            self.views[value] = self._argument(value) if value.constant is None else self._constant(value.constant)
        view = self.views[value]
        return view if isinstance(view, cpu.Tensor) else view.as_tensor() or view

    def read(self, value: Value) -> cpu.Tensor:
        """Returns an NHWC value as a tensor."""
        view = self.view(value)
        if isinstance(view, cpu.Array):
            view = self.views[value] = self.tensor(view)
        return view

    def array(self, value: Value) -> cpu.Array:
        self.view(value)
        view = self.views[value]
        return view.as_array() if isinstance(view, cpu.Tensor) else view

    def _argument(self, value: Value) -> cpu.Array:
        self._arguments.append(value)
        return self.input_array(value.shape)

    def _constant(self, array: np.ndarray) -> cpu.Array:
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]  # undoes a broadcast
        buffer, offset = self.table(distinct)
        return cpu.Array.new(np.shape(distinct), buffer=buffer)._replace(offset=offset).broadcast(array.shape)

    def place(self, packed: Value) -> cpu.Place:
        """Passes a flat array of weights to the call, and says where its steps find it."""
        [size] = packed.shape
        offset = sum(map(len, self._bundled))
        if size > (_MAX_FLOATS_WHILE_SMALL if offset < _SMALL_BUNDLE else _MAX_BUNDLED_FLOATS):
            self._arguments.append(packed)
            return self.bundle()
        place = self._bundle._replace(offset=offset)
        self._sources.append(packed)
        self._bundled.append(np.pad(np.asarray(packed.constant), (0, -size % cpu.CACHE_LINE)))
        return place

    def table(self, values: np.ndarray) -> cpu.Place:
        """Passes any constant array to the call."""
        return self.place(constant(np.ravel(values).astype(np.float32)))

    def node(self, outputs: Sequence[Value]) -> Node:
        """Finishes the call, and returns the node that makes it."""
        run = self.finish([self.views[value] for value in outputs])
        bundle = np.concatenate(self._bundled, out=cpu.aligned_empty([sum(map(len, self._bundled))]))
        return Node(run, (derived(bundle, self._sources), *self._arguments), tuple(outputs))
