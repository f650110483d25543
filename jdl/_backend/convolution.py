"""Checks a convolution's arguments, and chooses what runs it."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jdl._backend import conv_pallas, conv_primitive, conv_xla, dispatch, sharding
from jdl._backend.activations import Activation, apply_activation, resolve_activation
from jdl._backend.dtypes import precision_in_force
from jdl._backend.windows import Padding, Size, assert_output_shape, resolve_geometry
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl_kernels import cpu


def convolve(
    op: str,
    spatial: str,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    strides: Size,
    padding: Padding,
    dilation: Size,
    groups: int,
    activation: Activation,
    precision: lax.PrecisionLike,
    implementation: str | None,
    *residual: jax.Array,
) -> jax.Array:
    """Implements `conv2d` and `conv3d`. A residual has the result's shape and dtype, and follows the activation."""
    x = checks.floats(op, "x", x, f"N{spatial}C")
    kernel = checks.floats(op, "kernel", kernel, f"{spatial}IO").astype(x.dtype)
    groups = checks.positive(op, "feature_group_count", groups)
    check_channels(op, x, kernel, groups)
    if bias is not None:
        bias = checks.per_channel(op, "bias", bias, kernel.shape[-1]).astype(x.dtype)
    activation = resolve_activation(op, activation)
    precision = precision_in_force(precision)
    geometry = resolve_geometry(op, x.shape[1:-1], kernel.shape[:-2], strides, padding, dilation)
    geometry = geometry._replace(groups=groups)

    not_native = cpu.why_unsupported(x.shape, kernel.shape, x.dtype, geometry)
    on_a_mesh = sharding.is_on_a_mesh(x, kernel)
    if implementation is None and on_a_mesh:
        not_native = "the kernels split only the batch, whereas XLA can split any axis"
    chosen = dispatch.choose(op, implementation, not_native=not_native)
    call = conv_primitive.Call(geometry, "linear", precision, required=implementation is not None)
    with_pallas = conv_pallas.choose(
        op, implementation, call, activation, x, kernel.shape, residual=bool(residual), on_a_mesh=on_a_mesh
    )
    if with_pallas:
        return with_pallas(kernel, jnp.zeros(kernel.shape[-1], x.dtype) if bias is None else bias, x, *residual)
    if chosen == "native":
        if isinstance(activation, str) and activation in cpu.ACTIVATIONS:
            call = call._replace(activation=activation)
            activation = "linear"
        weights = [kernel] if bias is None else [kernel, bias]
        y = conv_primitive.convolve(call, x, *weights)
    else:
        rewritten = dispatch.default_platform() == "cpu" and not dispatch.plain_convolutions.value
        xla = conv_xla.convolve_on_cpu if rewritten else conv_xla.convolve
        product = functools.partial(xla, geometry=geometry, precision=precision)
        # Left to itself, XLA gathers a sharded batch for a grouped convolution.
        y = sharding.per_shard(product, x, kernel) if groups > 1 else product(x, kernel)
        y = y if bias is None else y + jnp.expand_dims(bias, range(y.ndim - 1))
    assert_output_shape(y, geometry.output_shape(x.shape, kernel.shape))
    return sum(residual, apply_activation(y, activation))


def check_channels(op: str, x: jax.Array, kernel: jax.Array, groups: int) -> None:
    channels = x.shape[-1]
    per_group, filters = kernel.shape[-2:]
    if channels % groups or filters % groups:
        raise ShapeError(
            f"{op}: feature_group_count={groups} must divide both the {channels} channels of x "
            f"and the {filters} filters of the kernel"
        )
    if per_group * groups != channels or 0 in kernel.shape:
        raise ShapeError(
            f"{op}: x of shape {x.shape} has {channels} channels, on its last axis. In {groups} group(s) that needs a "
            f"kernel of shape (..., {channels // groups}, filters), with no empty axis, not {kernel.shape}"
            + ("; if x has its channels first, move them last" if x.shape[1] == per_group * groups != channels else "")
        )
