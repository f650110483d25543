"""The blocks of networks for small devices."""

import functools
from typing import Unpack

import jax
from flax import nnx

from jdl import ops
from jdl._backend.activations import Activation
from jdl._backend.dtypes import widen
from jdl._backend.windows import Padding, Size
from jdl._base import checks
from jdl._modules.building import ConvOptions, shared_options, without_norm
from jdl.nn._convolution import ConvBlock


class SeparableConv(nnx.Module):
    """A depthwise `ConvBlock` and then a 1x1 one (Howard et al., 2017, arXiv:1704.04861).

    It takes the place of a `ConvBlock` with the same arguments.

    Args:
        in_features: the input's channels.
        out_features: the output's channels.
        kernel_size: the depthwise kernel's size: one integer, or (height, width).
        strides: the depthwise convolution's strides.
        padding: its padding, as in `ConvBlock`.
        kernel_dilation: the step between its taps.
        activation: both convolutions' activation.
        rngs: the source of the initial weights.
        options: further arguments for both `ConvBlock`s, such as `norm`.

    Example:
        >>> jdl.nn.SeparableConv(4, 8, 3, strides=2, rngs=nnx.Rngs(0))(jnp.ones((1, 6, 10, 4))).shape
        (1, 3, 5, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Size,
        *,
        strides: Size = 1,
        padding: Padding = "HALF",
        kernel_dilation: Size = 1,
        activation: Activation = "leaky",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        conv = functools.partial(ConvBlock, **shared_options("SeparableConv", options, activation, rngs))
        spatial = functools.partial(conv, strides=strides, padding=padding, kernel_dilation=kernel_dilation)
        self.depthwise = spatial(in_features, in_features, kernel_size, feature_group_count=in_features)
        self.pointwise = conv(in_features, out_features, 1, padding=0)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.pointwise(self.depthwise(x))


class SqueezeExcite(nnx.Module):
    """Scales each channel by a gate computed from the whole map's mean (Hu et al., 2018, arXiv:1709.01507).

    y = x * gate(expand(activation(reduce(mean(x))))), where `reduce` and `expand` are 1x1 convolutions with a bias.

    Args:
        features: the channels of the input and the output.
        hidden_features: the channels between the two convolutions.
        activation: the activation between them.
        gate: the activation after them. MobileNetV3 has "hard_sigmoid".
        rngs: the source of the initial weights.
        options: further arguments for both `ConvBlock`s, such as `dtype`. They never have a norm.

    Example:
        >>> jdl.nn.SqueezeExcite(8, 2, rngs=nnx.Rngs(0))(jnp.ones((1, 4, 6, 8))).shape
        (1, 4, 6, 8)
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
        activation: Activation = "relu",
        gate: Activation = "sigmoid",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("SqueezeExcite", options, activation, rngs)
        self.reduce = ConvBlock(features, hidden_features, 1, **without_norm(shared, activation))
        self.expand = ConvBlock(hidden_features, features, 1, **without_norm(shared, gate))

    def __call__(self, x: jax.Array) -> jax.Array:
        mean = widen(checks.floats("SqueezeExcite", "x", x, "NHWC")).mean((1, 2), keepdims=True).astype(x.dtype)
        return x * self.expand(self.reduce(mean)).astype(x.dtype)


class InvertedResidual(nnx.Module):
    """MobileNet's block (Sandler et al., 2018, arXiv:1801.04381; Howard et al., 2019, arXiv:1905.02244).

    A 1x1 convolution widens the map, a depthwise one filters it, and a linear 1x1 one narrows it again. The input is
    added if the stride is 1 and the channels agree.

    Args:
        in_features: the input's channels.
        hidden_features: the channels inside. If they are the input's, the first convolution is left out.
        out_features: the output's channels.
        kernel_size: the depthwise kernel's size.
        strides: the depthwise convolution's stride.
        squeeze_features: if given, a `SqueezeExcite` with this many hidden channels and a hard sigmoid follows the
            depthwise convolution, as in MobileNetV3.
        activation: the activation of the first two convolutions.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Example:
        >>> block = jdl.nn.InvertedResidual(8, 32, 16, 5, strides=2, squeeze_features=8, rngs=nnx.Rngs(0))
        >>> block(jnp.ones((1, 6, 10, 8))).shape
        (1, 3, 5, 16)
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int,
        kernel_size: Size = 3,
        *,
        strides: Size = 1,
        squeeze_features: int | None = None,
        activation: Activation = "relu6",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("InvertedResidual", options, activation, rngs)
        conv = functools.partial(ConvBlock, **shared)
        hidden = hidden_features
        self.expand = None if hidden == in_features else conv(in_features, hidden, 1)
        self.depthwise = conv(hidden, hidden, kernel_size, strides=strides, feature_group_count=hidden)
        self.excite = (
            None
            if squeeze_features is None
            else SqueezeExcite(hidden, squeeze_features, gate="hard_sigmoid", rngs=rngs, **options)
        )
        self.project = conv(hidden, out_features, 1, activation="linear")
        keeps_size = checks.per_axis("InvertedResidual", "strides", strides, 2) == (1, 1)
        self.shortcut = bool(keeps_size and in_features == out_features)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.depthwise(x if self.expand is None else self.expand(x))
        y = self.project(y if self.excite is None else self.excite(y))
        return ops.merge_sum(y, x.astype(y.dtype)) if self.shortcut else y
