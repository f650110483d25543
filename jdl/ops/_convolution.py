"""Grouped convolution with an optional bias and activation."""

import jax
from jax import lax

from jdl._backend.activations import Activation
from jdl._backend.convolution import convolve
from jdl._backend.windows import Padding, Size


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
        strides: the step between windows: one integer, or one for each axis.
        padding: an int, an int or a (before, after) pair for each axis, "VALID", "SAME", or "HALF". "HALF" is
            Darknet's `pad=1`: dilation * (size // 2) on both sides. It differs from "SAME" for strides above 1 and
            for even sizes.
        kernel_dilation: the step between the kernel's taps: one integer, or one for each axis.
        feature_group_count: groups are neighbouring channels and neighbouring filters. C is depthwise.
        activation: a name that `jdl.ops.activate` knows, or a callable.
        precision: by default JAX's setting. "highest" makes an accelerator multiply in full float32. On a CPU it
            takes a direct algorithm in place of Winograd's, whose rounding errors and NaNs spread over a tile.
        implementation: "xla", "native" (the CPU kernels) or "pallas" (the GPU and TPU kernels, which a CPU only
            interprets). A named one runs or raises with the reason. None takes the CPU kernels on a CPU, and
            elsewhere XLA, except for layers at which Pallas was measured to be faster.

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
    """Computes `conv2d` over three spatial axes.

    Args:
        x: the input, [N, D, H, W, C].
        kernel: [depth, height, width, C / feature_group_count, F].
        bias: [F].
        strides: the step between windows: one integer, or one for each axis.
        padding: an int, an int or a (before, after) pair for each axis, "VALID", "SAME", or "HALF", which is half the
            window on both sides.
        kernel_dilation: the step between the kernel's taps: one integer, or one for each axis.
        feature_group_count: the number of groups of neighbouring channels and filters. One for each channel is
            depthwise.
        activation: a name that `jdl.ops.activate` knows, or a callable.
        precision: the precision of the products; by default JAX's setting.
        implementation: None or "xla". There are no 3D kernels.

    Example:
        >>> jdl.ops.conv3d(jnp.ones((1, 4, 6, 8, 2)), jnp.ones((1, 3, 3, 2, 5)), strides=(1, 2, 2)).shape
        (1, 4, 3, 4, 5)
    """
    options = (strides, padding, kernel_dilation, feature_group_count, activation, precision, implementation)
    return convolve("conv3d", "DHW", x, kernel, bias, *options)
