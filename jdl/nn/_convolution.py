"""Convolution, batch norm and activation: the block that detectors are made of."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jdl import ops
from jdl._backend.activations import Activation, resolve_activation
from jdl._backend.windows import Padding, Size
from jdl._base import checks
from jdl._base.errors import JdlError
from jdl._modules.building import Norm, check_rngs, darknet_uniform, frozen, kernel_shape
from jdl.nn._normalization import BatchNorm, check_no_settings, made_norm, normalized


class ConvBlock(nnx.Module):
    """Convolution, then a norm or a bias, then an activation: [N, H, W, in] to [N, H', W', out].

    Args:
        in_features: the input's channels.
        out_features: the output's channels.
        kernel_size: one integer, or (height, width). Three integers make it a 3D convolution.
        strides: the step between windows: one integer, or one for each axis.
        padding: an int, an int or a (before, after) pair for each axis, "VALID", "SAME", or "HALF", which is half the
            window on both sides.
        kernel_dilation: the step between the kernel's taps: one integer, or one for each axis.
        feature_group_count: the number of groups of neighbouring channels and filters. One for each channel is
            depthwise.
        norm: `norm(out_features, rngs=rngs)` makes the norm, as `FrozenBatchNorm` and
            `functools.partial(nnx.GroupNorm, num_groups=8)` do. None leaves it out.
        batch_norm: False leaves the norm out too. A module that is already made takes its place.
        use_bias: add a bias to the convolution. By default it has one only without a norm.
        epsilon: is added to the variance of a `BatchNorm` or `FrozenBatchNorm`. Ultralytics and Keras have 1e-3.
        momentum: the share of the running statistics that each update keeps: 1 minus PyTorch's momentum.
        activation: a name that `jdl.ops.activate` knows, or a callable.
        kernel_init: the kernel's initialiser; by default Darknet's.
        bias_init: the bias's initialiser.
        dtype: the dtype that it computes in and returns; by default the input's.
        param_dtype: the dtype of the kernel and the bias. Batch norm keeps float32.
        precision: the precision of the products; by default JAX's setting. "highest" also avoids Winograd's algorithm
            on a CPU.
        implementation: "xla", "native" or "pallas". None chooses for the device.
        rngs: the source of the initial weights.

    Attributes:
        kernel: [height, width, in_features / feature_group_count, out_features].
        bias: [out_features], or None.
        norm: the norm, or None.

    Example:
        >>> block = jdl.nn.ConvBlock(4, 8, 3, strides=2, feature_group_count=2, rngs=nnx.Rngs(0))
        >>> block(jnp.ones((1, 6, 10, 4))).shape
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
        feature_group_count: int = 1,
        norm: Norm | None = BatchNorm,
        batch_norm: bool | nnx.Module = True,
        use_bias: bool | None = None,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        activation: Activation = "leaky",
        kernel_init: nnx.Initializer = darknet_uniform,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        dtype: jax.typing.DTypeLike | None = None,
        param_dtype: jax.typing.DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs("ConvBlock", rngs)
        rank = 3 if isinstance(kernel_size, list | tuple) and len(kernel_size) == 3 else 2
        window = checks.per_axis("ConvBlock", "kernel_size", kernel_size, rank)
        shape = kernel_shape("ConvBlock", window, in_features, out_features, feature_group_count)
        key = rngs.params()
        self.kernel = nnx.Param(kernel_init(key, shape, param_dtype))
        if norm not in (BatchNorm, None) and batch_norm is not True:
            raise JdlError("ConvBlock: give norm or batch_norm, but not both")
        if callable(batch_norm):
            check_no_settings("ConvBlock", epsilon, momentum)
            self.norm: Any = batch_norm
        elif batch_norm and norm is not None:
            self.norm = made_norm("ConvBlock", norm, out_features, epsilon, momentum, rngs)
        else:
            self.norm = None
        has_bias = self.norm is None if use_bias is None else use_bias
        self.bias = nnx.Param(bias_init(key, (out_features,), param_dtype)) if has_bias else None
        self.dtype = None if dtype is None else jnp.dtype(dtype).name
        self.strides, self.padding, self.kernel_dilation = frozen((strides, padding, kernel_dilation))
        self.feature_group_count = int(feature_group_count)
        self.activation = resolve_activation("ConvBlock", activation)
        self.precision = precision
        self.implementation = implementation

    def __call__(self, x: jax.Array) -> jax.Array:
        y = (ops.conv3d if self.kernel.ndim == 5 else ops.conv2d)(
            x if self.dtype is None else checks.floats("ConvBlock", "x", x).astype(self.dtype),
            self.kernel[...],
            None if self.bias is None else self.bias[...],
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            feature_group_count=self.feature_group_count,
            activation=self.activation if self.norm is None else "linear",
            precision=self.precision,
            implementation=self.implementation,
        )
        return y if self.norm is None else normalized(self.norm, y, self.activation, self.implementation != "xla")
