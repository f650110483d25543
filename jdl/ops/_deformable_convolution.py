"""Convolution whose taps are moved by learned offsets."""

import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdl._backend.activations import Activation, apply_activation, resolve_activation
from jdl._backend.convolution import check_channels
from jdl._backend.sampling import sample_bilinear, sum_in_turn
from jdl._backend.sharding import per_shard
from jdl._backend.windows import Padding, Size, resolve_geometry
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl_kernels.geometry import Geometry

_OP = "deform_conv2d"


def deform_conv2d(
    x: jax.Array,
    offset: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    *,
    mask: jax.Array | None = None,
    strides: Size = 1,
    padding: Padding = "HALF",
    kernel_dilation: Size = 1,
    feature_group_count: int = 1,
    activation: Activation = "linear",
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """Computes `conv2d` with each tap of each window moved by an offset (Dai et al., 2017, arXiv:1703.06211).

    y[p] = activation(bias + sum over taps k of mask[p, k] * x(p_k + offset[p, k]) @ kernel[k]), where p_k is the
    pixel that `conv2d` would read. x is interpolated bilinearly, and is zero outside the map. The taps run one after
    another, so memory does not grow with the window.

    Args:
        x: [N, H, W, C]. The result has its dtype, to which the kernel is cast.
        offset: [N, H', W', G * height * width * 2], in pixels. The channels are in the order of torchvision and ONNX:
            offset group, the tap's row, the tap's column, and then (down, across). G must divide C, and each of
            the G groups of neighbouring channels has its own offsets.
        kernel: [height, width, C / feature_group_count, F].
        bias: [F].
        mask: [N, H', W', G * height * width], a factor for each tap (Zhu et al., 2019, arXiv:1811.11168). No sigmoid
            is applied to it. None is all ones.
        strides: the step between windows: one integer, or one for each axis.
        padding: an int, an int or a (before, after) pair for each axis, "VALID", "SAME", or "HALF", which is half the
            window on both sides.
        kernel_dilation: the step between the kernel's taps: one integer, or one for each axis.
        feature_group_count: the number of groups of neighbouring channels and filters. One for each channel is
            depthwise.
        activation: a name that `jdl.ops.activate` knows, or a callable.
        precision: the precision of the products; by default JAX's setting.

    Returns:
        [N, H', W', F], the shape that `conv2d` gives.

    Example:
        >>> x = jnp.array([2.0, 4.0, 8.0]).reshape(1, 1, 3, 1)
        >>> half_a_pixel_across = jnp.broadcast_to(jnp.array([0.0, 0.5]), (1, 1, 3, 2))
        >>> print(jdl.ops.deform_conv2d(x, half_a_pixel_across, jnp.ones((1, 1, 1, 1))).ravel())
        [3. 6. 4.]
    """
    x = checks.floats(_OP, "x", x, "NHWC")
    kernel = checks.floats(_OP, "kernel", kernel, "HWIO").astype(x.dtype)
    groups = checks.positive(_OP, "feature_group_count", feature_group_count)
    check_channels(_OP, x, kernel, groups)
    if 0 in x.shape[1:3]:
        raise ShapeError(f"{_OP}: x of shape {x.shape} has no pixels")
    activation = resolve_activation(_OP, activation)
    geometry = resolve_geometry(_OP, x.shape[1:3], kernel.shape[:2], strides, padding, kernel_dilation)
    geometry = geometry._replace(groups=groups)
    shape = geometry.output_shape(x.shape, kernel.shape)
    offset = checks.floats(_OP, "offset", offset, "NHWC")
    taps = math.prod(kernel.shape[:2])
    offset_groups, spare = divmod(offset.shape[3], 2 * taps)
    if offset.shape[:3] != shape[:3] or spare or not offset_groups or x.shape[3] % offset_groups:
        raise ShapeError(
            f"{_OP}: offset must be {shape[:3]} by G * {2 * taps} channels, where G divides the {x.shape[3]} "
            f"channels of x, not {offset.shape}"
        )
    masks = [] if mask is None else [checks.array(_OP, "mask", mask)]
    if masks and masks[0].shape != (wanted := (*shape[:3], offset_groups * taps)):
        raise ShapeError(f"{_OP}: mask must have shape {wanted}, half the channels of offset, not {masks[0].shape}")
    convolve = functools.partial(_convolve, geometry=geometry, precision=precision)
    y = per_shard(convolve, kernel, x, offset, *masks, batched=range(1, 3 + len(masks)))
    if bias is not None:
        y += checks.per_channel(_OP, "bias", bias, shape[3]).astype(y.dtype)[None, None, None]
    chex.assert_shape(y, shape)
    return apply_activation(y.astype(x.dtype), activation)


@functools.partial(jax.jit, static_argnames=("geometry", "precision"))
def _convolve(
    kernel: jax.Array,
    x: jax.Array,
    offset: jax.Array,
    *masks: jax.Array,
    geometry: Geometry,
    precision: lax.PrecisionLike,
) -> jax.Array:
    # Positions need float32: bfloat16 cannot tell pixel 256 from 257.
    dtype = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
    *window, inputs, filters = kernel.shape
    grid = offset.shape[:3]
    taps = math.prod(window)
    offset_groups = offset.shape[3] // (2 * taps)
    x = x.reshape(*x.shape[:3], offset_groups, x.shape[3] // offset_groups)

    def tap(weights: jax.Array, place: jax.Array, shift: jax.Array, *factors: jax.Array) -> jax.Array:
        rows, columns = (
            lax.broadcasted_iota(dtype, shift.shape[:4], 1 + axis) * stride + place[axis] + shift[..., axis]
            for axis, stride in enumerate(geometry.strides)
        )
        pixels = jax.vmap(sample_bilinear)(x, rows, columns)
        pixels = pixels * factors[0][..., None] if factors else pixels
        pixels = pixels.astype(x.dtype).reshape(*grid, geometry.groups, inputs)
        return jnp.einsum("nhwgi,igo->nhwgo", pixels, weights, precision=precision, preferred_element_type=dtype)

    steps = [
        kernel.reshape(taps, inputs, geometry.groups, filters // geometry.groups),
        (np.array(list(np.ndindex(*window))) * geometry.dilation - np.array(geometry.padding)[:, 0]).astype(dtype),
        jnp.moveaxis(offset.astype(dtype).reshape(*grid, offset_groups, taps, 2), 4, 0),
        *(jnp.moveaxis(mask.astype(dtype).reshape(*grid, offset_groups, taps), 4, 0) for mask in masks),
    ]
    return sum_in_turn(tap, steps, x).reshape(*grid, filters)
