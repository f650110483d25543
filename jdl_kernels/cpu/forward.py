"""Runs single layers, on weights that may change from call to call."""

import jax
import jax.numpy as jnp

from jdl_kernels.cpu import library
from jdl_kernels.cpu.algorithms import Allowed, convolution_layer
from jdl_kernels.cpu.steps import ABSENT, Place, View, pool_layer
from jdl_kernels.geometry import Geometry, Shape

MAX_WINDOW = 1 << 15  # as checked in src/program.h


def why_unsupported(x: Shape, kernel: Shape, dtype: jax.typing.DTypeLike, geometry: Geometry) -> str | None:
    """Returns why the kernels cannot run this convolution, or None if they can."""
    if reason := library.unavailable():
        return reason
    if len(x) != 4:
        return "the CPU kernels are two-dimensional"
    if not all(isinstance(size, int) and size > 0 for size in (*x, *kernel)):
        return "the CPU kernels need fixed sizes above zero"
    if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return f"the CPU kernels compute in float32, not {jnp.dtype(dtype).name}"
    padding = [side for pair in geometry.padding for side in pair]
    if min(padding) < 0 or max(*kernel[:2], *geometry.strides, *geometry.dilation, *padding) > MAX_WINDOW:
        return f"the CPU kernels take windows, strides and padding from 0 to {MAX_WINDOW}"
    return None


def conv2d(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    *,
    geometry: Geometry,
    activation: str = "linear",
    direct: bool = False,
) -> jax.Array:
    """Computes activation(conv(x, kernel) + bias) for NHWC and HWIO, in float32. `direct` rules out Winograd."""
    layer = convolution_layer(x.shape, kernel.shape, geometry, activation, allowed=Allowed(winograd=not direct))
    inputs = [array.astype(jnp.float32) for array in (x, kernel, bias) if array is not None]
    code = layer.encode(
        View(Place(0), x.shape[3]),
        View(Place(len(inputs)), kernel.shape[3]),
        kernel=Place(1),
        bias=ABSENT if bias is None else Place(2),
    )
    return library.run_program(code, inputs, [layer.output_shape])[0].astype(x.dtype)


def max_pool(x: jax.Array, *, window: Shape, geometry: Geometry) -> jax.Array:
    """Takes the maximum of each window of an NHWC array. Padded cells are ignored."""
    layer = pool_layer("max_pool", x.shape, window, geometry)
    code = layer.encode(View(Place(0), x.shape[3]), View(Place(1), x.shape[3]))
    return library.run_program(code, [x], [layer.output_shape])[0]
