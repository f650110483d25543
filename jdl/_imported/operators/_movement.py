"""Operators that move values about, and those that make constants."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdl._base.checks import MAX_VALUES
from jdl._base.errors import JdlError
from jdl._imported.graph import MAX_COMPUTED_VALUES, check_size
from jdl._imported.operators._operator import Array, AxisOf, fixed, integers, require

SWAP_LAST_AXES = "jdl.SwapLastAxes"  # a Transpose for a value of any rank


def _check_result(shape: Sequence[int], xp: ModuleType) -> None:
    check_size(shape, MAX_COMPUTED_VALUES if xp is np else MAX_VALUES)


def reshaped(old: Sequence[int], shape: Array, allowzero: int = 0) -> tuple[int, ...]:
    """The shape that Reshape gives."""
    wanted = integers("shape", shape)
    new = [old[axis] if length == 0 and not allowzero else length for axis, length in enumerate(wanted)]
    if new.count(-1) == 1 and (others := -math.prod(new)):
        new[new.index(-1)] = math.prod(old) // others
    if math.prod(new) != math.prod(old) or min(new, default=0) < 0:
        raise JdlError(f"a value of shape {list(old)} cannot take the shape {wanted}")
    return tuple(new)


def _flatten(x: Array, *, axis: int = 1) -> Array:
    require(abs(axis) <= x.ndim, f"axis {axis} of a value with {x.ndim} axes")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _concat(*xs: Array, axis: int, axis_of: AxisOf, xp: ModuleType) -> Array:
    _check_result([sum(x.size for x in xs)], xp)
    return xp.concatenate(xs, axis_of(axis))


def _sliced(x: Array, axis: int, part: slice) -> Array:
    start, end, step = part.indices(x.shape[axis])
    if isinstance(x, jax.Array) and step > 0:  # JAX's indexing would make a gather of a step
        return jax.lax.slice_in_dim(x, start, max(start, end), min(step, max(x.shape[axis], 1)), axis)
    return x[(slice(None),) * axis + (part,)]


def _slice(x: Array, starts: Array, ends: Array, axes: Array = None, steps: Array = None, *, axis_of: AxisOf) -> Array:
    starts = integers("starts", starts)
    axes = range(len(starts)) if axes is None else integers("axes", axes)
    steps = [1] * len(starts) if steps is None else integers("steps", steps)
    for axis, start, end, step in zip(axes, starts, integers("ends", ends), steps, strict=True):
        if (start, step) != (0, 1) or end < MAX_VALUES:
            x = _sliced(x, axis_of(axis), slice(max(start, -x.shape[axis_of(axis)]), end, step))
    return x


def _split(
    x: Array, split: Array = None, *, axis: int = 0, num_outputs: int = 0, output_count: int, axis_of: AxisOf
) -> list[Array]:
    axis = axis_of(axis)
    length = x.shape[axis]
    if split is None:
        ends = np.minimum(-(-length // output_count) * np.arange(output_count + 1), length)
    else:
        ends = np.cumsum([0, *integers("split", split)])
    if ends[-1] != length or len(ends) != output_count + 1 or (np.diff(ends) < 0).any():
        raise JdlError(f"it cannot split a length of {length} into {output_count} parts of {np.diff(ends).tolist()}")
    return [_sliced(x, axis, slice(ends[at], ends[at + 1])) for at in range(output_count)]


def _pad(
    x: Array,
    pads: Array,
    value: Array = None,
    axes: Array = None,
    *,
    mode: str = "constant",
    axis_of: AxisOf,
    xp: ModuleType,
) -> Array:
    require(mode in ("constant", "reflect", "edge", "wrap"), f"the mode {mode!r}")
    axes = range(x.ndim) if axes is None else integers("axes", axes)
    widths = [(0, 0)] * x.ndim
    for axis, (before, after) in zip(axes, np.reshape(integers("pads", pads), (2, -1)).T.tolist(), strict=True):
        if min(before, after) < 0:
            require(min(before, 0) + min(after, 0) + x.shape[axis_of(axis)] >= 0, "cutting off more than there is")
            x = _sliced(x, axis_of(axis), slice(max(-before, 0), after if after < 0 else None))
        if max(before, after) > 0:
            widths[axis_of(axis)] = (max(before, 0), max(after, 0))
    _check_result([length + sum(width) for length, width in zip(x.shape, widths, strict=True)], xp)
    if mode != "constant":
        require(all(max(width) <= 4 * length for length, width in zip(x.shape, widths, strict=True)), "so wide a pad")
        return xp.pad(x, widths, mode)
    return xp.pad(x, widths, constant_values=0 if value is None else fixed("value", value).item())


def _expand(x: Array, shape: Array, *, xp: ModuleType) -> Array:
    check_size(integers("shape", shape), MAX_VALUES)
    shape = np.broadcast_shapes(x.shape, tuple(integers("shape", shape)))
    _check_result(shape, xp)
    return xp.broadcast_to(x, shape)


def _tile(x: Array, repeats: Array, *, xp: ModuleType) -> Array:
    repeats = integers("repeats", repeats)
    shape = [length * count for length, count in zip(x.shape, repeats, strict=True)]
    _check_result(shape, xp)
    # Unlike a tile, a broadcast can be exported in any dtype.
    blocks = [length for pair in zip(repeats, x.shape, strict=True) for length in pair]
    return xp.broadcast_to(xp.expand_dims(x, tuple(range(0, 2 * x.ndim, 2))), blocks).reshape(shape)


def _checked(indices: Array, length: int) -> Array:
    """JAX does not raise for an index that is out of range."""
    if isinstance(indices, np.ndarray) and indices.size and not -length <= indices.min() <= indices.max() < length:
        raise JdlError(f"an index is out of range for a length of {length}")
    return indices + length * (indices < 0)


def _gather(x: Array, indices: Array, *, axis: int = 0, xp: ModuleType) -> Array:
    _check_result([x.size // max(x.shape[axis], 1), indices.size], xp)
    indices = _checked(indices, x.shape[axis])
    if isinstance(x, jax.Array) and isinstance(indices, np.integer):
        return jax.lax.index_in_dim(x, int(indices), axis % x.ndim, keepdims=False)
    return xp.take(x, indices, axis, mode="clip")


def _gather_elements(x: Array, indices: Array, *, axis: int = 0, xp: ModuleType) -> Array:
    indices = _checked(indices, x.shape[axis])
    for other in set(range(x.ndim)) - {axis % x.ndim}:
        x = _sliced(x, other, slice(indices.shape[other]))
    return np.take_along_axis(x, indices, axis) if xp is np else jnp.take_along_axis(x, indices, axis, mode="clip")


def _gather_nd(x: Array, indices: Array, *, batch_dims: int = 0, xp: ModuleType) -> Array:
    end = batch_dims + indices.shape[-1]
    _check_result([*indices.shape[:-1], *x.shape[end:]], xp)
    if x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise JdlError(f"its data {list(x.shape)} and its indices {list(indices.shape)} must share their batch axes")
    places = [_checked(indices[..., at], x.shape[batch_dims + at]) for at in range(indices.shape[-1])]
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return xp.asarray(x)[(*batches, *places)]


def _scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none", xp: ModuleType) -> Array:
    """This is how PyTorch exports an assignment to a slice."""
    require(reduction == "none", f"the reduction {reduction!r}")
    where = tuple(_checked(indices[..., axis], x.shape[axis]) for axis in range(indices.shape[-1]))
    if xp is not np:
        return jnp.asarray(x).at[where].set(updates)
    x = x.copy()
    x[where] = updates
    return x


def _range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, end, step = (fixed("bounds", each).item() for each in (start, limit, delta))
    count = max(math.ceil((end - first) / step), 0)
    check_size([count])
    return (first + step * np.arange(count)).astype(start.dtype)


def _constant_of_shape(shape: Array, *, value: Array = None) -> Array:
    check_size(shape := integers("shape", shape))
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape)


def _shape(shape: Sequence[int], *, start: int = 0, end: int | None = None) -> Array:
    return np.array(shape[start:end], np.int64)


def _squeeze(x: Array, axes: Array = None, *, xp: ModuleType) -> Array:
    return xp.squeeze(x, None if axes is None else tuple(integers("axes", axes)))


ALONG_AXES: dict[str, Callable[..., Any]] = {"Concat": _concat, "Pad": _pad, "Slice": _slice, "Split": _split}
OF_SHAPES: dict[str, Callable[..., Any]] = {
    "Shape": _shape,
    "Size": lambda shape: np.array(math.prod(shape), np.int64),
}
IN_FILE_LAYOUT: dict[str, Callable[..., Any]] = {
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Range": _range,
    "Reshape": lambda x, shape, *, allowzero=0: x.reshape(reshaped(x.shape, shape, allowzero)),
    "ScatterND": _scatter_nd,
    "Squeeze": _squeeze,
    SWAP_LAST_AXES: lambda x: x.mT if x.ndim > 1 else x,
    "Tile": _tile,
    "Transpose": lambda x, *, perm=None, xp: xp.transpose(x, perm),
    "Unsqueeze": lambda x, axes, *, xp: xp.expand_dims(x, tuple(integers("axes", axes))),
}
