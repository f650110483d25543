"""Attention that reads a few points of several maps."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.dtypes import widen
from jdl._backend.sharding import per_shard
from jdl._base import checks
from jdl._base.errors import ShapeError

_OP = "deformable_attention"


def deformable_attention(values: Sequence[jax.Array], locations: jax.Array, weights: jax.Array) -> jax.Array:
    """Computes multi-scale deformable attention (Zhu et al., 2020, arXiv:2010.04159).

    Each head of each query reads P points from each of L maps, and sums them with its weights. The maps are
    interpolated bilinearly and are zero outside, as in `grid_sample`. Gradients reach all three arguments.

    Args:
        values: a list of L maps, each [N, height, width, heads, D].
        locations: [N, Q, heads, L, P, 2], as (x, y) in fractions: (0, 0) is a map's top left corner, and (1, 1) its
            bottom right.
        weights: [N, Q, heads, L, P], usually after a softmax over each head's L * P points.

    Returns:
        [N, Q, heads * D], in the dtype of the values.

    Example:
        >>> values = [jnp.array([2.0, 4.0]).reshape(1, 1, 2, 1, 1)]
        >>> locations = jnp.array([[0.25, 0.5], [0.5, 0.5]]).reshape(1, 1, 1, 1, 2, 2)
        >>> print(jdl.ops.deformable_attention(values, locations, jnp.full((1, 1, 1, 1, 2), 0.5)))
        [[[2.5]]]
    """
    if not isinstance(values, Sequence) or not values:
        raise ShapeError(f"{_OP}: values must be a list of maps, each [N, height, width, heads, D]")
    values = [checks.floats(_OP, f"map {index}", each, "NHWGD") for index, each in enumerate(values)]
    locations, weights = checks.floats(_OP, "locations", locations), checks.floats(_OP, "weights", weights)
    images, _, _, heads, depth = values[0].shape
    if any((each.shape[0], *each.shape[3:]) != (images, heads, depth) or 0 in each.shape[1:3] for each in values):
        raise ShapeError(f"{_OP}: the maps must have pixels, and share N, heads and D: {[v.shape for v in values]}")
    fits = weights.ndim == 5 and (weights.shape[0], *weights.shape[2:4]) == (images, heads, len(values))
    if not fits or locations.shape != (*weights.shape, 2):
        shape = f"{images}, Q, {heads}, {len(values)}, P"
        raise ShapeError(
            f"{_OP}: these values need locations [{shape}, 2] and weights [{shape}], not {locations.shape} and "
            f"{weights.shape}"
        )
    dtype = widen(values[0]).dtype
    arrays = locations.astype(dtype), weights.astype(dtype), *values
    y = per_shard(_attend, *arrays, batched=range(len(arrays)))
    chex.assert_shape(y, (*weights.shape[:2], heads * depth))
    return y


@jax.jit
@jax.vmap
def _attend(locations: jax.Array, weights: jax.Array, *values: jax.Array) -> jax.Array:
    """One gather from all the maps, and one product. On a CPU that is faster than a `grid_sample` for each map."""
    queries, heads, levels, points = weights.shape
    depth, dtype = values[0].shape[3], weights.dtype
    table = jnp.concatenate([each.reshape(-1, depth).astype(dtype) for each in values])
    # The arrays below are [Q, heads, L, P, 4], where the last axis has the four pixels around a point.
    heights, widths = np.array([each.shape[:2] for each in values], np.int32).T.reshape(2, 1, 1, levels, 1, 1)
    starts = np.cumsum(heights * widths, 2, np.int32) - heights * widths

    def taps(fractions: jax.Array, lengths: np.ndarray, offsets: list[int]) -> tuple[jax.Array, jax.Array]:
        positions = fractions * lengths.astype(dtype) - 0.5
        is_after = np.array(offsets, dtype, ndmin=5)
        before = jnp.floor(positions)
        pixels, shares = before + is_after, 1 - is_after + (2 * is_after - 1) * (positions - before)
        on_map = (pixels >= 0) & (pixels < lengths.astype(dtype))
        return jnp.where(on_map, pixels, 0).astype(jnp.int32), shares * on_map.astype(dtype)

    x, x_share = taps(locations[..., :1], widths, [0, 1, 0, 1])
    y, y_share = taps(locations[..., 1:], heights, [0, 0, 1, 1])
    index = (starts + y * widths + x) * heads + np.arange(heads, dtype=np.int32).reshape(1, heads, 1, 1, 1)
    shape = queries, heads, levels * points * 4
    pixels = table.at[index.reshape(shape)].get(mode="promise_in_bounds", wrap_negative_indices=False)
    mixed = jnp.einsum("qhsd,qhs->qhd", pixels, (weights[..., None] * x_share * y_share).reshape(shape))
    return mixed.reshape(queries, heads * depth).astype(values[0].dtype)
