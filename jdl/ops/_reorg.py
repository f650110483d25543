"""Darknet's two reorg layouts, which have the same shapes and different values."""

import chex
import jax

from jdl._backend import dispatch, pallas, reorg_primitive, reorg_xla, sharding
from jdl._backend.marks import marked
from jdl._backend.reorg_xla import LAYOUTS
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl_kernels.layers import Reorg

_WITH_XLA = {layout: marked(layout, reorg_xla.reorg, static_argnums=(1, 2, 3)) for layout in LAYOUTS}


def space_to_depth(x: jax.Array, block_size: int) -> jax.Array:
    """Moves each s x s block into channels: [N, H, W, C] to [N, H/s, W/s, s*s*C], as TensorFlow does.

    out[n, y, x, (dy*s + dx)*C + c] = in[n, y*s + dy, x*s + dx, c].

    Args:
        x: the input, [N, H, W, C].
        block_size: s, which must divide H and W.

    Example:
        >>> print(jdl.ops.space_to_depth(jnp.arange(8).reshape(1, 2, 4, 1), 2)[0, 0])
        [[0 1 4 5]
         [2 3 6 7]]
    """
    x = checks.array("space_to_depth", "x", x, "NHWC")
    s = checks.positive("space_to_depth", "block_size", block_size)
    _check_sides("space_to_depth", x, s)
    return reorg(x, s, layout="reorg3d")


def depth_to_space(x: jax.Array, block_size: int) -> jax.Array:
    """The inverse of `space_to_depth`: [N, H, W, C] to [N, H*s, W*s, C/(s*s)].

    Args:
        x: the input, [N, H, W, C].
        block_size: s, whose square must divide C.

    Example:
        >>> print(jdl.ops.depth_to_space(jnp.arange(4).reshape(1, 1, 1, 4), 2)[0, :, :, 0])
        [[0 1]
         [2 3]]
    """
    x = checks.array("depth_to_space", "x", x, "NHWC")
    s = checks.positive("depth_to_space", "block_size", block_size)
    _check_channels("depth_to_space", x, s, 2)
    return reorg(x, s, layout="reorg3d", inverse=True)


def reorg(
    x: jax.Array, stride: int, *, layout: str, inverse: bool = False, implementation: str | None = None
) -> jax.Array:
    """Darknet's reorg: [N, H, W, C] to [N, H/s, W/s, s*s*C], bit for bit.

    Args:
        x: the input, [N, H, W, C].
        stride: s, which must divide H and W.
        layout: "reorg3d" is `space_to_depth`. "reorg" is YOLOv2's, which reads the NCHW buffer in another shape and
            so moves values between distant pixels; s*s must divide C. Weights trained with one give wrong results
            with the other, so there is no default.
        inverse: undo the same layout. (A cfg's `reverse=1` undoes the other one.)
        implementation: "xla" or "pallas". None chooses for the device.

    Example:
        >>> x = jnp.arange(16).reshape(1, 2, 2, 4)
        >>> print(jdl.ops.reorg(x, 2, layout="reorg3d").ravel()[:8])
        [0 1 2 3 4 5 6 7]
        >>> print(jdl.ops.reorg(x, 2, layout="reorg").ravel()[:8])
        [ 0  8  2 10  4 12  6 14]
    """
    x = checks.array("reorg", "x", x, "NHWC")
    s = checks.positive("reorg", "stride", stride)
    checks.choice("reorg", "layout", layout, LAYOUTS)
    if implementation is not None:
        dispatch.choose("reorg", implementation, not_native="reorg has no CPU kernel; XLA makes it one copy")
    if inverse:
        _check_channels("reorg", x, s, 4 if layout == "reorg" else 2)
    else:
        _check_sides("reorg", x, s)
        if layout == "reorg":
            _check_channels("reorg", x, s, 2)
    layer = Reorg(x.shape, x.dtype.name, s, layout, bool(inverse))
    if pallas.choose_while_tracing("reorg", implementation, layer, sharding.is_on_a_mesh(x)):
        y = reorg_primitive.reorg(x, layer, required=implementation is not None)
    else:
        y = _WITH_XLA[layout](x, s, layout, layer.inverse)
    chex.assert_shape(y, layer.output)
    return y


def _check_sides(op: str, x: jax.Array, s: int) -> None:
    if x.shape[1] % s or x.shape[2] % s:
        raise ShapeError(f"{op}: {s} must divide the height and width of x, but its shape is {x.shape}")


def _check_channels(op: str, x: jax.Array, s: int, power: int) -> None:
    if x.shape[3] % s**power:
        raise ShapeError(f"{op}: {s}^{power} = {s**power} must divide the channels of x, but its shape is {x.shape}")
