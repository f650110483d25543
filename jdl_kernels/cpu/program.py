"""Builds a run of layers that executes in one call, with slices and concatenations as mere views."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jdl_kernels.cpu import library
from jdl_kernels.cpu.algorithms import worth_chaining
from jdl_kernels.cpu.steps import ABSENT, CACHE_LINE, POINTWISE, Layer, Place, View
from jdl_kernels.geometry import Shape


@dataclasses.dataclass(eq=False)
class _Storage:
    """Memory for one NHWC array: an argument or result of the call, a slot in another, or scratch."""

    shape: Shape
    buffer: int | None = None
    slot: "Tensor | None" = None

    @property
    def scratch_stride(self) -> int:
        # Pixels that are a large power of two apart would compete for the same cache sets.
        return self.shape[3] + (CACHE_LINE if self.shape[3] % 128 == 0 else 0)


class Tensor(NamedTuple):
    """A range of the channels of a storage."""

    storage: _Storage
    first: int
    channels: int

    @property
    def shape(self) -> Shape:
        return (*self.storage.shape[:3], self.channels)

    def slice_channels(self, first: int, end: int) -> "Tensor":
        return Tensor(self.storage, self.first + first, end - first)

    def resolved(self) -> "Tensor":
        slot = self.storage.slot
        return self if slot is None else slot.slice_channels(self.first, self.first + self.channels).resolved()

    @property
    def movable(self) -> bool:
        """Whether its producer can still be told to write somewhere else."""
        storage = self.storage
        return storage.buffer is None and storage.slot is None and self.channels == storage.shape[3]


class _Step(NamedTuple):
    layer: Layer
    x: Tensor
    out: Tensor
    residual: Tensor | None = None
    kernel: Place = ABSENT
    bias: Place = ABSENT


def _new_tensor(shape: Shape, buffer: int | None = None) -> Tensor:
    return Tensor(_Storage(shape, buffer), 0, shape[3])


class Program:
    """Records layers; `finish` returns a function of the arrays declared to it, in order."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._buffers = 0

    def input(self, shape: Shape) -> Tensor:
        return _new_tensor(shape, self._new_buffer())

    def bundle(self) -> Place:
        """Declares one more argument, which holds the weights of several layers."""
        return Place(self._new_buffer())

    def conv(
        self, layer: Layer, x: Tensor, weights_size: int, residual: Tensor | None = None, place: Place | None = None
    ) -> Tensor:
        """Appends a convolution. Its weights, from `pack`, are at `place`, or else become one more argument."""
        weights = place or self.bundle()
        out = _new_tensor(layer.output_shape)
        bias = weights._replace(offset=weights.offset + weights_size - out.channels)
        self._steps.append(_Step(layer, x, out, residual, weights, bias))
        return out

    def step(self, layer: Layer, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Appends a step that has no weights, and returns its output."""
        self._steps.append(_Step(layer, x, _new_tensor(layer.output_shape), residual))
        return self._steps[-1].out

    def upsample(self, x: Tensor, factors: Shape) -> Tensor:
        shape = (x.shape[0], x.shape[1] * factors[0], x.shape[2] * factors[1], x.channels)
        return self.step(Layer("upsample", x.shape, shape, geometry=POINTWISE._replace(strides=factors)), x)

    def elementwise(self, x: Tensor, activation: str = "linear", residual: Tensor | None = None) -> Tensor:
        """Appends activation(x) + residual, in a storage of its own."""
        return self.step(Layer("upsample", x.shape, x.shape, activation=activation), x, residual)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        whole = _new_tensor((*parts[0].shape[:3], sum(part.channels for part in parts)))
        first = 0
        for part in parts:
            self._movable(part).storage.slot = whole.slice_channels(first, first + part.channels)
            first += part.channels
        return whole

    def finish(self, outputs: Sequence[Tensor]) -> Callable[..., list[jax.Array]]:
        for output in outputs:
            self._movable(output).storage.buffer = self._new_buffer()
        links = self._links()
        offsets, scratch = self._lay_out_scratch(links)

        def view(tensor: Tensor) -> View:
            storage, first, _ = tensor.resolved()
            if storage in links:
                return View(ABSENT, storage.scratch_stride)
            if storage.buffer is not None:
                return View(Place(storage.buffer, first), storage.shape[3])
            return View(Place(self._buffers, offsets[storage] + first), storage.scratch_stride)

        code = []
        for layer, x, out, residual, kernel, bias in self._steps:
            views = view(x), view(out), residual and view(residual)
            code += layer.encode(*views, kernel, bias, packed=True, chained=out.storage in links)
        shapes = [output.shape for output in outputs]
        return lambda *arrays: library.run_program(code, arrays, shapes, scratch)

    def _new_buffer(self) -> int:
        self._buffers += 1
        return self._buffers - 1

    def _movable(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.movable else self.elementwise(tensor)

    def _links(self) -> set[_Storage]:
        """Returns the maps that need no memory, since one step hands them to the next by rows."""
        reads = collections.Counter(t.resolved().storage for s in self._steps for t in (s.x, s.residual) if t)
        return {
            step.out.storage
            for step, after in itertools.pairwise(self._steps)
            if step.out == after.x and step.out.movable and reads[step.out.storage] == 1
            if worth_chaining(step.layer, after.layer)
        }

    def _lay_out_scratch(self, links: set[_Storage]) -> tuple[dict[_Storage, int], int]:
        """Gives each storage the lowest free offset for as long as it is used, which keeps memory in cache."""
        lives: dict[_Storage, list[int]] = {}
        time = 0  # a whole chain runs at once
        for step in self._steps:
            for tensor in (step.x, step.residual, step.out):
                if tensor and (storage := tensor.resolved().storage).buffer is None and storage not in links:
                    lives.setdefault(storage, [time, time])[1] = time
            time += step.out.storage not in links
        offsets = {}
        total = 0
        taken: list[tuple[int, int, int]] = []  # start, end, last use
        for storage, (birth, death) in lives.items():
            size = -(-math.prod(storage.shape[:3]) * storage.scratch_stride // CACHE_LINE) * CACHE_LINE
            taken = sorted(block for block in taken if block[2] >= birth)
            offset = 0
            for start, end, _ in taken:
                if offset + size <= start:
                    break
                offset = end
            taken.append((offset, offset + size, death))
            offsets[storage] = offset
            total = max(total, offset + size)
        return offsets, total
