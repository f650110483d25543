"""The formula of `fake_quantize`, and the way back from its results to integers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.dtypes import widen
from jdl._backend.marks import marked

MARK = "fake_quantize"
_TOLERANCE = 1e-3  # of a step; float32's rounding moves a weight by 2e-5 at most


@jax.custom_jvp
def _round_straight_through(x: jax.Array) -> jax.Array:
    return jnp.round(x)


_round_straight_through.defjvp(lambda primals, tangents: (_round_straight_through(*primals), tangents[0]))


def _fake_quantize(x: jax.Array, scale: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    steps = _round_straight_through(widen(x) / scale)
    # jnp.clip would halve the gradient of every value that rounds to a bound.
    return (jnp.where(steps < low, low, jnp.where(steps > high, high, steps)) * scale).astype(x.dtype)


# Its arguments are x, the scale, and the lowest and highest multiples of the scale. All have x's rank.
fake_quantize = marked(MARK, _fake_quantize)

# A plan does not fold this, so that a convolution can take the int8 kernel itself.
WIDENING_MARK = "widen_kernel"
widened_kernel = marked(WIDENING_MARK, lambda kernel: kernel.astype(jnp.float32))


class IntegerKernel(NamedTuple):
    values: np.ndarray  # int8
    scales: np.ndarray  # float32, one for each filter


def integer_kernel(kernel: np.ndarray) -> IntegerKernel | None:
    """Returns a kernel [..., F] as int8 multiples of a scale for each filter, or None if it is not made of such."""
    weights = kernel.reshape(-1, kernel.shape[-1]).astype(np.float32, copy=False)
    peaks = np.maximum(weights.max(0), -weights.min(0))
    if not np.isfinite(peaks).all():
        return None
    peaks[peaks == 0] = 1
    values = np.empty(weights.shape, np.int8)
    scales = np.empty_like(peaks)
    sample = weights[:: max(1, len(weights) // 16)]  # rules out most scales cheaply
    left = np.arange(len(peaks))
    for largest in range(1, 129):  # the integer that a filter's largest weight may be
        steps = peaks / np.float32(largest)
        likely = left[_fit(sample[:, left] / steps[left])[1]]
        if not len(likely):
            continue
        integers, fits = _fit(weights.take(likely, 1) / steps[likely])
        found = likely[fits]
        values[:, found], scales[found] = integers.compress(fits, 1), steps[found]
        if not len(left := np.setdiff1d(left, found)):
            return IntegerKernel(values.reshape(kernel.shape), scales)
    return None


def _fit(multiples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rounds a matrix, and says which of its columns were int8 already."""
    integers = np.rint(multiples)
    return integers, ((abs(multiples - integers) < _TOLERANCE) & (integers < 128)).all(0)
