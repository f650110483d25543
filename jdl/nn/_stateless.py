"""Modules with no state: each holds the options of one function in `jdl.ops`."""

from collections.abc import Sequence

import jax
from flax import nnx

from jdl import ops
from jdl._backend.reorg_xla import LAYOUTS
from jdl._backend.windows import Padding, Size, check_crop
from jdl._base import checks
from jdl._modules.building import frozen


class Reorg(nnx.Module):
    """`jdl.ops.reorg`: [N, H, W, C] to [N, H/s, W/s, s*s*C].

    Args:
        stride: s, which must divide H and W.
        layout: "reorg" (YOLOv2's) or "reorg3d" (space-to-depth). See `jdl.ops.reorg`.
        inverse: undo that layout instead.
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> jdl.nn.Reorg(2, layout="reorg")(jnp.ones((1, 4, 6, 8))).shape
        (1, 2, 3, 32)
    """

    def __init__(self, stride: int, *, layout: str, inverse: bool = False, rngs: nnx.Rngs | None = None) -> None:
        checks.choice("Reorg", "layout", layout, LAYOUTS)
        self.stride = stride
        self.layout = layout
        self.inverse = inverse

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.reorg(x, self.stride, layout=self.layout, inverse=self.inverse)


class _PoolModule(nnx.Module):
    def __init__(
        self,
        window_shape: Size,
        *,
        strides: Size | None = None,
        padding: Padding = "VALID",
        ceil_mode: bool = False,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.window_shape, self.strides, self.padding = frozen((window_shape, strides, padding))
        self.ceil_mode = ceil_mode


class MaxPool(_PoolModule):
    """`jdl.ops.max_pool`: [N, H, W, C] to [N, H', W', C].

    Args:
        window_shape: the window's size: one integer, or (height, width).
        strides: the step between windows; `window_shape` if None.
        padding: an int, an int or a (before, after) pair for each axis, "VALID", "SAME", or "HALF", which is half the
            window on both sides. Padded cells are ignored.
        ceil_mode: keep a last, partial window, as PyTorch and Caffe do.
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> jdl.nn.MaxPool(2, ceil_mode=True)(jnp.ones((1, 5, 8, 3))).shape
        (1, 3, 4, 3)
    """

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.max_pool(x, self.window_shape, strides=self.strides, padding=self.padding, ceil_mode=self.ceil_mode)


class AvgPool(_PoolModule):
    """`jdl.ops.avg_pool`: [N, H, W, C] to [N, H', W', C].

    Args:
        window_shape: the window's size: one integer, or (height, width).
        strides: the step between windows; `window_shape` if None.
        padding: an int, an int or a (before, after) pair for each axis, "VALID", "SAME", or "HALF", which is half the
            window on both sides.
        ceil_mode: keep a last, partial window, as PyTorch and Caffe do.
        count_padding: count padded cells as zeros, as Caffe does and PyTorch does by default. It is the
            `count_include_pad` of PyTorch and ONNX. What `ceil_mode` adds beyond the padding never counts.
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> jdl.nn.AvgPool(2)(jnp.ones((1, 5, 8, 3))).shape
        (1, 2, 4, 3)
    """

    def __init__(
        self,
        window_shape: Size,
        *,
        strides: Size | None = None,
        padding: Padding = "VALID",
        ceil_mode: bool = False,
        count_padding: bool = False,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(window_shape, strides=strides, padding=padding, ceil_mode=ceil_mode)
        self.count_padding = count_padding

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.avg_pool(
            x,
            self.window_shape,
            strides=self.strides,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
            count_padding=self.count_padding,
        )


class Upsample(nnx.Module):
    """`jdl.ops.upsample`: [N, H, W, C] to [N, H * factor, W * factor, C].

    Args:
        factor: how often a pixel is repeated: one integer, or (rows, columns).
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> jdl.nn.Upsample(2)(jnp.ones((1, 2, 3, 4))).shape
        (1, 4, 6, 4)
    """

    def __init__(self, factor: Size = 2, *, rngs: nnx.Rngs | None = None) -> None:
        self.factor = frozen(factor)

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.upsample(x, self.factor)


class Crop(nnx.Module):
    """`jdl.ops.crop`: [N, H, W, C] to [N, *size, C], or to what the margins leave.

    Args:
        size: the window's size: one integer, or (height, width).
        offset: the window's (top, left). None centres it, rounding towards the top left.
        margins: in place of `size` and `offset`, what to cut off: one integer for all sides, (rows, columns), or
            ((top, bottom), (left, right)).
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> jdl.nn.Crop((2, 4))(jnp.ones((1, 6, 8, 3))).shape
        (1, 2, 4, 3)
    """

    def __init__(
        self,
        size: Size | None = None,
        *,
        offset: Sequence[int] | None = None,
        margins: int | Sequence[int | Sequence[int]] | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_crop("Crop", size, offset, margins)
        self.size = frozen(size)
        self.offset = frozen(offset)
        self.margins = frozen(margins)

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.crop(x, self.size, offset=self.offset, margins=self.margins)
