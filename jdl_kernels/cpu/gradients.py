"""The backward passes of convolution and of max pooling."""

import jax
import jax.numpy as jnp

from jdl_kernels.cpu import library
from jdl_kernels.cpu.algorithms import Allowed, convolution_layer
from jdl_kernels.cpu.steps import Place, Role, StepSpec, View, pool_layer
from jdl_kernels.geometry import Geometry, Shape


def input_gradient(
    kernel: jax.Array, cotangent: jax.Array, *, shape: Shape, geometry: Geometry, direct: bool = False
) -> jax.Array:
    """Returns the gradient of conv(x, kernel) for an x of this shape."""
    layer = convolution_layer(shape, kernel.shape, geometry, allowed=Allowed(winograd=not direct), role=Role.INPUT)
    return _run(layer, kernel, cotangent, shape)


def kernel_gradient(
    x: jax.Array, cotangent: jax.Array, *, shape: Shape, geometry: Geometry, direct: bool = False
) -> jax.Array:
    """Returns the gradient of conv(x, kernel) for a kernel of this shape."""
    layer = convolution_layer(x.shape, shape, geometry, allowed=Allowed(winograd=not direct), role=Role.KERNEL)
    return _run(layer, x, cotangent, shape)


def max_pool_gradient(x: jax.Array, cotangent: jax.Array, *, window: Shape, geometry: Geometry) -> jax.Array:
    """Returns the gradient of max_pool(x). Each window's cotangent goes to the first of its maxima."""
    return _run(pool_layer("max_pool", x.shape, window, geometry)._replace(role=Role.INPUT), x, cotangent, x.shape)


def _run(layer: StepSpec, known: jax.Array, cotangent: jax.Array, shape: Shape) -> jax.Array:
    x, kernel = (Place(2), Place(0)) if layer.role == Role.INPUT else (Place(0), Place(2))
    code = layer.encode(View(x, layer.input_shape[3]), View(Place(1), layer.output_shape[3]), kernel=kernel)
    inputs = [array.astype(jnp.float32) for array in (known, cotangent)]
    return library.run_program(code, inputs, [shape])[0].astype(cotangent.dtype)
