"""What one step of a program does, and its encoding for src/program.h."""

import enum
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jdl_kernels.cpu.library import kind_number
from jdl_kernels.cpu.products import Product
from jdl_kernels.geometry import Geometry, Shape

ALIGNMENT = 64  # bytes in a cache line
CACHE_LINE = ALIGNMENT // 4  # in floats
STEP_FIELDS = 49
ACTIVATIONS = ("linear", "leaky", "relu", "relu6", "logistic", "swish", "mish", "relie", "hard_swish", "hard_sigmoid")


class Algorithm(enum.StrEnum):
    """The kinds of step that compute a convolution."""

    DIRECT = "direct"
    WINOGRAD = "winograd"
    DEPTHWISE = "depthwise"


class Role(enum.IntEnum):
    """Which of a convolution's three arrays is computed from the other two. For a gradient, OUTPUT is the cotangent."""

    INPUT = 0
    KERNEL = 1
    OUTPUT = 2


class Place(NamedTuple):
    buffer: int
    offset: int = 0  # in elements of the buffer's dtype, which the kernels check


class View(NamedTuple):
    """A tensor in a buffer, with `stride` floats from one pixel to the next."""

    place: Place
    stride: int


class Rounding(NamedTuple):
    """Rounds to a multiple of `scale`, from `low` to `high` times it. That range holds 0."""

    scale: float
    low: int
    high: int


ABSENT = Place(-1)
POINTWISE = Geometry((1, 1), ((0, 0), (0, 0)), (1, 1))


class StepSpec(NamedTuple):
    """A step without its buffers. It computes rectify(activation(pool(operation(round(x))) + bias) + residual)."""

    kind: str  # the name that its header in src/ gives it
    input_shape: Shape
    output_shape: Shape
    window: Shape = (1, 1)
    geometry: Geometry = POINTWISE
    activation: str = "linear"
    tile: int = 0
    pooled: bool = False
    role: Role = Role.OUTPUT
    product: Product = Product.FLOAT32
    rounding: Rounding | None = None

    @property
    def packing(self) -> Hashable:
        """Layers with the same kernel and the same packing can share their packed weights."""
        return self.kind, self.tile, self.product, self.rounding

    @property
    def takes_integers(self) -> bool:
        """Whether its kernel is packed from int8 values and their scales."""
        return self.kind == Algorithm.DIRECT and self.product.has_integers

    def encode(
        self,
        x: View,
        out: View,
        residual: View | None = None,
        kernel: Place = ABSENT,
        bias: Place = ABSENT,
        slopes: Place = ABSENT,
        scales: Place = ABSENT,
        packed: bool = False,
        chained: bool = False,
    ) -> list[int]:
        strides, padding, dilation, groups = self.geometry
        code = [kind_number(self.kind), int(self.role)]
        for axis in range(2):
            code += [self.window[axis], strides[axis], dilation[axis], padding[axis][0]]
        code += [groups, self.tile, self.pooled, ACTIVATIONS.index(self.activation), int(self.product)]
        scale, low, high = self.rounding or (0, 0, 0)
        code += [int(np.float32(scale).view(np.int32)), low, high]
        views = (x, out, residual or View(ABSENT, 0))
        for view, shape in zip(views, (self.input_shape, self.output_shape, self.output_shape), strict=True):
            code += [*view.place, view.stride, *shape]
        return [*code, *kernel, *bias, *slopes, *scales, packed, chained]


def pool_layer(kind: str, x: Shape, window: Shape, geometry: Geometry) -> StepSpec:
    """Returns a step that reduces each window of the input shape `x` to one pixel."""
    return StepSpec(kind, x, (x[0], *geometry.output_size(x[1:3], window), x[3]), window, geometry)
