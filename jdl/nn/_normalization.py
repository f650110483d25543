"""Modules that normalise."""

import jax
import jax.numpy as jnp
from flax import nnx

from jdl import ops
from jdl._backend.activations import Activation
from jdl._backend.normalization import has_frozen_kernel, normalize_batch, normalize_frozen
from jdl._base import checks
from jdl._modules.linen import statistics_are_fixed


class BatchNorm(nnx.Module):
    """Batch normalisation of x [..., num_features], with the variables and modes of `nnx.BatchNorm`.

    It starts in training mode, where it uses the batch's statistics and updates the running ones. In a linen
    model it does so only while "batch_stats" is mutable.

    Args:
        num_features: the input's channels.
        momentum: the share of the running statistics that each update keeps.
        epsilon: is added to the variance.
        epsilon_outside: divide by sqrt(variance) + epsilon instead, as pjreddie's Darknet does on a CPU.
        use_bias: learn a bias as well as a scale.
        axis_name: also average over this axis of `jax.shard_map` or `jax.vmap`. A batch that is sharded under
            `jax.jit` needs none.
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> norm = jdl.nn.BatchNorm(1, momentum=0.5)
        >>> _ = norm(jnp.array([[1.0], [5.0]]))
        >>> print(norm.mean[...])
        [1.5]
    """

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        epsilon_outside: bool = False,
        use_bias: bool = True,
        axis_name: str | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        checks.positive("BatchNorm", "num_features", num_features)
        self.scale = nnx.Param(jnp.ones(num_features, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(num_features, jnp.float32)) if use_bias else None
        self.mean = nnx.BatchStat(jnp.zeros(num_features, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(num_features, jnp.float32))
        self.momentum = momentum
        self.axis_name = axis_name
        self.epsilon = epsilon
        self.epsilon_outside = epsilon_outside
        self.use_running_average = False

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._activated(x, "linear", fused=True)

    def _activated(self, x: jax.Array, activation: Activation, fused: bool) -> jax.Array:
        scale = self.scale[...]
        bias = None if self.bias is None else self.bias[...]
        stored = self.mean[...], self.var[...]
        training = not (self.use_running_average or statistics_are_fixed())
        if fused and training and self.axis_name is None:
            bias = jnp.zeros_like(scale) if bias is None else bias
            y, mean, variance = normalize_batch(x, scale, bias, activation, self.epsilon, self.epsilon_outside)
        elif fused and not training and has_frozen_kernel(x, vectors := (*stored, scale, bias), activation):
            return normalize_frozen(x, vectors, activation, self.epsilon, self.epsilon_outside)
        else:
            mean, variance = ops.batch_statistics(x, axis_name=self.axis_name) if training else stored
            y = ops.batch_norm(
                x, mean, variance, scale, bias, epsilon=self.epsilon, epsilon_outside=self.epsilon_outside
            )
            y = ops.activate(y, activation)
        if training:
            for running, value in ((self.mean, mean), (self.var, variance)):
                updated = self.momentum * running[...] + (1 - self.momentum) * jax.lax.stop_gradient(value)
                running[...] = updated.astype(running.dtype)
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode."""
        if use_running_average is not None:
            self.use_running_average = use_running_average


class L2Normalize(nnx.Module):
    """SSD's Normalize: `jdl.ops.l2_normalize` of x [N, ..., num_features] with a learned scale.

    Args:
        num_features: the input's channels.
        initial_scale: the scale's value before training.
        across_spatial: normalise each whole image, instead of each pixel.
        channel_shared: learn one scale for all channels, instead of one for each.
        epsilon: is added to the sum of squares.
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> print(jdl.nn.L2Normalize(2)(jnp.array([[3.0, 4.0]])))
        [[12. 16.]]
    """

    def __init__(
        self,
        num_features: int,
        *,
        initial_scale: float = 20.0,
        across_spatial: bool = False,
        channel_shared: bool = False,
        epsilon: float = 1e-10,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        checks.positive("L2Normalize", "num_features", num_features)
        self.scale = nnx.Param(jnp.full(() if channel_shared else num_features, initial_scale, jnp.float32))
        self.across_spatial = across_spatial
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.l2_normalize(x, self.scale[...], across_spatial=self.across_spatial, epsilon=self.epsilon)
