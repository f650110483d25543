"""Maximum and average pooling. Padded cells never take part."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdl import _checks
from jdl._errors import ShapeError
from jdl.ops import _fused_primitive
from jdl.ops._dtypes import widen
from jdl.ops._fused_primitive import Arrays
from jdl.ops._windows import Padding, Size, assert_output_shape, resolve_geometry
from jdl_kernels import cpu
from jdl_kernels.geometry import Geometry, Shape


def max_pool(
    x: jax.Array,
    window_shape: Size,
    *,
    strides: Size | None = None,
    padding: Padding = "VALID",
    ceil_mode: bool = False,
) -> jax.Array:
    """The maximum of each window of x [N, H, W, C]. On a tie, the first cell gets the gradient.

    Args:
        strides: `window_shape` if None.
        padding: as in `conv2d`. Padded cells are ignored.
        ceil_mode: keep a last, partial window, as PyTorch and Caffe do.

    Example:
        >>> x = jnp.arange(5.0).reshape(1, 1, 5, 1)
        >>> print(jdl.ops.max_pool(x, (1, 2), ceil_mode=True).ravel())
        [1. 3. 4.]
    """
    x = _checks.floats("max_pool", "x", x, "NHWC")
    window, geometry = _resolve("max_pool", x, window_shape, strides, padding, ceil_mode)
    op = MaxPool(window, geometry)
    return op.formula([x])[0] if cpu.supports(x.shape, window, x.dtype, geometry) else _fused_primitive.run(op, x)[0]


@dataclasses.dataclass(frozen=True)
class MaxPool:
    window: Shape
    geometry: Geometry

    arity = 1

    def shapes(self, x: Shape) -> list[Shape]:
        return [(x[0], *self.geometry.output_size(x[1:3], self.window), x[3])]

    def formula(self, operands: Arrays) -> Arrays:
        return [_reduce(operands[0], -np.inf, lax.max, self.window, self.geometry)]

    def forward(self, operands: Arrays) -> Arrays:
        return [cpu.max_pool(operands[0], window=self.window, geometry=self.geometry)]

    def backward(self, operands: Arrays, statistics: Arrays, cotangent: jax.Array) -> Arrays:
        return [cpu.max_pool_gradient(operands[0], cotangent, window=self.window, geometry=self.geometry)]


def avg_pool(
    x: jax.Array,
    window_shape: Size,
    *,
    strides: Size | None = None,
    padding: Padding = "VALID",
    ceil_mode: bool = False,
) -> jax.Array:
    """The mean of the real cells of each window of x [N, H, W, C]. The options are those of `max_pool`.

    Example:
        >>> x = jnp.arange(5.0).reshape(1, 1, 5, 1)
        >>> print(jdl.ops.avg_pool(x, (1, 2), ceil_mode=True).ravel())
        [0.5 2.5 4. ]
    """
    x = _checks.floats("avg_pool", "x", x, "NHWC")
    window, geometry = _resolve("avg_pool", x, window_shape, strides, padding, ceil_mode)
    sums = _reduce(widen(x), 0.0, lax.add, window, geometry)
    rows, columns = (_real_cells(x.shape[1 + axis], axis, window, geometry) for axis in range(2))
    return (sums / (rows[None, :, None, None] * columns[None, None, :, None]).astype(sums.dtype)).astype(x.dtype)


def _resolve(
    op: str, x: jax.Array, window_shape: Size, strides: Size | None, padding: Padding, ceil_mode: bool
) -> tuple[Shape, Geometry]:
    size, window = x.shape[1:3], _checks.per_axis(op, "window_shape", window_shape, 2)
    geometry = resolve_geometry(op, size, window, window if strides is None else strides, padding, ceil_mode=ceil_mode)
    for length, outputs, extent, stride, (before, after) in zip(
        size, geometry.output_size(size, window), window, geometry.strides, geometry.padding, strict=True
    ):
        # The sizes may be symbolic, so they are compared only if the padding is as wide as a window.
        if before >= extent or (after >= extent and (outputs - 1) * stride - before >= length):
            raise ShapeError(f"{op}: with padding {geometry.padding}, a window of {window} would hold only padding")
    return window, geometry


def _real_cells(length: int, axis: int, window: Shape, geometry: Geometry) -> Any:
    """How many cells of each window along an axis lie in the input."""
    xp = np if isinstance(length, int) else jnp
    starts = xp.arange(geometry.output_size((length, length), window)[axis]) * geometry.strides[axis]
    starts -= geometry.padding[axis][0]
    return xp.minimum(starts + window[axis], length) - xp.maximum(starts, 0)


def _reduce(x: jax.Array, start: float, combine: Callable, window: Shape, geometry: Geometry) -> jax.Array:
    padding = ((0, 0), *geometry.padding, (0, 0))
    y = lax.reduce_window(x, np.array(start, x.dtype), combine, (1, *window, 1), (1, *geometry.strides, 1), padding)
    assert_output_shape(y, (x.shape[0], *geometry.output_size(x.shape[1:3], window), x.shape[3]))
    return y
