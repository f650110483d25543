"""Max pooling as an op with CPU kernels, and the windowed reduction that is its formula."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax import lax

from jdl._backend.fused_primitive import Arrays
from jdl._backend.windows import assert_output_shape
from jdl_kernels import cpu
from jdl_kernels.geometry import Geometry, Shape


@dataclasses.dataclass(frozen=True)
class MaxPool:
    window: Shape
    geometry: Geometry

    arity = 1

    def shapes(self, x: Shape) -> list[Shape]:
        return [(x[0], *self.geometry.output_size(x[1:3], self.window), x[3])]

    def formula(self, operands: Arrays) -> Arrays:
        return [reduce_windows(operands[0], -np.inf, lax.max, self.window, self.geometry)]

    def forward(self, operands: Arrays) -> Arrays:
        return [cpu.max_pool(operands[0], window=self.window, geometry=self.geometry)]

    def backward(self, operands: Arrays, statistics: Arrays, cotangent: jax.Array) -> Arrays:
        return [cpu.max_pool_gradient(operands[0], cotangent, window=self.window, geometry=self.geometry)]


def reduce_windows(x: jax.Array, start: float, combine: Callable, window: Shape, geometry: Geometry) -> jax.Array:
    padding = ((0, 0), *geometry.padding, (0, 0))
    y = lax.reduce_window(x, np.array(start, x.dtype), combine, (1, *window, 1), (1, *geometry.strides, 1), padding)
    assert_output_shape(y, (x.shape[0], *geometry.output_size(x.shape[1:3], window), x.shape[3]))
    return y
