"""An elementwise step on strided arrays, and its encoding for src/loop.h."""

from collections.abc import Callable
from typing import NamedTuple

from jdl_kernels.cpu.steps import ACTIVATIONS, STEP_FIELDS, Place
from jdl_kernels.cpu.tensors import Array, merged_axes

OPERATIONS = ("copy", "add", "sub", "mul", "div", "max", "min", "gelu", "tanh_gelu")
MAX_AXES = 6  # that are longer than 1

_KIND = -1


class Loop(NamedTuple):
    """Computes out = operation(a, b) for arrays of one shape. A copy applies a's activation. A GELU ignores b."""

    operation: str
    out: Array
    a: Array
    b: Array

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.out, self.a, self.b

    def encode(self, place: Callable[[Array], Place]) -> list[int]:
        order = sorted(range(len(self.out.shape)), key=lambda axis: -self.out.strides[axis])
        arrays = [array.transposed(order) for array in self.arrays]
        axes = merged_axes(arrays[0].shape, [array.strides for array in arrays])
        # The columns are contiguous in the output. The rows are so in an input that must be transposed.
        columns = axes.pop() if axes and axes[-1][1][0] == 1 else (1, (1, 0, 0))
        scattered = [at for at, stride in enumerate(columns[1]) if stride > 1]
        axes.sort(key=lambda axis: any(axis[1][at] == 1 for at in scattered))
        sizes, strides = zip(*[(1, (0, 0, 0))] * (MAX_AXES - 1 - len(axes)), *axes, columns, strict=True)
        code = [_KIND, OPERATIONS.index(self.operation), ACTIVATIONS.index(self.a.activation), *sizes]
        for at, array in enumerate(self.arrays):
            code += [*place(array), *(each[at] for each in strides)]
        return code + [0] * (STEP_FIELDS - len(code))
