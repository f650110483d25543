"""The arithmetic that the GPU and TPU kernels share."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jdl_kernels.layers import Convolution

# A kernel's view of memory. JAX exports no type that covers the slices of one.
Ref: TypeAlias = Any


def split(index: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` of an index that is not negative, without the sign corrections that hide contiguity from a compiler."""
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))


def _mish(z: jax.Array) -> jax.Array:
    # tanh(log(1 + e)) = u / (u + 2) for u = (1 + e)^2 - 1. The cap keeps u finite.
    e = jnp.exp(jnp.minimum(z, 20.0))
    u = e * (e + 2.0)
    return z * (u / (u + 2.0))


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "linear": lambda z: z,
    "leaky": lambda z: jnp.where(z > 0, z, 0.1 * z),
    # These use `where`, since a GPU's maximum turns a NaN into the other operand.
    "relu": lambda z: jnp.where(z < 0, 0.0, z),
    "relu6": lambda z: jnp.where(z < 0, 0.0, jnp.where(z > 6, 6.0, z)),
    "logistic": lambda z: 1.0 / (1.0 + jnp.exp(-z)),
    "swish": lambda z: z / (1.0 + jnp.exp(-z)),
    "mish": _mish,
}


def product(layer: Convolution, pixels: jax.Array, weights: jax.Array) -> jax.Array:
    """Multiplies on the matrix units, into float32."""
    precision = lax.Precision.HIGHEST if layer.exact else lax.Precision.DEFAULT
    return jnp.dot(pixels, weights, precision=precision, preferred_element_type=jnp.float32)


def epilogue(layer: Convolution, total: jax.Array, bias: jax.Array, *residual: jax.Array) -> jax.Array:
    """Finishes a tile of sums, and rounds once."""
    y = ACTIVATIONS[layer.activation](total + bias.astype(jnp.float32))
    return sum((each.astype(jnp.float32) for each in residual), y).astype(layer.dtype)
