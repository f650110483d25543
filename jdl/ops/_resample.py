"""Changes the height and width of a map without mixing its values."""

from collections.abc import Sequence

import chex
import jax

from jdl._backend.marks import marked
from jdl._backend.sharding import reshape_images
from jdl._backend.windows import Size, assert_output_shape, check_crop, explicit_padding
from jdl._base import checks
from jdl._base.errors import ShapeError


def _repeat_pixels(x: jax.Array, rows: int, columns: int) -> jax.Array:
    n, h, w, c = x.shape
    blocks = jax.lax.broadcast_in_dim(x, (n, h, rows, w, columns, c), (0, 1, 3, 5))
    return reshape_images(blocks, h * rows, w * columns, c)


_upsample = marked("upsample", _repeat_pixels, static_argnums=(1, 2))


def upsample(x: jax.Array, factor: Size = 2) -> jax.Array:
    """Repeats each pixel: [N, H, W, C] to [N, H * factor, W * factor, C].

    Args:
        x: the input, [N, H, W, C].
        factor: how often a pixel is repeated: one integer, or (rows, columns).

    Example:
        >>> print(jdl.ops.upsample(jnp.array([1, 2]).reshape(1, 1, 2, 1))[0, :, :, 0])
        [[1 1 2 2]
         [1 1 2 2]]
    """
    x = checks.array("upsample", "x", x, "NHWC")
    rows, columns = checks.per_axis("upsample", "factor", factor, 2)
    y = _upsample(x, rows, columns)
    chex.assert_shape(y, (x.shape[0], x.shape[1] * rows, x.shape[2] * columns, x.shape[3]))
    return y


def crop(
    x: jax.Array,
    size: Size | None = None,
    *,
    offset: Sequence[int] | None = None,
    margins: int | Sequence[int | Sequence[int]] | None = None,
) -> jax.Array:
    """Cuts a window out of each image, given either its size or the margins around it.

    Args:
        x: the input, [N, H, W, C].
        size: the window's size: one integer, or (height, width).
        offset: the window's (top, left). None centres it, rounding towards the top left.
        margins: in place of `size` and `offset`, what to cut off: one integer for all sides, (rows, columns), or
            ((top, bottom), (left, right)).

    Example:
        >>> print(jdl.ops.crop(jnp.arange(5).reshape(1, 1, 5, 1), (1, 2)).ravel())
        [1 2]
        >>> print(jdl.ops.crop(jnp.arange(5).reshape(1, 1, 5, 1), margins=(0, (2, 1))).ravel())
        [2 3]
    """
    x = checks.array("crop", "x", x, "NHWC")
    check_crop("crop", size, offset, margins)
    if margins is not None:
        return _without_margins(x, explicit_padding("crop", margins, 2, "margins"))
    assert size is not None
    height, width = checks.per_axis("crop", "size", size, 2)
    spare = (x.shape[1] - height, x.shape[2] - width)
    start = (spare[0] // 2, spare[1] // 2) if offset is None else offset
    valid = isinstance(start, Sequence) and len(start) == 2
    if not valid or not all(0 <= at <= limit for at, limit in zip(start, spare, strict=True)):
        where = "" if offset is None else f" at (top, left) = {offset}"
        raise ShapeError(f"crop: a window of {(height, width)}{where} does not fit x of shape {x.shape}")
    y = x[:, start[0] : start[0] + height, start[1] : start[1] + width]
    chex.assert_shape(y, (x.shape[0], height, width, x.shape[3]))
    return y


def _without_margins(x: jax.Array, margins: Sequence[tuple[int, int]]) -> jax.Array:
    (top, bottom), (left, right) = margins
    size = (x.shape[1] - top - bottom, x.shape[2] - left - right)
    if any(isinstance(length, int) and length < 1 for length in size):
        raise ShapeError(f"crop: margins of {margins} leave nothing of x of shape {x.shape}")
    y = x[:, top : top + size[0], left : left + size[1]]
    assert_output_shape(y, (x.shape[0], *size, x.shape[3]))
    return y
