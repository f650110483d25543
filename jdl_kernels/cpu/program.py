"""Builds a run of layers that executes in one call, with slices, transposes and concatenations as mere views."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jdl_kernels.cpu import chains, library
from jdl_kernels.cpu.loops import Loop
from jdl_kernels.cpu.scratch import lay_out
from jdl_kernels.cpu.steps import ABSENT, POINTWISE, Algorithm, Place, Rounding, StepSpec, View
from jdl_kernels.cpu.tensors import Array, Storage, Tensor, dense_strides, located
from jdl_kernels.geometry import Shape


class _BoundStep(NamedTuple):
    layer: StepSpec
    x: Tensor
    out: Tensor
    residual: Tensor | Place | None = None  # A place holds one vector for all pixels.
    kernel: Place | Array = ABSENT  # packed weights, or an array that an earlier step computed
    bias: Place = ABSENT
    slopes: Place = ABSENT
    scales: Place = ABSENT

    @property
    def arrays(self) -> tuple[Tensor | Array, ...]:
        return tuple(
            each for each in (self.out, self.x, self.residual, self.kernel) if isinstance(each, Tensor | Array)
        )

    def with_epilogue(self, after: "_BoundStep") -> "_BoundStep | None":
        """Returns one step for both, if `after` only adds to this one's result, or only rectifies it."""
        is_elementwise = after.layer == StepSpec("upsample", self.out.shape, self.out.shape)
        if not is_elementwise or self.out not in (after.x, after.residual) or not self.out.movable:
            return None
        is_resize = self.layer.kind == "interpolate" or (
            self.layer.kind == "upsample" and self.x.shape != self.out.shape
        )
        if is_resize and after.residual and not self.residual and after.slopes == ABSENT:
            return self._replace(out=after.out, residual=after.x if after.residual == self.out else after.residual)
        has_epilogue = self.layer.kind in (*Algorithm, "upsample") and not is_resize
        if has_epilogue and not after.residual and self.slopes == ABSENT != after.slopes:
            return self._replace(out=after.out, slopes=after.slopes)
        return None


class ProgramBuilder:
    """Records layers; `finish` returns a function of the arrays declared to it, in order."""

    def __init__(self) -> None:
        self._steps: list[_BoundStep | Loop] = []
        self._buffers = 0

    def input(self, shape: Shape) -> Tensor:
        return Tensor.new(shape, self._new_buffer())

    def input_array(self, shape: Shape) -> Array:
        return Array.new(shape, buffer=self._new_buffer())

    def argument(self) -> Place:
        """Declares a flat argument of any dtype, which holds weights."""
        return Place(self._new_buffer())

    def conv(
        self, layer: StepSpec, x: Tensor, kernel: Place, floats: Place, residual: Tensor | Place | None = None
    ) -> Tensor:
        """Appends a convolution. The two places hold the arrays from `pack`."""
        scales = floats._replace(offset=floats.offset + layer.output_shape[3])
        return self.step(layer, x, residual, kernel=kernel, bias=floats, scales=scales)

    def step(
        self,
        layer: StepSpec,
        x: Tensor,
        residual: Tensor | Place | None = None,
        *,
        kernel: Place | Array = ABSENT,
        bias: Place = ABSENT,
        slopes: Place = ABSENT,
        scales: Place = ABSENT,
    ) -> Tensor:
        """Appends a step, and returns its output. The step's header in src/ says which operands it reads."""
        out = Tensor.new(layer.output_shape)
        self._steps.append(_BoundStep(layer, x, out, residual, kernel, bias, slopes, scales))
        return out

    def upsample(self, x: Tensor, factors: Shape) -> Tensor:
        shape = (x.shape[0], x.shape[1] * factors[0], x.shape[2] * factors[1], x.channels)
        return self.step(StepSpec("upsample", x.shape, shape, geometry=POINTWISE._replace(strides=factors)), x)

    def elementwise(self, x: Tensor, activation: str = "linear", residual: Tensor | None = None) -> Tensor:
        """Appends activation(x) + residual, in a storage of its own."""
        return self.step(StepSpec("upsample", x.shape, x.shape, activation=activation), x, residual)

    def rounded(self, x: Tensor, rounding: Rounding) -> Tensor:
        return self.step(StepSpec("upsample", x.shape, x.shape, rounding=rounding), x)

    def rectify(self, x: Tensor, slopes: Place) -> Tensor:
        """Appends where(x > 0, x, slopes * x), with a slope for each channel."""
        return self.step(StepSpec("upsample", x.shape, x.shape), x, slopes=slopes)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Joins maps along their channels. Their producers write straight into the result, where they still can."""
        runs: list[Tensor] = []
        for part in parts:  # The halves of a split are often joined again.
            follows = runs and (runs[-1].storage, runs[-1].first + runs[-1].channels) == part[:2]
            runs.append(runs[-1].slice_channels(0, runs.pop().channels + part.channels) if follows else part)
        whole = Tensor.new((*parts[0].shape[:3], sum(part.channels for part in parts)))
        first = 0
        for part in runs:
            source = part if part.movable else self.elementwise(part)
            source.storage.slot = whole.slice_channels(first, first + part.channels)
            first += part.channels
        return whole

    def copy(self, x: Array, out: Array | None = None) -> Array:
        """Writes x, with its activation applied, to `out`. By default that is a new array with its axes in order."""
        out = out or Array.new(x.shape)
        self._steps.append(Loop("copy", out, x, x._replace(strides=(0,) * len(x.shape))))
        return out

    def activated(self, x: Array) -> Array:
        """Applies x's deferred activation, if it has one."""
        return x if x.activation == "linear" else self.copy(x, Array.new(x.shape, x.innermost))

    def reshape(self, x: Array, shape: Shape) -> Array:
        return x.reshaped(shape) or self.copy(x)._replace(shape=shape, strides=dense_strides(shape))

    def tensor(self, x: Array) -> Tensor:
        """Returns an NHWC array as a tensor, after a copy if its strides need one."""
        if tensor := x.as_tensor():
            return tensor
        out = Tensor.new(x.shape)
        self.copy(x, out.as_array())
        return out

    def combine(self, operation: str, a: Array, b: Array, shape: Shape) -> Array:
        """Appends one of `OPERATIONS`. An operand is a scalar, or has the rank of `shape` and broadcasts to it."""
        out = Array.new(shape, max(a, b, key=lambda x: (math.prod(x.shape), x.storage.buffer is None)).innermost)
        self._steps.append(Loop(operation, out, *(self.activated(x).broadcast(shape) for x in (a, b))))
        return out

    def join(self, parts: Sequence[Array], axis: int, in_order: bool = False) -> Array:
        """Concatenates along any axis. The result has its largest part's layout, unless it is wanted `in_order`."""
        largest = max(parts, key=lambda part: math.prod(part.shape))
        ends = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
        shape = (*largest.shape[:axis], ends[-1], *largest.shape[axis + 1 :])
        whole = Array.new(shape, -1 if in_order else largest.innermost)
        for part, (first, end) in zip(parts, itertools.pairwise(ends), strict=True):
            target = whole.sliced(axis, first, end)
            if part.fills_its_storage and part.has_strides(target.strides):
                part.storage.within = whole.storage, target.offset
            else:
                self.copy(part, target)
        return whole

    def rows(self, x: Array) -> Tensor:
        """Returns an array of any rank as one line of pixels, whose channels are its last axis."""
        return self.tensor(self.reshape(x, (1, 1, math.prod(x.shape[:-1]), x.shape[-1])))

    def along_rows(self, kind: str, x: Array, bias: Place = ABSENT, scales: Place = ABSENT) -> Array:
        """Appends a step over the last axis that keeps the shape, such as a softmax."""
        rows = self.rows(x)
        out = self.step(StepSpec(kind, rows.shape, rows.shape), rows, bias=bias, scales=scales)
        return self.reshape(out.as_array(), x.shape)

    def matmul(self, a: Array, b: Array) -> Array:
        """Multiplies [B, M, K] by [B, K, N], as one 1x1 convolution for each of B."""
        if b.innermost == 1 and math.prod(b.shape) > math.prod(a.shape):  # The right side is copied, so keep it small.
            return self.matmul(b.transposed((0, 2, 1)), a.transposed((0, 2, 1))).transposed((0, 2, 1))
        out = Array.new((*a.shape[:2], b.shape[2]))
        kernels = self.copy(b)
        for at in range(a.shape[0]):
            x, y = (self.rows(each.sliced(0, at, at + 1)) for each in (a, out))
            self._steps.append(
                _BoundStep(StepSpec(Algorithm.DIRECT, x.shape, y.shape), x, y, kernel=kernels.sliced(0, at, at + 1))
            )
        return out

    def finish(self, outputs: Sequence[Tensor | Array]) -> Callable[..., list[jax.Array]]:
        for output in outputs:
            array = output.as_array() if isinstance(output, Tensor) else output
            is_ready = array.fills_its_storage and array.has_strides(dense_strides(array.shape))
            (array if is_ready else self.copy(array)).storage.buffer = self._new_buffer()
        self._merge_epilogues()
        links = self._links()
        offsets, scratch = lay_out(self._lives(links))

        def place(array: Tensor | Array) -> Place:
            storage, offset = located(array)
            if storage.buffer is not None:
                return Place(storage.buffer, offset)
            return ABSENT if storage in links else Place(self._buffers, offsets[storage] + offset)

        def view(tensor: Tensor | Place) -> View:
            if isinstance(tensor, Place):
                return View(tensor, 0)
            return View(place(tensor), tensor.resolved().storage.stride)

        code = []
        for step in self._steps:
            if isinstance(step, Loop):
                code += step.encode(place)
                continue
            layer, x, out, residual, kernel, bias, slopes, scales = step
            views = view(x), view(out), residual and view(residual)
            weights = kernel if isinstance(kernel, Place) else place(kernel)
            code += layer.encode(*views, weights, bias, slopes, scales, weights is kernel, out.storage in links)
        shapes = [output.shape for output in outputs]
        return lambda *arrays: library.run_program(code, arrays, shapes, scratch)

    def _new_buffer(self) -> int:
        self._buffers += 1
        return self._buffers - 1

    def _reads(self) -> collections.Counter[Storage]:
        return collections.Counter(located(array)[0] for step in self._steps for array in step.arrays[1:])

    def _merge_epilogues(self) -> None:
        """Merges elementwise steps into the epilogue of the step before them, where it can do their work."""
        reads = self._reads()
        for at in reversed(range(len(self._steps) - 1)):
            step, after = self._steps[at : at + 2]
            if isinstance(step, _BoundStep) and isinstance(after, _BoundStep) and (merged := step.with_epilogue(after)):
                self._steps[at : at + 2] = [merged] if reads[step.out.storage] == 1 else [step, after]

    def _links(self) -> set[Storage]:
        """Returns the maps that need no memory, since one step hands them to the next by rows."""
        reads = self._reads()
        runs: list[list[_BoundStep]] = []
        for step, after in itertools.pairwise(self._steps):
            if not isinstance(step, _BoundStep) or not isinstance(after, _BoundStep):
                continue
            is_only_reader = step.out == after.x and step.out.movable and reads[step.out.storage] == 1
            if is_only_reader and isinstance(after.kernel, Place) and chains.worth_chaining(step.layer, after.layer):
                if not runs or runs[-1][-1] is not step:
                    runs.append([step])
                runs[-1].append(after)
        links = set()
        for run in runs:
            breaks = chains.breaks([step.layer for step in run])
            links |= {step.out.storage for at, step in enumerate(run[:-1]) if at not in breaks}
        return links

    def _lives(self, links: set[Storage]) -> dict[Storage, list[int]]:
        """Returns when each storage in scratch is first and last used."""
        lives: dict[Storage, list[int]] = {}
        time = 0  # a whole chain runs at once
        for step in self._steps:
            for storage, _ in map(located, step.arrays):
                if storage.buffer is None and storage not in links:
                    lives.setdefault(storage, [time, time])[1] = time
            time += step.out.storage not in links
        return lives
