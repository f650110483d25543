"""ONNX's operators on quantised integers, and the roundings of floats that jdl puts in their place where it can."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdl import ops
from jdl._imported.operators._operator import Array, AxisOf, require
from jdl._imported.operators._spatial import conv_options

FAKE_QUANTIZE = "jdl.FakeQuantize"
DYNAMIC_FAKE_QUANTIZE = "jdl.DynamicFakeQuantize"
ROUNDINGS = (FAKE_QUANTIZE, DYNAMIC_FAKE_QUANTIZE)

# The dtype that holds each of ONNX's integer types, and its range.
_TYPES = {
    2: ("uint8", 0, 255),
    3: ("int8", -128, 127),
    4: ("uint16", 0, 65535),
    5: ("int16", -32768, 32767),
    21: ("int8", 0, 15),
    22: ("int8", -8, 7),
}


def integer_type(zero: Array, output_dtype: int = 0) -> tuple[str, int, int]:
    """The dtype and the range of QuantizeLinear's result."""
    name = "uint8" if zero is None else zero.dtype.name
    number = output_dtype or next((number for number, each in _TYPES.items() if each[0] == name), None)
    require(number in _TYPES, "quantising to anything but integers of 4, 8 or 16 bits")
    return _TYPES[number or 0]


def _spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """Gives a scale or a zero point the rank of x."""
    if block_size and parameter.size > 1:
        return parameter.take(np.arange(x.shape[axis]) // block_size, axis)
    if parameter.ndim == x.ndim > 1:
        return parameter
    shape = [1] * x.ndim
    if parameter.size > 1:
        shape[axis] = x.shape[axis]
    return parameter.reshape(shape)


def _centred(x: Array, zero: Array, axis: int, dtype: str, block_size: int = 0) -> Array:
    return x.astype(dtype) - (0 if zero is None else _spread(zero, x, axis, block_size).astype(dtype))


def _quantize(
    x: Array,
    scale: Array,
    zero: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    xp: ModuleType,
) -> Array:
    dtype, low, high = integer_type(zero, output_dtype)
    offset = 0 if zero is None else _spread(zero, x, axis, block_size).astype("float32")
    steps = xp.round(x.astype("float32") / _spread(scale, x, axis, block_size))
    return xp.clip(steps + offset, low, high).astype(dtype)


def _dequantize(
    x: Array, scale: Array, zero: Array = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    return _centred(x, zero, axis, "float32", block_size) * _spread(scale, x, axis, block_size)


def _dynamic_levels(x: Array, axis: int | None, xp: ModuleType) -> tuple[Array, Array]:
    """The scale and the zero point with which 0 to 255 cover the values and 0."""
    low, high = (each.astype("float32") for each in (x.min(axis, initial=0), x.max(axis, initial=0)))
    scale = xp.where(high > low, (high - low) / np.float32(255), np.float32(1))
    return scale, xp.round(-low / scale)


def _dynamic_quantize(x: Array, *, xp: ModuleType) -> list[Array]:
    scale, zero = _dynamic_levels(x, None, xp)
    return [_quantize(x, scale, zero.astype("uint8"), xp=xp), scale, zero.astype("uint8")]


def _matmul_integer(a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Array:
    return jnp.matmul(_centred(a, a_zero, -2, "int32"), _centred(b, b_zero, -1, "int32"))


def _conv_integer(x: Array, kernel: Array, x_zero: Array = None, kernel_zero: Array = None, **window: Any) -> Array:
    options = conv_options(kernel.shape, x.shape[2:], **window)
    x, kernel = _centred(x, x_zero, 1, "int32"), _centred(kernel, kernel_zero, 0, "int32")
    strides, dilations = options.pop("strides"), options.pop("kernel_dilation")
    return jax.lax.conv_general_dilated(x, kernel, strides, rhs_dilation=dilations, **options)


def _fake_quantize(
    x: Array, *, scale: Sequence[float], zero: Sequence[int], low: int, high: int, axis: int, axis_of: AxisOf
) -> Array:
    axis = axis_of(axis) if len(scale) > 1 else 0
    scales, zeros = (_spread(np.array(each, np.float32), x, axis) for each in (scale, zero))
    return ops.fake_quantize(x, scales, zeros, low=low, high=high)


def _dynamic_fake_quantize(x: Array, *, runs: int) -> Array:
    levels = _dynamic_levels(jax.lax.stop_gradient(x).reshape(runs, -1), 1, jnp)
    scale, zero = (jnp.expand_dims(each.repeat(len(x) // runs), range(1, x.ndim)) for each in levels)
    return ops.fake_quantize(x, scale, zero, low=0, high=255)


ELEMENTWISE: dict[str, Callable[..., Any]] = {DYNAMIC_FAKE_QUANTIZE: _dynamic_fake_quantize}
ALONG_AXES: dict[str, Callable[..., Any]] = {FAKE_QUANTIZE: _fake_quantize}
IN_FILE_LAYOUT: dict[str, Callable[..., Any]] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _matmul_integer,
    "QuantizeLinear": _quantize,
}
