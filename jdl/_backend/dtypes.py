"""The precision that ops compute in."""

import jax
import jax.numpy as jnp
from jax import lax

_DEFAULTS = (None, lax.Precision.DEFAULT, "default", "fastest", "bfloat16")


def widen(x: jax.Array) -> jax.Array:
    """Converts 16-bit floats to float32."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def precision_in_force(precision: lax.PrecisionLike) -> lax.PrecisionLike:
    return jax.default_matmul_precision.value if precision is None else precision


def is_above_default(precision: lax.PrecisionLike) -> bool:
    """Whether the caller, or JAX's setting, asks for more than the fastest arithmetic."""
    precision = precision_in_force(precision)
    return any(each not in _DEFAULTS for each in (precision if isinstance(precision, tuple | list) else [precision]))
