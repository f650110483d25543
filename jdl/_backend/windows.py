"""Padding and output sizes, for convolution and pooling alike."""

import numbers
from collections.abc import Sequence

import chex
import jax

from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError
from jdl_kernels.geometry import Geometry, Shape

Size = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]


def resolve_geometry(
    op: str, size: Shape, window: Shape, strides: Size, padding: Padding, dilation: Size = 1, *, ceil_mode: bool = False
) -> Geometry:
    """Turns a caller's options into explicit numbers, and checks that the window fits."""
    strides = checks.per_axis(op, "strides", strides, len(size))
    dilation = checks.per_axis(op, "kernel_dilation", dilation, len(size))
    pairs = resolve_padding(op, size, window, strides, padding, dilation)
    if ceil_mode:
        pairs = tuple(_rounded_up(*axis) for axis in zip(size, window, strides, pairs, strict=True))
    geometry = Geometry(strides, pairs, dilation)
    if any(isinstance(length, int) and length < 1 for length in geometry.output_size(size, window)):
        raise ShapeError(
            f"{op}: a window of {window} with dilation {dilation} does not fit an input of size {size} "
            f"with padding {pairs}"
        )
    return geometry


def resolve_padding(
    op: str, size: Shape, window: Shape, strides: Shape, padding: Padding, dilation: Shape
) -> tuple[tuple[int, int], ...]:
    """Returns a (before, after) pair for each axis."""
    if not isinstance(padding, str):
        return explicit_padding(op, padding, len(size))
    checks.choice(op, "padding", padding, ("HALF", "SAME", "VALID"))
    return tuple(_named(padding, *axis) for axis in zip(size, window, strides, dilation, strict=True))


def check_crop(op: str, size: object, offset: object, margins: object) -> None:
    if (size is None) == (margins is None) or (offset is not None and size is None):
        raise JdlError(f"{op}: pass either a size, with an optional offset, or margins")


def assert_output_shape(y: jax.Array, shape: Shape) -> None:
    """Skips symbolic sizes, which JAX may write differently, as max(h - 2, 0) for h - 2."""
    chex.assert_shape(y, [None if jax.export.is_symbolic_dim(length) else length for length in shape])


def _named(name: str, length: int, window: int, stride: int, dilation: int) -> tuple[int, int]:
    if name == "HALF":
        return (dilation * (window // 2),) * 2
    needed = (-(-length // stride) - 1) * stride + (window - 1) * dilation + 1 - length
    total = max(needed, 0) if name == "SAME" else 0
    return total // 2, total - total // 2


def explicit_padding(
    op: str, padding: int | Sequence[int | Sequence[int]], rank: int, name: str = "padding"
) -> tuple[tuple[int, int], ...]:
    axes = padding if isinstance(padding, Sequence) else [padding] * rank
    pairs = [tuple(axis) if isinstance(axis, Sequence) else (axis, axis) for axis in axes]
    sides_valid = all(isinstance(side, numbers.Integral) and side >= 0 for pair in pairs for side in pair)
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs) or not sides_valid:
        raise JdlError(
            f"{op}: {name} must be, in pixels, an integer of at least 0, or {rank} integers or "
            f"(before, after) pairs, not {padding!r}"
        )
    return tuple((int(before), int(after)) for before, after in pairs)


def _rounded_up(length: int, window: int, stride: int, padding: tuple[int, int]) -> tuple[int, int]:
    """Makes room for a last, partial window, unless it would start beyond the input."""
    before, after = padding
    extra = -(length + before + after - window) % stride
    last_start = length + after + extra - window
    return before, after + (extra if last_start < length else 0)
