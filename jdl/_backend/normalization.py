"""Batch norm's formulas, and its two modes as ops with CPU kernels."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend import dispatch, fused_primitive
from jdl._backend.activations import Activation, apply_activation
from jdl._backend.dtypes import widen
from jdl._backend.fused_primitive import Arrays
from jdl._base import checks
from jdl_kernels import cpu
from jdl_kernels.geometry import Shape

_TINY = 1e-30  # keeps the root's derivative finite for a channel that never varies

Array = TypeVar("Array", jax.Array, np.ndarray)


def statistics(x: jax.Array, axis_name: str | None = None) -> tuple[jax.Array, jax.Array]:
    x = widen(x)

    def average(values: jax.Array) -> jax.Array:
        mean = values.mean(range(x.ndim - 1), keepdims=True)
        return mean if axis_name is None else jax.lax.pmean(mean, axis_name)

    mean = average(x)
    # Two passes: E[x^2] - mean^2 cancels to nothing when the mean is large.
    return mean.reshape(-1), average(jnp.square(x - mean)).reshape(-1)


@functools.partial(jax.jit, static_argnums=6)
def normalize(
    x: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    epsilon: float,
    epsilon_outside: bool,
) -> jax.Array:
    wide = widen(x)

    def channelwise(vector: jax.Array) -> jax.Array:
        return vector.astype(wide.dtype).reshape(*[1] * (x.ndim - 1), -1)

    deviation = _deviation(channelwise(variance), epsilon, epsilon_outside)
    y = (wide - channelwise(mean)) * ((1 if scale is None else channelwise(scale)) / deviation)
    return (y if bias is None else y + channelwise(bias)).astype(x.dtype)


def _deviation(variance: jax.Array, epsilon: float, epsilon_outside: bool) -> jax.Array:
    return jnp.sqrt(variance + _TINY) + epsilon if epsilon_outside else jnp.sqrt(variance + epsilon)


def with_norm_folded(
    kernel: Array,
    bias: Array | float,
    mean: Array,
    variance: Array,
    scale: Array,
    offset: Array | float,
    epsilon: float,
) -> tuple[Array, Array]:
    """Returns the kernel [..., F] and the bias of one convolution that equals a convolution and its batch norm."""
    factor = scale / (variance + epsilon) ** 0.5
    return kernel * factor.reshape(*[1] * (kernel.ndim - 1), -1), (bias - mean) * factor + offset


def has_frozen_kernel(x: jax.Array, vectors: Sequence[jax.Array | None], activation: Activation) -> bool:
    """Without an activation, XLA's one loop is as fast. A predictor folds batch norm away."""
    if activation not in cpu.ACTIVATIONS[1:] or dispatch.plain_convolutions.value or x.dtype != jnp.float32:
        return False
    return all(each is not None and (each.shape, each.dtype) == (x.shape[-1:], x.dtype) for each in vectors)


def normalize_frozen(
    x: jax.Array, vectors: Sequence[jax.Array], activation: Activation, epsilon: float, epsilon_outside: bool
) -> jax.Array:
    """Returns activation(batch norm of x). `vectors` are the mean, the variance, the scale and the bias."""
    mean, variance, scale, bias = vectors
    gain = scale / _deviation(variance, epsilon, epsilon_outside)
    return fused_primitive.run(_NormalizeFrozen(str(activation)), x, gain, bias, mean)[0]


def normalize_batch(
    x: jax.Array, scale: jax.Array, bias: jax.Array, activation: Activation, epsilon: float, epsilon_outside: bool
) -> Arrays:
    """Returns activation(batch norm of x by its own statistics), and those statistics without their gradients."""
    x = checks.with_channels("batch_norm", x)
    vectors = [checks.per_channel("batch_norm", *pair, x.shape[-1]) for pair in (("scale", scale), ("bias", bias))]
    fused = activation if isinstance(activation, str) and activation in cpu.ACTIVATIONS else "linear"
    y, *moments = fused_primitive.run(_NormalizeBatch(fused, float(epsilon), epsilon_outside), x, *vectors)
    return [y if fused == activation else apply_activation(y, activation), *moments]


@dataclasses.dataclass(frozen=True)
class _NormalizeBatch:
    activation: str
    epsilon: float
    epsilon_outside: bool

    arity = 3

    def shapes(self, x: Shape) -> list[Shape]:
        return [x, x[-1:], x[-1:]]

    def formula(self, operands: Arrays) -> Arrays:
        x, scale, bias = operands
        moments = statistics(x)
        y = normalize(x, *moments, scale, bias, self.epsilon, self.epsilon_outside)
        return [apply_activation(y, self.activation), *jax.lax.stop_gradient(moments)]

    def forward(self, operands: Arrays) -> Arrays:
        return cpu.batch_norm(*operands, **dataclasses.asdict(self))

    def backward(self, operands: Arrays, statistics: Arrays, cotangent: jax.Array) -> Arrays:
        return cpu.batch_norm(*operands, cotangent, *statistics, **dataclasses.asdict(self))


@dataclasses.dataclass(frozen=True)
class _NormalizeFrozen:
    activation: str
    arity = 4

    def shapes(self, x: Shape) -> list[Shape]:
        return [x]

    def formula(self, operands: Arrays) -> Arrays:
        x, *vectors = operands
        gain, bias, mean = (jnp.expand_dims(each, range(x.ndim - 1)) for each in vectors)
        return [apply_activation((x - mean) * gain + bias, self.activation)]

    def forward(self, operands: Arrays) -> Arrays:
        return cpu.frozen_norm(*operands, activation=self.activation)

    def backward(self, operands: Arrays, statistics: Arrays, cotangent: jax.Array) -> Arrays:
        of_x, of_gain, of_bias = cpu.frozen_norm(*operands, cotangent, activation=self.activation)
        return [of_x, of_gain, of_bias, -operands[1] * of_bias]
