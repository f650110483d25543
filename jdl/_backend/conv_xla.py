"""Convolution in plain JAX: the reference for every kernel, and the path that runs everywhere."""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jdl_kernels.geometry import Geometry, Shape

_MAX_SHIFTS = 49  # Beyond this, compiling a term for each tap costs more than it saves.


def convolve(x: jax.Array, kernel: jax.Array, geometry: Geometry, precision: lax.PrecisionLike) -> jax.Array:
    spatial = "DHW"[5 - x.ndim :]
    padding = geometry.padding
    if any(jax.export.is_symbolic_dim(side) for pair in padding for side in pair):  # lax takes only numbers
        x = _padded(x, geometry)
        padding = ((0, 0),) * len(spatial)
    return lax.conv_general_dilated(
        x,
        kernel,
        geometry.strides,
        padding,
        rhs_dilation=geometry.dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=geometry.groups,
        precision=precision,
    )


def convolve_on_cpu(x: jax.Array, kernel: jax.Array, geometry: Geometry, precision: lax.PrecisionLike) -> jax.Array:
    """Computes the same values, in the forms that XLA's CPU backend runs many times faster."""
    taps = math.prod(kernel.shape[:-2])
    if geometry.groups > 1 and kernel.shape[-2] == 1 and taps <= _MAX_SHIFTS:
        return _depthwise(x, kernel, geometry)
    if geometry.groups == 1 and taps == 1:
        [pixels] = shifted_pixels(x, kernel.shape[:-2], geometry)
        return jnp.tensordot(pixels, kernel.reshape(kernel.shape[-2:]), 1, precision=precision)
    return convolve(x, kernel, geometry, precision)


def _depthwise(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    dtype = x.dtype
    filters = kernel.shape[-1]
    if dtype.itemsize < 4:
        x = x.astype(jnp.float32)
        kernel = kernel.astype(jnp.float32)
    if filters > x.shape[-1]:
        x = jnp.broadcast_to(x[..., None], (*x.shape, filters // x.shape[-1])).reshape(*x.shape[:-1], filters)
    weights = kernel.reshape(-1, *[1] * (x.ndim - 1), filters)
    first, *rest = (pixels * weights[tap] for tap, pixels in enumerate(shifted_pixels(x, kernel.shape[:-2], geometry)))
    return sum(rest, first).astype(dtype)


def _padded(x: jax.Array, geometry: Geometry) -> jax.Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(*pair, 0) for pair in ((0, 0), *geometry.padding, (0, 0))])


def shifted_pixels(x: jax.Array, window: Shape, geometry: Geometry) -> list[jax.Array]:
    """For each tap of the window, the input pixels that it meets."""
    size = geometry.output_size(x.shape[1:-1], window)
    if any(pair != (0, 0) for pair in geometry.padding):
        x = _padded(x, geometry)
    views = []
    for tap in itertools.product(*map(range, window)):
        start = [index * dilation for index, dilation in zip(tap, geometry.dilation, strict=True)]
        end = [at + (n - 1) * step + 1 for at, n, step in zip(start, size, geometry.strides, strict=True)]
        views.append(lax.slice(x, (0, *start, 0), (x.shape[0], *end, x.shape[-1]), (1, *geometry.strides, 1)))
    return views
