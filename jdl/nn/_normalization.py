"""Modules that normalise."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeGuard

import jax
import jax.numpy as jnp
from flax import nnx

from jdl import ops
from jdl._backend.activations import Activation
from jdl._backend.normalization import has_frozen_kernel, normalize_batch, normalize_frozen
from jdl._base import checks
from jdl._base.errors import JdlError
from jdl._modules.building import Norm, statistics_are_fixed
from jdl._modules.wrapping import as_trainable_module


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
        axis_name: also average over this axis of `jax.shard_map` or `jax.vmap`, which synchronises the devices.
            Outside them it has no effect, since a batch that is sharded under `jax.jit` is synchronised anyway.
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
        self.scale: nnx.Variable = nnx.Param(jnp.ones(num_features, jnp.float32))
        self.bias: nnx.Variable | None = nnx.Param(jnp.zeros(num_features, jnp.float32)) if use_bias else None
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
        scale, bias = self._affine()
        # Equinox differentiates every array of a model, and its optimiser must not move the statistics.
        stored = jax.lax.stop_gradient((self.mean[...], self.var[...]))
        training = self._is_training()
        axis_name = _bound(self.axis_name) if training else None
        if fused and training and axis_name is None:
            bias = jnp.zeros_like(scale) if bias is None else bias
            y, mean, variance = normalize_batch(x, scale, bias, activation, self.epsilon, self.epsilon_outside)
        elif fused and not training and bias is not None and has_frozen_kernel(x, (*stored, scale, bias), activation):
            return normalize_frozen(x, (*stored, scale, bias), activation, self.epsilon, self.epsilon_outside)
        else:
            mean, variance = ops.batch_statistics(x, axis_name=axis_name) if training else stored
            y = ops.batch_norm(
                x, mean, variance, scale, bias, epsilon=self.epsilon, epsilon_outside=self.epsilon_outside
            )
            y = ops.activate(y, activation)
        if training:
            for running, value in ((self.mean, mean), (self.var, variance)):
                updated = self.momentum * running[...] + (1 - self.momentum) * jax.lax.stop_gradient(value)
                running[...] = updated.astype(running.dtype)
        return y

    def _affine(self) -> tuple[jax.Array, jax.Array | None]:
        return self.scale[...], None if self.bias is None else self.bias[...]

    def _is_training(self) -> bool:
        return not (self.use_running_average or statistics_are_fixed())

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            # Equinox's inference_mode looks for this attribute, and would skip the norm in silence.
            if name == "inference" and self._is_training():
                raise JdlError(
                    "BatchNorm: equinox.nn.inference_mode sets only leaves, and an NNX module's mode is not one. "
                    "Call eval() on each jdl block first, or use jdl.for_inference"
                )
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode."""
        if use_running_average is not None:
            self.use_running_average = use_running_average


def _bound(axis_name: str | None) -> str | None:
    """Returns None where no such axis exists and the batch is whole."""
    if axis_name is not None:
        try:
            jax.lax.axis_size(axis_name)
        except NameError:
            if axes := jax.sharding.get_abstract_mesh().manual_axes:
                raise JdlError(f"BatchNorm: axis_name is {axis_name!r}, but shard_map has the axes {axes}") from None
            return None
    return axis_name


class FrozenBatchNorm(BatchNorm):
    """A `BatchNorm` that never changes, in either mode, as detectors have it in a backbone trained on larger batches.

    Its scale and bias are `nnx.BatchStat`s, so no optimiser sees them. It loads a batch norm's tensors and files.

    Args:
        num_features: the input's channels.
        epsilon: is added to the variance.
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> norm = jdl.nn.FrozenBatchNorm(1, epsilon=3.0)
        >>> norm.train()
        >>> print(norm(jnp.array([[1.0], [5.0]])).ravel(), norm.mean[...])
        [0.5 2.5] [0.]
    """

    def __init__(self, num_features: int, *, epsilon: float = 1e-5, rngs: nnx.Rngs | None = None) -> None:
        super().__init__(num_features, epsilon=epsilon)
        self.scale, self.bias = map(nnx.BatchStat, self._affine())
        self.use_running_average = True

    def _affine(self) -> tuple[jax.Array, jax.Array | None]:
        return jax.lax.stop_gradient(super()._affine())

    def _is_training(self) -> bool:
        return False


def made_norm(
    op: str, norm: Norm, features: int, epsilon: float, momentum: float, rngs: nnx.Rngs
) -> Callable[[jax.Array], jax.Array]:
    """Calls a block's `norm` argument."""
    if norm is BatchNorm:
        return BatchNorm(features, momentum=momentum, epsilon=epsilon)
    if norm is FrozenBatchNorm:
        return FrozenBatchNorm(features, epsilon=epsilon)
    if isinstance(norm, nnx.Module) or not callable(norm):
        raise JdlError(
            f"{op}: norm(features, rngs=rngs) must make a module, as functools.partial(nnx.GroupNorm, num_groups=8) "
            f"does, or norm must be None; it is a {type(norm).__name__}"
        )
    check_no_settings(op, epsilon, momentum)
    return as_trainable_module(norm(features, rngs=rngs), f"{op}, norm")


def check_no_settings(op: str, epsilon: float, momentum: float) -> None:
    if (epsilon, momentum) != (1e-5, 0.9):
        raise JdlError(f"{op}: epsilon and momentum are for its own batch norm; give them to the one you pass")


def _is_plain(norm: object) -> TypeGuard[BatchNorm]:
    """A subclass may do something else when it is called."""
    return isinstance(norm, BatchNorm) and type(norm).__call__ is BatchNorm.__call__


def normalized(norm: Callable[..., jax.Array], x: jax.Array, activation: Activation, fused: bool) -> jax.Array:
    """Returns activation(norm(x)), in x's dtype."""
    if _is_plain(norm):
        return norm._activated(x, activation, fused)
    # Flax's batch norm cannot tell that a linen model runs it for inference.
    y = norm(x, use_running_average=True) if isinstance(norm, nnx.BatchNorm) and statistics_are_fixed() else norm(x)
    return ops.activate(y.astype(x.dtype), activation)


def folding(norm: object) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | float, float] | None:
    """Returns the mean, variance, scale, bias and epsilon of a plain batch norm that uses its running statistics."""
    if not _is_plain(norm) or norm._is_training() or norm.epsilon_outside:
        return None
    scale, bias = norm._affine()
    mean, variance = jax.lax.stop_gradient((norm.mean[...], norm.var[...]))
    return mean, variance, scale, 0.0 if bias is None else bias, norm.epsilon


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
