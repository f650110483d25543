"""Nearest and bilinear resizing, with each framework's rule for where an output pixel lies in the input."""

import functools
import math
import numbers
from collections.abc import Sequence

import chex
import jax
import numpy as np
from jax import lax

from jdl._backend.dtypes import widen
from jdl._backend.resize_rules import check_rule, nearest_pixels, source_positions
from jdl._backend.sharding import per_shard
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError
from jdl.ops._resample import upsample


def resize(
    x: jax.Array,
    size: Size,
    *,
    method: str = "nearest",
    rule: str | None = None,
    rounding: str | None = None,
    scale: float | Sequence[float] | None = None,
) -> jax.Array:
    """Resizes each image as a named framework does, without antialiasing.

    Along an axis of n pixels that becomes m, with s = m / n, output pixel i reads the input at a position p, which is
    clamped to [0, n - 1]. "bilinear" interpolates between the two pixels around p, and "nearest" rounds p:

        rule                           bilinear p              nearest pixel
        "pytorch", "opencv"            (i + 0.5) / s - 0.5     floor(i / s)
        "tensorflow2"                  (i + 0.5) / s - 0.5     floor((i + 0.5) / s)
        "tensorflow1"                  i / s                   floor(i / s)
        "pytorch_align_corners"        i (n - 1) / (m - 1)     PyTorch has none
        "tensorflow1_align_corners"    i (n - 1) / (m - 1)     floor(p + 0.5)

    "opencv" is INTER_NEAREST and INTER_LINEAR on floats, and PyTorch's "nearest-exact" is "tensorflow2". Cubic resizing
    and ONNX's "tf_crop_and_resize" are not supported.

    Where p falls on the border of two pixels, floating-point rounding decides, so each rule repeats its framework's
    arithmetic. A nearest resize that repeats every pixel equally is `upsample`, and is fused like it.

    Args:
        x: the input, [N, H, W, C]. "nearest" takes any dtype, and "bilinear" floating-point ones.
        size: the result's size: one integer, or (height, width).
        method: "nearest" or "bilinear".
        rule: a name from the table, or a `coordinate_transformation_mode` of ONNX's Resize: "half_pixel",
            "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric" or "tf_half_pixel_for_nn".
            It may be None only for a nearest resize by whole factors, which then repeats each pixel.
        rounding: the `nearest_mode` of ONNX's Resize: "floor", "ceil", "round_prefer_floor" (ONNX's default) or
            "round_prefer_ceil". A nearest resize by one of ONNX's rules needs it, and no other resize takes it.
        scale: s, where the original was given a factor (PyTorch's `scale_factor`, OpenCV's `fx` and `fy`, ONNX's
            `scales`) and rounded the size from it: one number, or (rows, columns). None is m / n.

    Returns:
        [N, *size, C], in the dtype of x.

    Example:
        >>> x = jnp.array([0.0, 4.0]).reshape(1, 1, 2, 1)
        >>> print(jdl.ops.resize(x, (1, 4), method="bilinear", rule="pytorch").ravel())
        [0. 1. 3. 4.]
        >>> print(jdl.ops.resize(x, (1, 4), method="bilinear", rule="tensorflow1").ravel())
        [0. 2. 4. 4.]
    """
    check_rule("resize", method, rule, rounding)
    x = (checks.array if method == "nearest" else checks.floats)("resize", "x", x, "NHWC")
    size = checks.per_axis("resize", "size", size, 2)
    if not all(isinstance(length, int) and length > 0 for length in x.shape[1:3]):
        raise ShapeError(f"resize: x must have a fixed height and width of at least 1, but its shape is {x.shape}")
    axes = list(zip(x.shape[1:3], size, _scales(scale, x.shape[1:3], size), strict=True))
    if rule is None:
        if scale is not None or any(new % old for old, new, _ in axes):
            raise JdlError(
                f"resize: frameworks pick different pixels from {x.shape[1:3]} to {size}, so name one, "
                'such as rule="pytorch"'
            )
        y = upsample(x, [new // old for old, new, _ in axes])
    elif method == "nearest":
        y = _nearest(x, [nearest_pixels(rule, rounding, *axis) for axis in axes])
    else:
        y = per_shard(functools.partial(_bilinear, positions=[source_positions(rule, *axis) for axis in axes]), x)
    chex.assert_shape(y, (x.shape[0], *size, x.shape[3]))
    return y


def _scales(scale: float | Sequence[float] | None, old: Sequence[int], new: Sequence[int]) -> Sequence[float | None]:
    if scale is None:
        return None, None
    scales = tuple(scale) if isinstance(scale, Sequence) else (scale, scale)
    if len(scales) != 2 or not all(isinstance(each, numbers.Real) and 0 < each < math.inf for each in scales):
        raise JdlError(f"resize: scale must be one positive number or 2, not {scale!r}")
    if any(abs(length * each - resized) > 1 for length, each, resized in zip(old, scales, new, strict=True)):
        raise ShapeError(f"resize: a scale of {scale} does not take {tuple(old)} to {tuple(new)}")
    return [float(each) for each in scales]


def _nearest(x: jax.Array, pixels: list[np.ndarray]) -> jax.Array:
    axes = list(zip(x.shape[1:3], pixels, strict=True))
    if all(np.array_equal(chosen, np.arange(length).repeat(len(chosen) // length)) for length, chosen in axes):
        return upsample(x, [len(chosen) // length for length, chosen in axes])
    return per_shard(lambda x: _take(_take(x, pixels[0], 1), pixels[1], 2), x)


def _bilinear(x: jax.Array, positions: list[np.ndarray]) -> jax.Array:
    y = widen(x)
    for axis, position in enumerate(positions, 1):
        below = np.floor(position)
        share = np.expand_dims(position - below, tuple({0, 1, 2, 3} - {axis})).astype(y.dtype)
        first = _take(y, below, axis)
        y = first * (1 - share) + _take(y, np.ceil(position), axis) * share if share.any() else first
    return y.astype(x.dtype)


def _take(x: jax.Array, pixels: np.ndarray, axis: int) -> jax.Array:
    if np.array_equal(pixels, np.arange(x.shape[axis])):
        return x
    return lax.gather(
        x,
        pixels.astype(np.int32)[:, None],
        lax.GatherDimensionNumbers(tuple(other for other in range(4) if other != axis), (axis,), (axis,)),
        (*x.shape[:axis], 1, *x.shape[axis + 1 :]),
        indices_are_sorted=True,
        mode="promise_in_bounds",
    )
