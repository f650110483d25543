"""Modules that read a map at other places than a plain convolution does."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jdl import ops
from jdl._backend.activations import Activation, resolve_activation
from jdl._backend.resize_rules import check_rule
from jdl._backend.windows import Padding, Size
from jdl._base import checks
from jdl._modules.building import check_rngs, darknet_uniform, frozen, kernel_shape


class Resize(nnx.Module):
    """`jdl.ops.resize`: [N, H, W, C] to [N, *size, C].

    Args:
        size: the result's size: one integer, or (height, width).
        method: "nearest" or "bilinear".
        rule: whose resize to follow, such as "pytorch" or "tensorflow2". `jdl.ops.resize` lists them. It may be None
            only for a nearest resize by whole factors.
        rounding: ONNX's `nearest_mode`, for a nearest resize by one of ONNX's rules.
        scale: the factor that the original rounded its size from: one number, or (rows, columns).
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> jdl.nn.Resize((5, 8), method="bilinear", rule="pytorch")(jnp.ones((1, 2, 3, 4))).shape
        (1, 5, 8, 4)
    """

    def __init__(
        self,
        size: Size,
        *,
        method: str = "nearest",
        rule: str | None = None,
        rounding: str | None = None,
        scale: float | Sequence[float] | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_rule("Resize", method, rule, rounding)
        self.size = frozen(size)
        self.method = method
        self.rule = rule
        self.rounding = rounding
        self.scale = frozen(scale)

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.resize(x, self.size, method=self.method, rule=self.rule, rounding=self.rounding, scale=self.scale)


class _Convolution(nnx.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Size,
        *,
        strides: Size = 1,
        padding: Padding = "HALF",
        kernel_dilation: Size = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        activation: Activation = "linear",
        kernel_init: nnx.Initializer = darknet_uniform,
        precision: jax.lax.PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        kind = type(self).__name__
        check_rngs(kind, rngs)
        window = checks.per_axis(kind, "kernel_size", kernel_size, 2)
        shape = kernel_shape(kind, window, in_features, out_features, feature_group_count)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(out_features, jnp.float32)) if use_bias else None
        self.strides, self.padding, self.kernel_dilation = frozen((strides, padding, kernel_dilation))
        self.feature_group_count = int(feature_group_count)
        self.activation = resolve_activation(kind, activation)
        self.precision = precision

    def _arguments(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel[...],
            "bias": None if self.bias is None else self.bias[...],
            "strides": self.strides,
            "padding": self.padding,
            "kernel_dilation": self.kernel_dilation,
            "feature_group_count": self.feature_group_count,
            "activation": self.activation,
            "precision": self.precision,
        }


class ConvTranspose(_Convolution):
    """`jdl.ops.conv_transpose2d` with its weights: [N, H, W, in] to [N, H', W', out].

    Args:
        in_features: the input's channels.
        out_features: the output's channels.
        kernel_size: one integer, or (height, width).
        strides: the step in the result between neighbouring pixels of the input: one integer, or one for each axis.
        padding: what is cut off the result's edges: an int, or an int or a (before, after) pair for each axis.
        output_padding: what is then added at the bottom and the right: one integer, or one for each axis.
        kernel_dilation: the step between the kernel's taps: one integer, or one for each axis.
        feature_group_count: the number of groups of neighbouring channels and filters. One for each channel is
            depthwise.
        use_bias: add a learned bias.
        activation: a name that `jdl.ops.activate` knows, or a callable.
        kernel_init: the kernel's initialiser; by default Darknet's.
        precision: the precision of the products; by default JAX's setting.
        implementation: "xla", "native" or "pallas". None chooses for the device.
        rngs: the source of the initial weights.

    Attributes:
        kernel: [height, width, in_features / feature_group_count, out_features].
        bias: [out_features], or None.

    Example:
        >>> jdl.nn.ConvTranspose(4, 8, 2, strides=2, rngs=nnx.Rngs(0))(jnp.ones((1, 3, 5, 4))).shape
        (1, 6, 10, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Size,
        *,
        strides: Size = 1,
        padding: int | Sequence[int | Sequence[int]] = 0,
        output_padding: Size = 0,
        kernel_dilation: Size = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        activation: Activation = "linear",
        kernel_init: nnx.Initializer = darknet_uniform,
        precision: jax.lax.PrecisionLike = None,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            in_features, out_features, kernel_size, strides=strides, padding=padding, kernel_dilation=kernel_dilation,
            feature_group_count=feature_group_count, use_bias=use_bias, activation=activation, kernel_init=kernel_init,
            precision=precision, rngs=rngs,
        )  # fmt: skip
        self.output_padding = frozen(output_padding)
        self.implementation = implementation

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.conv_transpose2d(
            x, **self._arguments(), output_padding=self.output_padding, implementation=self.implementation
        )


class DeformConv(_Convolution):
    """`jdl.ops.deform_conv2d` with its weights. It is called with x, the offsets, and optionally a mask.

    Args:
        in_features: the input's channels.
        out_features: the output's channels.
        kernel_size: one integer, or (height, width).
        strides: the step between windows: one integer, or one for each axis.
        padding: an int, an int or a (before, after) pair for each axis, "VALID", "SAME", or "HALF", which is half the
            window on both sides.
        kernel_dilation: the step between the kernel's taps: one integer, or one for each axis.
        feature_group_count: the number of groups of neighbouring channels and filters. One for each channel is
            depthwise.
        use_bias: add a learned bias.
        activation: a name that `jdl.ops.activate` knows, or a callable.
        kernel_init: the kernel's initialiser; by default Darknet's.
        precision: the precision of the products; by default JAX's setting.
        rngs: the source of the initial weights.

    Attributes:
        kernel: [height, width, in_features / feature_group_count, out_features].
        bias: [out_features], or None.

    Example:
        >>> x = jnp.ones((1, 3, 5, 4))
        >>> offsets = nnx.Conv(4, 2 * 3 * 3, (3, 3), kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        >>> jdl.nn.DeformConv(4, 8, 3, rngs=nnx.Rngs(1))(x, offsets(x)).shape
        (1, 3, 5, 8)
    """

    def __call__(self, x: jax.Array, offset: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        return ops.deform_conv2d(x, offset, **self._arguments(), mask=mask)
