"""Batch norm, fused with an activation, for float32 [..., C]."""

from collections.abc import Sequence

import jax
import numpy as np

from jdl_kernels.cpu import library
from jdl_kernels.cpu.steps import ACTIVATIONS


def batch_norm(*arrays: jax.Array, activation: str, epsilon: float, epsilon_outside: bool) -> Sequence[jax.Array]:
    """Runs the forward or the backward pass, by the batch's own statistics.

    Args:
        arrays: (x, scale, bias), which gives (y, mean, variance); or (x, scale, bias, cotangent, mean, variance),
            which gives the gradients of (x, scale, bias).
        activation: a name in `ACTIVATIONS`.
        epsilon: the small number that keeps the divisor above zero.
        epsilon_outside: add `epsilon` to the standard deviation, and not to the variance.
    """
    return library.call(
        "jdl_batch_norm",
        arrays,
        [array.shape for array in arrays[:3]],
        aliases={3: 0} if len(arrays) > 3 else {},
        activation=np.int64(ACTIVATIONS.index(activation)),
        epsilon=np.float64(epsilon),
        epsilon_outside=bool(epsilon_outside),
    )


def frozen_norm(*arrays: jax.Array, activation: str) -> Sequence[jax.Array]:
    """Computes activation((x - mean) * gain + bias) from (x, gain, bias, mean).

    With a cotangent after those, it gives the gradients of (x, gain, bias).
    """
    backwards = len(arrays) > 4
    shapes = [array.shape for array in arrays[: 3 if backwards else 1]]
    aliases = {4: 0} if backwards else {}
    return library.call("jdl_frozen_norm", arrays, shapes, aliases, activation=np.int64(ACTIVATIONS.index(activation)))
