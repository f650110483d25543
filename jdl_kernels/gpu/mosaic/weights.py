"""The layout in which the convolutions read their weights. It depends on neither the image nor the tiles."""

import jax
import jax.numpy as jnp
from jax import lax

from jdl_kernels.geometry import round_up
from jdl_kernels.gpu.mosaic.launch import pad_to
from jdl_kernels.gpu.mosaic.tiling import groups_of, max_channels, swizzled_width
from jdl_kernels.layers import Convolution


def padded_filters(layer: Convolution) -> int:
    """The filters of one group, filled up to whole tiles."""
    return round_up(layer.kernel[3] // groups_of(layer), max_channels(layer))


def uses_tf32(layer: Convolution) -> bool:
    return layer.dtype == "float32" and not (layer.exact or layer.depthwise)


def round_to_tf32(values: jax.Array) -> jax.Array:
    """The matrix units would cut the last 13 bits off, and so shrink the values a little at every layer."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    rounded = lax.bitcast_convert_type((bits + jnp.int32(0x1000)) & jnp.int32(-0x2000), jnp.float32)
    return jnp.where(values == values, rounded, values)  # The carry could turn a NaN into zero.


def pack(layer: Convolution, kernel: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A dense kernel becomes [filters, taps * channels], and a depthwise one [taps, filters] in float32."""
    height, width, channels, _ = layer.kernel
    groups = groups_of(layer)
    filters = padded_filters(layer)
    bias = pad_to(bias.astype(jnp.float32).reshape(groups, -1), (groups, filters)).ravel()
    if layer.depthwise:
        return pad_to(kernel.astype(jnp.float32).reshape(height * width, -1), (height * width, filters)), bias
    kernel = round_to_tf32(kernel) if uses_tf32(layer) else kernel
    kernel = kernel.reshape(height * width, channels, groups, -1).transpose(2, 3, 0, 1)
    kernel = pad_to(kernel, (groups, filters, height * width, round_up(channels, swizzled_width(layer, channels))))
    return kernel.reshape(groups * filters, -1), bias


def unpack(layer: Convolution, kernel: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Undoes `pack`, except for the rounding to TF32."""
    height, width, channels, filters = layer.kernel
    groups = groups_of(layer)
    if layer.depthwise:
        kernel = kernel[:, :filters]
    else:
        kernel = kernel.reshape(groups, padded_filters(layer), height * width, -1)
        kernel = kernel[:, : filters // groups, :, :channels].transpose(2, 3, 0, 1)
    bias = bias.reshape(groups, -1)[:, : filters // groups]
    return kernel.reshape(layer.kernel).astype(layer.dtype), bias.ravel().astype(layer.dtype)
