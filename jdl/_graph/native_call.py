"""One call of the CPU kernels under construction, with the arrays that it takes."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jdl._graph.plan import Node, Value, constant, without_repeats
from jdl._graph.weights import WeightCache
from jdl_kernels import cpu
from jdl_kernels.geometry import round_up

# Each argument of a call costs microseconds, so small weights of one dtype are bundled into one. Every input shape
# makes its own copy of a bundle, so once a bundle is large it takes only the smallest weights.
_LARGE_BUNDLE = 8 << 20  # bytes
_MAX_BYTES_IN_SMALL_BUNDLE = 1 << 20
_MAX_BYTES_IN_LARGE_BUNDLE = 1 << 17


class _Bundle(NamedTuple):
    buffer: int
    dtype: np.dtype
    parts: list[Value]
    offsets: list[int]  # of each part, and then of the end

    def joined(self) -> Value:
        array = cpu.aligned_empty(self.offsets[-1:], self.dtype)
        array[:] = 0
        for part, offset in zip(self.parts, self.offsets, strict=False):
            array[offset : offset + part.shape[0]] = part.constant
        return Value(array.shape, array.dtype, array, self.parts)


class NativeCall(cpu.ProgramBuilder):
    """A program that also records which value of the plan each tensor and argument holds."""

    def __init__(self, weights: WeightCache, wanted_in_order: Collection[Value], model_bytes: int) -> None:
        super().__init__()
        self.weights = weights
        self._model_bytes = model_bytes  # of all its kernels
        self.wanted_in_order = wanted_in_order  # the values that leave the call, perhaps after a reshape
        self.views: dict[Value, cpu.Tensor | cpu.Array] = {}
        self._arguments: list[Value | _Bundle] = []
        self._bundles: dict[np.dtype, _Bundle] = {}
        self._unbundled_bytes = 0

    @property
    def memory_price(self) -> int:
        return cpu.price_of_memory(self._model_bytes, self._unbundled_bytes)

    def are_maps(self, values: Sequence[Value]) -> bool:
        """Whether `read` can give all these values without a copy."""
        return all(isinstance(view, cpu.Tensor) or view.as_tensor() for view in map(self._view, values))

    def read(self, value: Value) -> cpu.Tensor:
        """Returns an NHWC value as a tensor."""
        view = self._view(value)
        if isinstance(view, cpu.Tensor):
            return view
        if (tensor := view.as_tensor()) is None:
            tensor = self.views[value] = self.tensor(view)
        return tensor

    def array(self, value: Value) -> cpu.Array:
        """Returns a value of any rank, in the layout that it has."""
        view = self._view(value)
        return view.as_array() if isinstance(view, cpu.Tensor) else view

    def _view(self, value: Value) -> cpu.Tensor | cpu.Array:
        """A value that no step wrote becomes an argument."""
        if value not in self.views and value.constant is None:
            self._arguments.append(value)
            self.views[value] = self.input_array(value.shape)
        elif value not in self.views:
            unbroadcast = without_repeats(value.constant)
            buffer, offset = self.table(unbroadcast)
            array = cpu.Array.new(unbroadcast.shape, buffer=buffer)
            self.views[value] = array._replace(offset=offset).broadcast(value.shape)
        return self.views[value]

    def place(self, packed: Value) -> cpu.Place:
        """Passes a flat array of weights to the call, and says where its steps find it."""
        [size], dtype = packed.shape, np.dtype(packed.dtype)
        bundle = self._bundles.get(dtype)
        is_large = bundle and bundle.offsets[-1] * dtype.itemsize >= _LARGE_BUNDLE
        if size * dtype.itemsize > (_MAX_BYTES_IN_LARGE_BUNDLE if is_large else _MAX_BYTES_IN_SMALL_BUNDLE):
            self._arguments.append(packed)
            self._unbundled_bytes += size * dtype.itemsize
            return self.argument()
        if bundle is None:
            bundle = self._bundles[dtype] = _Bundle(self.argument().buffer, dtype, [], [0])
            self._arguments.append(bundle)
        bundle.parts.append(packed)
        bundle.offsets.append(bundle.offsets[-1] + round_up(size, cpu.ALIGNMENT // dtype.itemsize))
        return cpu.Place(bundle.buffer, bundle.offsets[-2])

    def table(self, values: np.ndarray, dtype: type = np.float32) -> cpu.Place:
        """Passes any constant array to the call."""
        return self.place(constant(np.ravel(values).astype(dtype)))

    def node(self, outputs: Sequence[Value]) -> Node:
        """Finishes the call, and returns the node that makes it."""
        run = self.finish([self.views[value] for value in outputs])
        arguments = (each.joined() if isinstance(each, _Bundle) else each for each in self._arguments)
        return Node(run, tuple(arguments), tuple(outputs))
