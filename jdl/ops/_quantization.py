"""The rounding of integer inference, in floats."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend import rounding
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError


def fake_quantize(
    x: jax.Array,
    scale: jax.typing.ArrayLike,
    zero_point: jax.typing.ArrayLike = 0,
    *,
    low: int = -128,
    high: int = 127,
) -> jax.Array:
    """Computes (clip(round(x / scale) + zero_point, low, high) - zero_point) * scale. Halves round to even.

    That is ONNX's QuantizeLinear and then DequantizeLinear, except that a NaN stays. The gradient passes straight
    through the rounding: it is 1 for x, or 0 where x is clipped, and the scale gets that of LSQ (Esser et al., 2020).

    On a CPU, `jdl.for_inference` multiplies in 8-bit integers where a convolution's input comes from this function,
    with one scale and at most 256 levels, and its kernel does too, with a scale for each filter and no zero point.

    Args:
        x: an array of any shape. The result has its dtype, and 16-bit floats are rounded in float32.
        scale: the step between two levels, above zero. It broadcasts to x.
        zero_point: the integer that stands for 0. It broadcasts to x.
        low: the lowest integer.
        high: the highest integer.

    Example:
        >>> print(jdl.ops.fake_quantize(jnp.array([-3.0, 0.3, 0.75, 200.0]), 0.5, low=0, high=255))
        [  0.    0.5   1.  127.5]
    """
    x = checks.floats("fake_quantize", "x", x)
    if not isinstance(low, numbers.Integral) or not isinstance(high, numbers.Integral) or low >= high:
        raise JdlError(f"fake_quantize: low and high must be integers with low < high, not {low!r} and {high!r}")
    if isinstance(scale, numbers.Real | np.ndarray) and not np.all(np.isfinite(scale) & (np.asarray(scale) > 0)):
        raise JdlError("fake_quantize: every scale must be finite and above zero")
    zero_point = _like(x, "zero_point", zero_point)
    return rounding.fake_quantize(x, _like(x, "scale", scale), low - zero_point, high - zero_point)


def _like(x: jax.Array, name: str, value: jax.typing.ArrayLike) -> jax.Array:
    """Gives a parameter the rank of x, and the dtype that x is rounded in."""
    array = checks.array("fake_quantize", name, value)
    sizes = zip(array.shape[::-1], x.shape[::-1], strict=False)
    if array.ndim > x.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise ShapeError(f"fake_quantize: {name} of shape {array.shape} does not broadcast to x of shape {x.shape}")
    return jnp.expand_dims(array.astype(x.dtype if x.dtype.itemsize > 4 else jnp.float32), range(x.ndim - array.ndim))
