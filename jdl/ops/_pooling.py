"""Maximum and average pooling. Padded cells take part only where an average is asked to count them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdl._backend import fused_primitive
from jdl._backend.dtypes import widen
from jdl._backend.pooling import MaxPool, reduce_windows
from jdl._backend.windows import Padding, Size, resolve_geometry, resolve_padding
from jdl._base import checks
from jdl._base.errors import ShapeError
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
    """Takes the maximum of each window. On a tie, the first cell gets the gradient.

    Args:
        x: the input, [N, H, W, C].
        window_shape: the window's size: one integer, or (height, width).
        strides: the step between windows; `window_shape` if None.
        padding: an int, an int or a (before, after) pair for each axis, "VALID", "SAME", or "HALF", which is half the
            window on both sides. Padded cells are ignored.
        ceil_mode: keep a last, partial window, as PyTorch and Caffe do.

    Example:
        >>> x = jnp.arange(5.0).reshape(1, 1, 5, 1)
        >>> print(jdl.ops.max_pool(x, (1, 2), ceil_mode=True).ravel())
        [1. 3. 4.]
    """
    x = checks.floats("max_pool", "x", x, "NHWC")
    window, geometry = _resolve("max_pool", x, window_shape, strides, padding, ceil_mode)
    op = MaxPool(window, geometry)
    unsupported = cpu.why_unsupported(x.shape, window, x.dtype, geometry)
    return op.formula([x])[0] if unsupported else fused_primitive.run(op, x)[0]


def avg_pool(
    x: jax.Array,
    window_shape: Size,
    *,
    strides: Size | None = None,
    padding: Padding = "VALID",
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> jax.Array:
    """Takes the mean of each window.

    Args:
        x: the input, [N, H, W, C].
        window_shape: the window's size: one integer, or (height, width).
        strides: the step between windows; `window_shape` if None.
        padding: an int, an int or a (before, after) pair for each axis, "VALID", "SAME", or "HALF", which is half the
            window on both sides.
        ceil_mode: keep a last, partial window, as PyTorch and Caffe do.
        count_padding: count padded cells as zeros, as Caffe does and PyTorch does by default. It is the
            `count_include_pad` of PyTorch and ONNX. What `ceil_mode` adds beyond the padding never counts.

    Example:
        >>> x = jnp.arange(5.0).reshape(1, 1, 5, 1)
        >>> print(jdl.ops.avg_pool(x, (1, 2), ceil_mode=True).ravel())
        [0.5 2.5 4. ]
        >>> print(jdl.ops.avg_pool(x + 1, (1, 2), padding=(0, 1), count_padding=True).ravel())
        [0.5 2.5 4.5]
    """
    x = checks.floats("avg_pool", "x", x, "NHWC")
    window, geometry = _resolve("avg_pool", x, window_shape, strides, padding, ceil_mode)
    sums = reduce_windows(widen(x), 0.0, lax.add, window, geometry)
    counted = resolve_padding(
        "avg_pool", x.shape[1:3], window, geometry.strides, padding if count_padding else 0, (1, 1)
    )
    rows, columns = (_counted_cells(x.shape[1 + axis], axis, window, geometry, counted[axis]) for axis in range(2))
    return (sums / (rows[None, :, None, None] * columns[None, None, :, None]).astype(sums.dtype)).astype(x.dtype)


def _resolve(
    op: str, x: jax.Array, window_shape: Size, strides: Size | None, padding: Padding, ceil_mode: bool
) -> tuple[Shape, Geometry]:
    size = x.shape[1:3]
    window = checks.per_axis(op, "window_shape", window_shape, 2)
    geometry = resolve_geometry(op, size, window, window if strides is None else strides, padding, ceil_mode=ceil_mode)
    for length, outputs, extent, stride, (before, after) in zip(
        size, geometry.output_size(size, window), window, geometry.strides, geometry.padding, strict=True
    ):
        # The sizes may be symbolic, so they are compared only if the padding is as wide as a window.
        if before >= extent or (after >= extent and (outputs - 1) * stride - before >= length):
            raise ShapeError(f"{op}: with padding {geometry.padding}, a window of {window} would hold only padding")
    return window, geometry


def _counted_cells(
    length: int, axis: int, window: Shape, geometry: Geometry, margins: tuple[int, int]
) -> np.ndarray | jax.Array:
    """How many cells of each window along an axis lie in the input or in the margins before and after it."""
    xp = np if isinstance(length, int) else jnp
    starts = xp.arange(geometry.output_size((length, length), window)[axis]) * geometry.strides[axis]
    starts -= geometry.padding[axis][0]
    return xp.minimum(starts + window[axis], length + margins[1]) - xp.maximum(starts, -margins[0])
