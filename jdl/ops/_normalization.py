"""Batch normalisation and SSD's L2 normalisation."""

import chex
import jax
import jax.numpy as jnp

from jdl._backend.dtypes import widen
from jdl._backend.normalization import normalize, statistics
from jdl._base import checks


def batch_statistics(x: jax.Array, *, axis_name: str | None = None) -> tuple[jax.Array, jax.Array]:
    """Returns the mean [C] and the biased variance [C] of each channel, in at least float32.

    Args:
        x: the input, [..., C].
        axis_name: also average over this axis of `jax.shard_map` or `jax.vmap`. A batch that is sharded under
            `jax.jit` needs none.

    Example:
        >>> mean, variance = jdl.ops.batch_statistics(jnp.array([[1.0], [5.0]]))
        >>> print(mean, variance)
        [3.] [4.]
    """
    return statistics(checks.with_channels("batch_statistics", x), axis_name)


def batch_norm(
    x: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    epsilon: float = 1e-5,
    epsilon_outside: bool = False,
) -> jax.Array:
    """Computes (x - mean) / sqrt(variance + epsilon) * scale + bias (Ioffe and Szegedy, 2015, arXiv:1502.03167).

    Args:
        x: the input, [..., C].
        mean: [C].
        variance: [C].
        scale: [C], or None for 1.
        bias: [C], or None for 0.
        epsilon: is added to the variance.
        epsilon_outside: divide by sqrt(variance) + epsilon instead, as pjreddie's Darknet does on a CPU.

    Example:
        >>> x = jnp.array([[1.0], [5.0]])
        >>> print(jdl.ops.batch_norm(x, *jdl.ops.batch_statistics(x), epsilon=0.0).ravel())
        [-1.  1.]
    """
    x = checks.with_channels("batch_norm", x)
    named = {"mean": mean, "variance": variance, "scale": scale, "bias": bias}
    vectors = [
        None if value is None else checks.per_channel("batch_norm", name, value, x.shape[-1])
        for name, value in named.items()
    ]
    y = normalize(x, *vectors, epsilon, epsilon_outside)
    chex.assert_equal_shape([x, y])
    return y


def l2_normalize(
    x: jax.Array, scale: jax.Array | float | None = None, *, across_spatial: bool = False, epsilon: float = 1e-10
) -> jax.Array:
    """Computes scale * x / sqrt(sum(x^2) + epsilon), Caffe SSD's Normalize. Its gradient is finite at 0.

    Args:
        x: [N, ..., C].
        scale: [C], or one number for all channels.
        across_spatial: sum over everything but the batch axis, instead of over each pixel's channels.
        epsilon: is added to the sum of squares.

    Example:
        >>> print(jdl.ops.l2_normalize(jnp.array([[3.0, 4.0]]), 10.0))
        [[6. 8.]]
    """
    x = checks.with_channels("l2_normalize", x)
    wide = widen(x)
    axes = tuple(range(1, x.ndim)) if across_spatial else -1
    y = wide / jnp.sqrt(jnp.square(wide).sum(axes, keepdims=True) + epsilon)
    if scale is not None:
        scale = checks.array("l2_normalize", "scale", scale)
        if scale.shape not in ((), (1,)):
            checks.per_channel("l2_normalize", "scale", scale, x.shape[-1])
        y = y * scale.astype(y.dtype).reshape(*[1] * (x.ndim - 1), -1)
    chex.assert_equal_shape([x, y])
    return y.astype(x.dtype)
