"""[convolutional], and the blur that `antialiasing` adds to it and to [maxpool]."""

import dataclasses
import math
import typing
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jdl import nn, ops
from jdl._base.errors import CfgError
from jdl._modules.building import darknet_uniform
from jdl.darknet._section import LOGISTIC, ActivationName, Section, Site, Weight, absolute, key, keys

MAX_KERNEL_VALUES = 2**30


def fresh_kernel(key: jax.Array, shape: tuple[int, ...], dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
    """`darknet_uniform`, drawn by NumPy where the key is known: XLA would compile a program for each shape."""
    if isinstance(key, jax.core.Tracer):
        return darknet_uniform(key, shape, dtype)
    values = np.random.default_rng(np.asarray(jax.random.key_data(key))).random(shape, np.float32)
    return jax.device_put(((2 * values - 1) * math.sqrt(2 / math.prod(shape[:-1]))).astype(dtype, copy=False))


def blur(x: jax.Array, antialiasing: int, strides: tuple[int, int]) -> jax.Array:
    taps = np.array([1, 1] if antialiasing == 2 else [1, 2, 1], np.float32)
    square = np.outer(taps, taps) / taps.sum() ** 2
    kernel = jnp.broadcast_to(square[:, :, None, None], (*square.shape, 1, x.shape[3]))
    padding = "VALID" if antialiasing == 2 else "HALF"
    return ops.conv2d(x, kernel, strides=strides, padding=padding, feature_group_count=x.shape[3])


def batch_norm_for(site: Site, channels: int, *, use_bias: bool = True) -> nn.BatchNorm:
    if site.dialect == "pjreddie":
        return nn.BatchNorm(channels, epsilon=1e-6, epsilon_outside=True, use_bias=use_bias)
    return nn.BatchNorm(channels, use_bias=use_bias)


def bias_weight(module: Any) -> Weight:
    """Darknet keeps one bias for a layer, which comes after its batch norm if it has one."""
    return Weight("bias", module.bias if module.norm is None else module.norm.bias)


def norm_weights(norm: nn.BatchNorm | None) -> list[Weight]:
    if norm is None:
        return []
    return [Weight("scale", norm.scale), Weight("mean", norm.mean), Weight("variance", norm.var)]


def check_kernel_size(*sizes: int) -> None:
    if np.prod(sizes, dtype=float) > MAX_KERNEL_VALUES:
        raise CfgError(f"its kernel of {' x '.join(map(str, sizes))} values is over the limit of 2^30")


class _BlurredConvBlock(nn.ConvBlock):
    antialiasing: int
    blur_strides: tuple[int, int]

    def __call__(self, x: jax.Array) -> jax.Array:
        return blur(super().__call__(x), self.antialiasing, self.blur_strides)


@dataclasses.dataclass(frozen=True)
class Convolutional(Section):
    filters: int = key(1, minimum=1)
    size: int = key(1, minimum=1)
    stride: int = key(1, minimum=1)
    stride_x: int | None = key(None, minimum=1, dialect="alexeyab")
    stride_y: int | None = key(None, minimum=1, dialect="alexeyab")
    pad: bool = False
    padding: int = key(0, minimum=0)
    dilation: int = key(1, minimum=1, dialect="alexeyab")
    groups: int = key(1, minimum=1)
    batch_normalize: bool = False
    cbn: bool = key(False, dialect="alexeyab")
    activation: ActivationName = LOGISTIC
    antialiasing: int = key(0, minimum=0, dialect="alexeyab")
    share_index: int | None = key(None, dialect="alexeyab")
    flipped: bool = False
    xnor: bool = False

    ignored_keys = Section.ignored_keys | keys("bin_output dot angle grad_centr reverse assisted_excitation")
    unsupported_keys = Section.unsupported_keys | keys(
        "binary sway rotate stretch stretch_sway coordconv stream wait_stream"
    )

    def build(self, site: Site, rngs: nnx.Rngs) -> nn.ConvBlock:
        if site.channels % self.groups or self.filters % self.groups:
            raise CfgError(f"groups={self.groups} must divide filters={self.filters} and the {site.channels} channels")
        check_kernel_size(self.size, self.size, site.channels // self.groups, self.filters)
        strides = (self.stride_y or self.stride, self.stride_x or self.stride)
        dilation = 1 if self.size == 1 else self.dilation
        block = (_BlurredConvBlock if self.antialiasing else nn.ConvBlock)(
            site.channels,
            self.filters,
            self.size,
            strides=1 if self.antialiasing else strides,
            padding=dilation * (self.size // 2 if self.pad else self.padding),
            kernel_dilation=dilation,
            feature_group_count=self.groups,
            batch_norm=(self.batch_normalize or self.cbn) and batch_norm_for(site, self.filters),
            activation=self.activation,
            kernel_init=typing.cast(nnx.Initializer, fresh_kernel),
            rngs=rngs,
        )
        if isinstance(block, _BlurredConvBlock):
            block.antialiasing = self.antialiasing
            block.blur_strides = strides
        if self.share_index is not None:
            _share(block, site.earlier, absolute(self.share_index, site.index, "share_index"))
        return block

    def weights(self, module: nn.ConvBlock) -> list[Weight]:
        if self.share_index is not None:
            return []
        kernel = Weight("kernel", module.kernel, (2, 0, 1, 3) if self.flipped else (3, 2, 0, 1))
        return [bias_weight(module), *norm_weights(module.norm), kernel]

    def refusal(self) -> str | None:
        return "jdl does not run xnor=1 (binary) convolutions" if self.xnor else None


def _share(block: nn.ConvBlock, earlier: Sequence[nnx.Module], index: int) -> None:
    owner = earlier[index] if index >= 0 else None
    if not isinstance(owner, nn.ConvBlock):
        raise CfgError(f"share_index names layer {index}, which is not convolutional")
    if owner.kernel.shape != block.kernel.shape or (owner.norm is None) != (block.norm is None):
        raise CfgError(f"share_index names layer {index}, whose size, channels, filters or batch_normalize differ")
    block.kernel = owner.kernel
    block.bias = owner.bias
    block.norm = owner.norm
