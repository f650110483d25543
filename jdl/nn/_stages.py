"""The blocks of YOLOv5 and its successors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
from flax import nnx

from jdl import ops
from jdl._backend.activations import Activation
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError
from jdl._modules.building import ConvOptions, shared_options
from jdl._modules.wrapping import LayerLike, as_trainable_module
from jdl.nn._convolution import ConvBlock
from jdl.nn._mobile import SeparableConv

# Makes one inner block of a stage, given its number of channels.
BlockFactory = Callable[[int], LayerLike]


class Focus(nnx.Module):
    """The stem of YOLOX (Ge et al., 2021, arXiv:2107.08430): space-to-depth by 2, and a `ConvBlock`.

    The channels hold each 2x2 block by columns: top left, bottom left, top right, bottom right. That is not the order
    of `jdl.ops.space_to_depth`, which goes by rows, so weights for one do not suit the other.

    Args:
        in_features: the input's channels.
        out_features: the output's channels.
        kernel_size: the convolution's size.
        activation: the convolution's activation.
        rngs: the source of the initial weights.
        options: further arguments for the `ConvBlock`, such as `norm`.

    Example:
        >>> jdl.nn.Focus(3, 16, rngs=nnx.Rngs(0))(jnp.ones((1, 8, 12, 3))).shape
        (1, 4, 6, 16)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Size = 3,
        *,
        activation: Activation = "silu",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("Focus", options, activation, rngs)
        self.conv = ConvBlock(4 * in_features, out_features, kernel_size, **shared)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = checks.array("Focus", "x", x, "NHWC")
        if x.shape[1] % 2 or x.shape[2] % 2:
            raise ShapeError(f"Focus: the height and width of x must be even, but its shape is {x.shape}")
        return self.conv(ops.space_to_depth(x.swapaxes(1, 2), 2).swapaxes(1, 2))


class Bottleneck(nnx.Module):
    """Two convolutions with a shortcut around them, x + expand(reduce(x)) (He et al., 2016, arXiv:1512.03385).

    Args:
        features: the channels of the input and the output.
        hidden_features: the channels between the two convolutions; by default `features`.
        kernel_sizes: the two convolutions' sizes. YOLOv5 and YOLOX have (1, 3).
        shortcut: add the input. The necks of YOLOv8 and YOLOX do not.
        separable: make the second convolution a `SeparableConv`.
        activation: both convolutions' activation.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Example:
        >>> jdl.nn.Bottleneck(8, rngs=nnx.Rngs(0))(jnp.ones((1, 4, 6, 8))).shape
        (1, 4, 6, 8)
    """

    def __init__(
        self,
        features: int,
        *,
        hidden_features: int | None = None,
        kernel_sizes: Sequence[int] = (3, 3),
        shortcut: bool = True,
        separable: bool = False,
        activation: Activation = "silu",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("Bottleneck", options, activation, rngs)
        hidden = features if hidden_features is None else hidden_features
        first, second = checks.per_axis("Bottleneck", "kernel_sizes", kernel_sizes, 2)
        self.reduce = ConvBlock(features, hidden, first, **shared)
        self.expand = (SeparableConv if separable else ConvBlock)(hidden, features, second, **shared)
        self.shortcut = shortcut

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.expand(self.reduce(x))
        return ops.merge_sum(y, x.astype(y.dtype)) if self.shortcut else y


class C3(nnx.Module):
    """The cross-stage partial block of YOLOv5 and YOLOX (Wang et al., 2019, arXiv:1911.11929).

    y = join(concat(blocks(enter(x)), bypass(x))), where `enter`, `bypass` and `join` are 1x1 convolutions.

    Args:
        in_features: the input's channels.
        out_features: the output's channels.
        depth: the number of inner blocks.
        shortcut: give the default inner blocks their shortcuts. Those in a neck usually have none.
        block: makes an inner block, given its channels. By default it is a `Bottleneck` with kernels of 1 and 3.
        hidden_features: the inner blocks' channels; by default half of `out_features`.
        activation: every convolution's activation.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`. They do not reach a `block` of your own.

    Example:
        >>> jdl.nn.C3(4, 8, depth=2, rngs=nnx.Rngs(0))(jnp.ones((1, 4, 6, 4))).shape
        (1, 4, 6, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        depth: int = 1,
        shortcut: bool = True,
        block: BlockFactory | None = None,
        hidden_features: int | None = None,
        activation: Activation = "silu",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("C3", options, activation, rngs)
        hidden = max(1, out_features // 2) if hidden_features is None else hidden_features
        self.enter = ConvBlock(in_features, hidden, 1, **shared)
        self.bypass = ConvBlock(in_features, hidden, 1, **shared)
        usual = functools.partial(Bottleneck, kernel_sizes=(1, 3), shortcut=shortcut, **shared)
        self.blocks = _blocks("C3", block, usual, shortcut, hidden, depth)
        self.join = ConvBlock(2 * hidden, out_features, 1, **shared)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.enter(x)
        bypassed = self.bypass(x)
        for block in self.blocks:
            y = block(y)
        return self.join(ops.concat(y, bypassed))


class C2f(nnx.Module):
    """The cross-stage partial block of YOLOv8, which keeps every inner result as ELAN does (arXiv:2211.04800).

    A 1x1 convolution makes two halves. The second goes through the inner blocks in turn, and a last 1x1 convolution
    joins both halves and the result of each block. YOLO11's C3k2 is this with a `C3` as its `block`. Its C2PSA is this
    with an `AttentionBlock` and `dense=False`.

    Args:
        in_features: the input's channels.
        out_features: the output's channels.
        depth: the number of inner blocks.
        shortcut: give the default inner blocks their shortcuts. Those in a neck usually have none.
        block: makes an inner block, given its channels. By default it is a `Bottleneck`.
        hidden_features: the channels of each half; by default half of `out_features`.
        dense: False joins only the first half and the last block's result.
        activation: every convolution's activation.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`. They do not reach a `block` of your own.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> c3k2 = jdl.nn.C2f(4, 8, block=lambda features: jdl.nn.C3(features, features, rngs=rngs), rngs=rngs)
        >>> c3k2(jnp.ones((1, 4, 6, 4))).shape
        (1, 4, 6, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        depth: int = 1,
        shortcut: bool = True,
        block: BlockFactory | None = None,
        hidden_features: int | None = None,
        dense: bool = True,
        activation: Activation = "silu",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("C2f", options, activation, rngs)
        hidden = max(1, out_features // 2) if hidden_features is None else hidden_features
        self.enter = ConvBlock(in_features, 2 * hidden, 1, **shared)
        usual = functools.partial(Bottleneck, shortcut=shortcut, **shared)
        self.blocks = _blocks("C2f", block, usual, shortcut, hidden, depth)
        self.join = ConvBlock((2 + depth if dense else 2) * hidden, out_features, 1, **shared)
        self.dense = dense

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.enter(x)
        half = y.shape[3] // 2
        parts = [y[..., :half], y[..., half:]]
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.join(ops.concat(y, *parts[2:]) if self.dense else ops.concat(parts[0], parts[-1]))


def _blocks(
    op: str, own: BlockFactory | None, usual: BlockFactory, shortcut: bool, features: int, depth: int
) -> nnx.List:
    if own is not None and not shortcut:
        raise JdlError(f"{op}: shortcut is for the default block; give it to your own block instead")
    block = usual if own is None else own
    return nnx.List(made_by(op, block, features) for _ in range(checks.positive(op, "depth", depth)))


def made_by(op: str, block: Callable[..., LayerLike], *features: int) -> Any:
    """Calls the function that a user gave to make a block."""
    if isinstance(block, nnx.Module | type):
        raise JdlError(
            f"{op}: block must make a module from its channels alone, as functools.partial(kind, rngs=rngs) does"
        )
    return as_trainable_module(block(*features), op)


class SPPF(nnx.Module):
    """Fast spatial pyramid pooling (He et al., 2014, arXiv:1406.4729), between two 1x1 convolutions.

    The first halves the channels. Three maximum pools at stride 1 then run in turn, which equals windows of 5, 9 and
    13. The second joins the halved map and the three results, in that order.

    Args:
        in_features: the input's channels.
        out_features: the output's channels.
        window: each pool's size.
        shortcut: add the input, as YOLO26 does.
        activation: the convolutions' activation.
        reduce_activation: the first one's, if it differs. YOLO26 has "linear".
        rngs: the source of the initial weights.
        options: further arguments for both `ConvBlock`s, such as `norm`.

    Example:
        >>> jdl.nn.SPPF(8, 8, rngs=nnx.Rngs(0))(jnp.ones((1, 4, 6, 8))).shape
        (1, 4, 6, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        window: int = 5,
        shortcut: bool = False,
        activation: Activation = "silu",
        reduce_activation: Activation | None = None,
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("SPPF", options, activation, rngs)
        hidden = max(1, in_features // 2)
        self.reduce = ConvBlock(in_features, hidden, 1, **shared | {"activation": reduce_activation or activation})
        self.join = ConvBlock(4 * hidden, out_features, 1, **shared)
        self.window = checks.positive("SPPF", "window", window)
        self.shortcut = shortcut

    def __call__(self, x: jax.Array) -> jax.Array:
        parts = [self.reduce(x)]
        for _ in range(3):
            parts.append(ops.max_pool(parts[-1], self.window, strides=1, padding="SAME"))
        y = self.join(ops.concat(*parts))
        return ops.merge_sum(y, x.astype(y.dtype)) if self.shortcut else y
