"""Reads a map at the points of a grid, as PyTorch and ONNX do."""

import chex
import jax

from jdl._backend.dtypes import widen
from jdl._backend.sampling import grid_sampler
from jdl._backend.sharding import per_shard
from jdl._base import checks
from jdl._base.errors import ShapeError

_OP = "grid_sample"


def grid_sample(
    x: jax.Array, grid: jax.Array, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False
) -> jax.Array:
    """Interpolates each image at the points of its grid (Jaderberg et al., 2015, arXiv:1506.02025).

    It is PyTorch's `grid_sample` and ONNX's GridSample, with the channels last. Gradients reach x and the grid.

    Args:
        x: the maps, [N, H, W, C].
        grid: [N, H', W', 2], as (x, y). (-1, -1) is the map's top left, and (1, 1) its bottom right.
        mode: "bilinear", "bicubic", or "nearest", which rounds halves to even.
        padding_mode: what lies outside the map: "zeros", its "border" repeated, or its "reflection".
        align_corners: True puts -1 and 1 at the centres of the corner pixels, and False at their outer corners.

    Returns:
        [N, H', W', C], in the dtype of x. It is NaN where the grid is.

    Example:
        >>> x = jnp.array([2.0, 4.0]).reshape(1, 1, 2, 1)
        >>> grid = jnp.array([[[[-0.5, 0.0], [0.0, 0.0], [1.0, 0.0]]]])
        >>> print(jdl.ops.grid_sample(x, grid).ravel(), jdl.ops.grid_sample(x, grid, padding_mode="border").ravel())
        [2. 3. 2.] [2. 3. 4.]
    """
    checks.choice(_OP, "mode", mode, ("bilinear", "nearest", "bicubic"))
    checks.choice(_OP, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    x = checks.floats(_OP, "x", x, "NHWC")
    grid = checks.floats(_OP, "grid", grid)
    if grid.ndim != 4 or grid.shape[0] != x.shape[0] or grid.shape[3] != 2:
        raise ShapeError(f"{_OP}: grid must be [N, H', W', 2] for x of shape {x.shape}, not {grid.shape}")
    if 0 in x.shape[1:3]:
        raise ShapeError(f"{_OP}: x of shape {x.shape} has no pixels")
    sample = grid_sampler(mode, padding_mode, bool(align_corners))
    y = per_shard(sample, x, grid.astype(widen(x).dtype), batched=(0, 1))
    chex.assert_shape(y, (*grid.shape[:3], x.shape[3]))
    return y
