"""Joins branches, by sum or along the channels. Nothing broadcasts."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp

from jdl._base import checks
from jdl._base.errors import ShapeError


def merge_sum(*xs: jax.Array, weights: jax.Array | Sequence[float] | None = None) -> jax.Array:
    """Adds arrays of exactly equal shape.

    Args:
        xs: the arrays.
        weights: [len(xs)] for one factor per array, or [len(xs), C] for one per array and channel.

    Example:
        >>> print(jdl.ops.merge_sum(jnp.ones(2), jnp.full(2, 10.0), weights=[2.0, 0.5]))
        [7. 7.]
    """
    arrays = _arrays("merge_sum", xs)
    shape = arrays[0].shape
    for index, x in enumerate(arrays):
        if x.shape != shape:
            raise ShapeError(f"merge_sum: path {index} has shape {x.shape}, but path 0 has shape {shape}")
    if weights is not None:
        factors = checks.array("merge_sum", "weights", weights)
        allowed = [(len(xs),), (len(xs), *shape[-1:])]
        if factors.shape not in allowed:
            raise ShapeError(f"merge_sum: weights must have shape {allowed[0]} or {allowed[1]}, not {factors.shape}")
        arrays = [
            checks.floats("merge_sum", f"weighted path {i}", x) * jnp.broadcast_to(factors[i].astype(x.dtype), shape)
            for i, x in enumerate(arrays)
        ]
    total = sum(arrays[1:], arrays[0])
    chex.assert_shape(total, shape)
    return total


def concat(*xs: jax.Array) -> jax.Array:
    """Joins arrays along their last axis, in order.

    Args:
        xs: the arrays. All their other axes must be equal.

    Example:
        >>> jdl.ops.concat(jnp.ones((1, 4, 6, 2)), jnp.ones((1, 4, 6, 3))).shape
        (1, 4, 6, 5)
    """
    arrays = _arrays("concat", xs)
    for index, x in enumerate(arrays):
        if x.ndim == 0 or x.shape[:-1] != arrays[0].shape[:-1]:
            raise ShapeError(
                f"concat: path {index} has shape {x.shape} and path 0 has shape {arrays[0].shape}, "
                "but only the channels may differ"
            )
    joined = jnp.concatenate(arrays, -1)
    chex.assert_axis_dimension(joined, -1, sum(x.shape[-1] for x in arrays))
    return joined


def _arrays(op: str, xs: Sequence[jax.Array]) -> list[jax.Array]:
    if not xs:
        raise ShapeError(f"{op}: needs at least one array")
    for index, x in enumerate(xs):
        # A list would be stacked into one array and come back as if it had been merged.
        if isinstance(x, list | tuple):
            raise ShapeError(f"{op}: path {index} is a {type(x).__name__}, not an array; write {op}(*arrays)")
    return [checks.array(op, f"path {index}", x) for index, x in enumerate(xs)]
