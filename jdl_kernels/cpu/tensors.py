"""The memory of a program, and the two views that its steps have of it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jdl_kernels.cpu.steps import CACHE_LINE
from jdl_kernels.geometry import Shape


@dataclasses.dataclass(eq=False)
class Storage:
    """Memory for one float32 NHWC array: an argument or result of the call, a part of another storage, or scratch."""

    shape: Shape
    buffer: int | None = None
    slot: "Tensor | None" = None  # the channels of a concatenation that it is
    within: "tuple[Storage, int] | None" = None  # another storage, and the offset in it
    fixed_stride: int | None = None  # Set once an `Array` depends on the stride.

    @property
    def stride(self) -> int:
        """The floats from one pixel to the next."""
        channels = self.shape[3]
        if self.fixed_stride or self.buffer is not None or channels < CACHE_LINE:
            return self.fixed_stride or channels
        # Vectors should not straddle cache lines. Pixels a large power of two apart would compete for cache sets.
        aligned = channels + -channels % (CACHE_LINE // 2)
        return aligned + (CACHE_LINE if aligned % 128 == 0 else 0)

    @property
    def size(self) -> int:
        return math.prod(self.shape[:3]) * self.stride

    @property
    def is_placed(self) -> bool:
        return self.buffer is not None or self.slot is not None or self.within is not None


class Tensor(NamedTuple):
    """A range of the channels of a storage. Convolutions and pools read and write these."""

    storage: Storage
    first: int
    channels: int

    @classmethod
    def new(cls, shape: Shape, buffer: int | None = None) -> "Tensor":
        return cls(Storage(shape, buffer), 0, shape[3])

    @property
    def shape(self) -> Shape:
        return (*self.storage.shape[:3], self.channels)

    @property
    def movable(self) -> bool:
        """Whether its storage has no place or stride yet, so that it can become part of a concat."""
        storage = self.storage
        return not storage.is_placed and not storage.fixed_stride and self.channels == storage.shape[3]

    def slice_channels(self, first: int, end: int) -> "Tensor":
        return Tensor(self.storage, self.first + first, end - first)

    def resolved(self) -> "Tensor":
        """Returns the same channels in the outermost concatenation that holds them."""
        storage, first, channels = self
        while slot := storage.slot:
            storage, first = slot.storage, slot.first + first
        return Tensor(storage, first, channels)

    def as_array(self) -> "Array":
        storage, first, _ = self.resolved()
        storage.fixed_stride = storage.fixed_stride or storage.shape[3]
        return Array(storage, first, self.shape, dense_strides((*self.shape[:3], storage.stride)))


class Array(NamedTuple):
    """Any strided view of a storage. Its activation is applied by the step that next copies it."""

    storage: Storage
    offset: int
    shape: Shape
    strides: Shape
    activation: str = "linear"

    @classmethod
    def new(cls, shape: Shape, innermost: int = -1, buffer: int | None = None) -> "Array":
        """Returns a dense array in a storage of its own. Its axes lie in order, except that one comes last."""
        order = sorted(range(len(shape)), key=lambda axis: axis == innermost)
        strides = dense_strides([shape[axis] for axis in order])
        size = math.prod(shape)
        storage = Storage((1, 1, 1, size), buffer, fixed_stride=size)
        return cls(storage, 0, shape, tuple(strides[order.index(axis)] for axis in range(len(shape))))

    @property
    def innermost(self) -> int:
        """The axis whose neighbours lie closest together."""
        axes = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        return min(axes, key=self.strides.__getitem__, default=-1)

    def has_strides(self, strides: Sequence[int]) -> bool:
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, strides, strict=True))

    @property
    def fills_its_storage(self) -> bool:
        """Whether it is all of a storage that has no place yet, so that it can be given one with no copy."""
        whole = math.prod(self.shape) == self.storage.size and not self.offset
        return whole and not self.storage.is_placed and self.activation == "linear"

    def transposed(self, order: Sequence[int]) -> "Array":
        shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def sliced(self, axis: int, first: int, end: int, step: int = 1) -> "Array":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = len(range(first, end, step))
        strides[axis] *= step
        offset = self.offset + first * self.strides[axis]
        return self._replace(offset=offset, shape=tuple(shape), strides=tuple(strides))

    def broadcast(self, shape: Shape, axes: Sequence[int] | None = None) -> "Array":
        """`axes` says where each of its own axes lies in `shape`. By default they keep their places."""
        strides = [0] * len(shape)
        for axis, size, stride in zip(axes or range(len(self.shape)), self.shape, self.strides, strict=True):
            strides[axis] = stride if size > 1 else 0
        return self._replace(shape=shape, strides=tuple(strides))

    def reshaped(self, shape: Shape) -> "Array | None":
        """Returns None if the new shape joins axes that are not evenly spaced, which takes a copy."""
        runs = merged_axes(self.shape, [self.strides])
        strides = []
        left = stride = 1
        for size in reversed(shape):
            if left == 1 and runs:
                left, (stride,) = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left //= size
            stride *= size
        return self._replace(shape=shape, strides=tuple(reversed(strides)))

    def as_tensor(self) -> Tensor | None:
        """Returns None unless it is an NHWC array with contiguous channels and evenly spaced pixels."""
        if len(self.shape) != 4 or self.activation != "linear":
            return None
        pixels = math.prod(self.shape[:3])
        channels = self.shape[3]
        matrix = self.reshaped((pixels, channels))
        stride = matrix.strides[0] if matrix and pixels > 1 else channels
        if matrix is None or stride < channels or not matrix.has_strides((stride, 1)):
            return None
        return Tensor(Storage(self.shape, within=(self.storage, self.offset), fixed_stride=stride), 0, channels)


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """Joins the neighbouring axes that are evenly spaced in all the arrays. Returns each axis's size and strides."""
    axes: list[tuple[int, Shape]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        joins = axes and axes[-1][1] == tuple(step * size for step in steps)
        axes.append((size * axes.pop()[0] if joins else size, tuple(steps)))
    return axes


def located(view: Tensor | Array) -> tuple[Storage, int]:
    """Returns the storage that is part of no other, and where the view starts in it."""
    storage, offset = view.resolved()[:2] if isinstance(view, Tensor) else (view.storage, view.offset)
    while storage.within:
        storage, start = storage.within
        offset += start
    return storage, offset
