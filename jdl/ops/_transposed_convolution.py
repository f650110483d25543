"""Transposed convolution, computed as an ordinary one so that it runs on the same kernels."""

import numbers
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jdl._backend.activations import Activation, apply_activation, resolve_activation
from jdl._backend.convolution import check_channels, convolve
from jdl._backend.sharding import reshape_images
from jdl._backend.windows import Size, assert_output_shape, explicit_padding
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError
from jdl.ops._reorg import depth_to_space
from jdl_kernels import arithmetic

_OP = "conv_transpose2d"


class _Axis(NamedTuple):
    """One axis of the ordinary convolution, in which each pixel computes a block of `stride` results."""

    stride: int
    taps: int
    dilation: int
    padding: tuple[int, int]
    kernel_padding: tuple[int, int, int]  # Zeros before, after and between the kernel's taps.
    start: int  # The index of the first output that is kept.
    length: int


def conv_transpose2d(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    *,
    strides: Size = 1,
    padding: int | Sequence[int | Sequence[int]] = 0,
    output_padding: Size = 0,
    kernel_dilation: Size = 1,
    feature_group_count: int = 1,
    activation: Activation = "linear",
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """Computes activation(transposed convolution of x with kernel + bias), as PyTorch, ONNX and Caffe define it.

    Each pixel adds a copy of the kernel to the result. Along an axis, y[i * stride + k * dilation - before] +=
    x[i] @ kernel[k] (Dumoulin and Visin, 2016, arXiv:1603.07285). `jax.lax.conv_transpose` and Flax by default
    mirror the kernel instead. It runs as a `conv2d` with a filter for each position in a stride, whose results are
    interleaved (Shi et al., 2016, arXiv:1609.07009), so it multiplies no inserted zeros of the input.

    Args:
        x: [N, H, W, C]. The result has its dtype, to which the kernel and bias are cast.
        kernel: [height, width, C / feature_group_count, F]. From the w [C, F / groups, height, width] of PyTorch or
            ONNX, it is `w.transpose(2, 3, 0, 1)`, and with groups
            `np.concatenate(np.split(w, groups), 1).transpose(2, 3, 0, 1)`.
        bias: [F].
        strides: the step in the result between neighbouring pixels of x: one integer, or one for each axis.
        padding: what is cut off the result's edges: an int, or an int or a (before, after) pair for each axis.
        output_padding: what is then added at the bottom and the right: one integer, or one for each axis.
        kernel_dilation: the step between the kernel's taps: one integer, or one for each axis.
        feature_group_count: the number of groups of neighbouring channels and filters. One for each channel is
            depthwise.
        activation: a name that `jdl.ops.activate` knows, or a callable.
        precision: the precision of the products; by default JAX's setting.
        implementation: "xla", "native" or "pallas". None chooses for the device.

    Returns:
        [N, H', W', F], where H' = (H - 1) * stride + dilation * (height - 1) + 1 - before - after + output_padding.

    Example:
        >>> x = jnp.array([1.0, 10.0]).reshape(1, 1, 2, 1)
        >>> kernel = jnp.array([1.0, 2.0, 3.0]).reshape(1, 3, 1, 1)
        >>> print(jdl.ops.conv_transpose2d(x, kernel, strides=(1, 2)).ravel())
        [ 1.  2. 13. 20. 30.]
    """
    x = checks.floats(_OP, "x", x, "NHWC")
    kernel = checks.floats(_OP, "kernel", kernel, "HWIO")
    groups = checks.positive(_OP, "feature_group_count", feature_group_count)
    check_channels(_OP, x, kernel, groups)
    activation = resolve_activation(_OP, activation)
    if isinstance(padding, str):
        raise JdlError(f"{_OP}: padding must be given in pixels, since frameworks differ in what {padding!r} cuts off")
    rows, columns = map(
        _plan_axis,
        x.shape[1:3],
        kernel.shape[:2],
        checks.per_axis(_OP, "strides", strides, 2),
        checks.per_axis(_OP, "kernel_dilation", kernel_dilation, 2),
        explicit_padding(_OP, padding, 2),
        _output_padding(output_padding),
    )
    filters = kernel.shape[3]
    if bias is not None:
        bias = checks.per_channel(_OP, "bias", bias, filters).reshape(groups, 1, -1)
        bias = jnp.broadcast_to(bias, (groups, rows.stride * columns.stride, filters // groups)).ravel()
    # Other activations may mix channels, so they run after the blocks are moved out of the channels.
    elementwise = isinstance(activation, str) and activation in arithmetic.ACTIVATIONS
    blocks = convolve(
        _OP,
        "HW",
        x,
        _block_kernel(kernel, rows, columns, groups),
        bias,
        1,
        (rows.padding, columns.padding),
        (rows.dilation, columns.dilation),
        groups,
        activation if elementwise else "linear",
        precision,
        implementation,
    )
    y = _interleave(blocks, rows.stride, columns.stride, groups)
    y = y[:, rows.start : rows.start + rows.length, columns.start : columns.start + columns.length]
    assert_output_shape(y, (x.shape[0], rows.length, columns.length, filters))
    return y if elementwise else apply_activation(y, activation)


def _output_padding(value: Size) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(values) != 2 or not all(isinstance(each, numbers.Integral) and each >= 0 for each in values):
        raise JdlError(f"{_OP}: output_padding must be one integer of at least 0, or 2, not {value!r}")
    return tuple(map(int, values))


def _plan_axis(size: int, window: int, stride: int, dilation: int, cut: tuple[int, int], added: int) -> _Axis:
    extent = (window - 1) * dilation + 1
    beyond = extent - cut[1] + added  # The number of outputs from the last pixel's first tap onwards.
    length = (size - 1) * stride + beyond - cut[0]
    if isinstance(length, int) and min(size, length) < 1:
        raise ShapeError(f"{_OP}: an axis of {size} pixels, a window of {window} and padding {cut} leave no result")
    reach = -(-extent // stride)  # The number of input pixels that contribute to one block.
    skipped = min(cut[0] // stride, reach - 1)
    padding = (reach - 1 - skipped, max((beyond - 1) // stride, 0))
    start = cut[0] - skipped * stride
    if stride == 1:
        return _Axis(stride, window, dilation, padding, (0, 0, 0), start, length)
    return _Axis(stride, reach, 1, padding, (0, reach * stride - extent, dilation - 1), start, length)


def _block_kernel(kernel: jax.Array, rows: _Axis, columns: _Axis, groups: int) -> jax.Array:
    """Returns a kernel whose filters are ordered by group, row in the block, column in the block, and filter."""
    inputs = kernel.shape[2]
    kernel = lax.pad(
        kernel, jnp.zeros((), kernel.dtype), (rows.kernel_padding, columns.kernel_padding, *[(0, 0, 0)] * 2)
    )
    kernel = kernel.reshape(rows.taps, rows.stride, columns.taps, columns.stride, inputs, groups, -1)
    return lax.rev(kernel, (0, 2)).transpose(0, 2, 4, 5, 1, 3, 6).reshape(rows.taps, columns.taps, inputs, -1)


def _interleave(blocks: jax.Array, rows: int, columns: int, groups: int) -> jax.Array:
    if rows == columns == 1:
        return blocks
    if rows == columns and groups == 1:
        return depth_to_space(blocks, rows)
    _, height, width, channels = blocks.shape
    filters = channels // (rows * columns)
    blocks = reshape_images(blocks, height, width, groups, rows, columns, filters // groups)
    return reshape_images(blocks.transpose(0, 1, 4, 2, 5, 3, 6), height * rows, width * columns, filters)
