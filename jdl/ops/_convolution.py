"""Grouped convolution with an optional bias and activation."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jdl import _checks
from jdl._errors import ShapeError
from jdl.ops import _conv_primitive, _conv_xla, _dispatch, _pallas, _sharding
from jdl.ops._activations import Activation, activate, resolve_activation
from jdl.ops._dtypes import precision_in_force
from jdl.ops._windows import Padding, Size, assert_output_shape, resolve_geometry
from jdl_kernels import arithmetic, cpu
from jdl_kernels.layers import Convolution


def conv2d(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    *,
    strides: Size = 1,
    padding: Padding = "HALF",
    kernel_dilation: Size = 1,
    feature_group_count: int = 1,
    activation: Activation = "linear",
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """Computes activation(cross-correlation of x with kernel + bias).

    Args:
        x: [N, H, W, C]. The result has its dtype, to which the kernel and bias are cast.
        kernel: [height, width, C / feature_group_count, F].
        bias: [F].
        padding: an int, an int or a (before, after) pair for each axis, "VALID", "SAME", or "HALF".
            "HALF" is Darknet's `pad=1`: dilation * (size // 2) on both sides. It differs from "SAME"
            for strides above 1 and for even sizes.
        feature_group_count: groups are neighbouring channels and neighbouring filters. C is depthwise.
        activation: a name or a callable, as in `activate`.
        precision: by default JAX's setting. "highest" makes an accelerator multiply in full float32. On a CPU
            it takes a direct algorithm in place of Winograd's, whose rounding errors and NaNs spread over a tile.
        implementation: "xla", "native" (the CPU kernels) or "pallas" (the GPU and TPU kernels, which a CPU
            only interprets). A named one runs or raises with the reason. None takes the CPU kernels on a
            CPU, and elsewhere XLA, except for layers at which Pallas was measured to be faster.

    Returns:
        [N, H', W', F], where H' = (H + padding - dilation * (height - 1) - 1) // stride + 1.

    Example:
        >>> x, kernel = jnp.ones((1, 6, 8, 4)), jnp.ones((3, 3, 2, 10))
        >>> y = jdl.ops.conv2d(x, kernel, strides=2, feature_group_count=2, activation="leaky")
        >>> y.shape, float(y[0, 0, 0, 0]), float(y[0, 1, 1, 0])
        ((1, 3, 4, 10), 8.0, 18.0)
    """
    options = (strides, padding, kernel_dilation, feature_group_count, activation, precision, implementation)
    return convolve("conv2d", "HW", x, kernel, bias, *options)


def conv3d(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    *,
    strides: Size = 1,
    padding: Padding = "HALF",
    kernel_dilation: Size = 1,
    feature_group_count: int = 1,
    activation: Activation = "linear",
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """`conv2d` for x of [N, D, H, W, C] and a kernel of [depth, height, width, C / groups, F]. XLA only.

    Example:
        >>> jdl.ops.conv3d(jnp.ones((1, 4, 6, 8, 2)), jnp.ones((1, 3, 3, 2, 5)), strides=(1, 2, 2)).shape
        (1, 4, 3, 4, 5)
    """
    options = (strides, padding, kernel_dilation, feature_group_count, activation, precision, implementation)
    return convolve("conv3d", "DHW", x, kernel, bias, *options)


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
    """What `conv2d` and `conv3d` do. A residual, of the result's shape and dtype, is added after the activation."""
    x = _checks.floats(op, "x", x, f"N{spatial}C")
    kernel = _checks.floats(op, "kernel", kernel, f"{spatial}IO").astype(x.dtype)
    groups = _checks.positive(op, "feature_group_count", groups)
    _check_channels(op, x, kernel, groups)
    if bias is not None:
        bias = _checks.per_channel(op, "bias", bias, kernel.shape[-1]).astype(x.dtype)
    activation, precision = resolve_activation(op, activation), precision_in_force(precision)
    geometry = resolve_geometry(op, x.shape[1:-1], kernel.shape[:-2], strides, padding, dilation)
    geometry = geometry._replace(groups=groups)

    not_native = cpu.supports(x.shape, kernel.shape, x.dtype, geometry)
    if implementation is None and _sharding.is_on_a_mesh(x, kernel):
        not_native = "the kernels split only the batch, and XLA any axis"
    chosen = _dispatch.choose(op, implementation, not_native=not_native)
    fused = activation if isinstance(activation, str) and activation in arithmetic.ACTIVATIONS else "linear"
    merged = residual if fused == activation else ()
    exact = _pallas.is_exact(x.dtype, precision)
    layer = Convolution(x.shape, kernel.shape, x.dtype.name, geometry, fused, bool(merged), exact)
    if _pallas.is_chosen(op, implementation, layer, x, kernel):
        bias = jnp.zeros(kernel.shape[-1], x.dtype) if bias is None else bias
        y = _pallas.run(layer, x, kernel, bias, *merged, required=implementation is not None, precision=precision)
        activation, residual = ("linear", ()) if fused == activation else (activation, residual)
    elif chosen == "native":
        fused = activation if isinstance(activation, str) and activation in cpu.ACTIVATIONS else "linear"
        call = _conv_primitive.Call(geometry, fused, precision, required=implementation is not None)
        weights = [kernel] if bias is None else [kernel, bias]
        y = _sharding.per_shard(functools.partial(_conv_primitive.convolve, call), x, *weights)
        activation = "linear" if fused == activation else activation
    else:
        rewritten = _dispatch.default_platform() == "cpu" and not _dispatch.plain_convolutions.value
        xla = _conv_xla.convolve_on_cpu if rewritten else _conv_xla.convolve
        product = functools.partial(xla, geometry=geometry, precision=precision)
        # Left to itself, XLA gathers a sharded batch for a grouped convolution.
        y = _sharding.per_shard(product, x, kernel) if groups > 1 else product(x, kernel)
        y = y if bias is None else y + jnp.expand_dims(bias, range(y.ndim - 1))
    assert_output_shape(y, geometry.output_shape(x.shape, kernel.shape))
    return sum(residual, activate(y, activation))


def _check_channels(op: str, x: jax.Array, kernel: jax.Array, groups: int) -> None:
    channels, (per_group, filters) = x.shape[-1], kernel.shape[-2:]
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
