"""Activations by name."""

import chex
import jax

from jdl._backend.activations import FUNCTIONS, Activation, resolve_activation
from jdl._base import checks


def activate(x: jax.Array, activation: Activation) -> jax.Array:
    """Applies an activation.

    Args:
        x: an array of any shape, with channels last.
        activation: a callable, or a Darknet name: linear, leaky (slope 0.1), relu, relu6, logistic, swish, mish,
            hard_mish, gelu, elu, selu, tanh, loggy, hardtan, lhtan, plse, stair, ramp, relie, revleaky,
            normalize_channels, normalize_channels_softmax, normalize_channels_softmax_maxval. Or a name of `jax.nn`
            and PyTorch: silu, sigmoid, hard_swish, hard_sigmoid, hard_tanh, identity, or leaky_relu, which has their
            slope of 0.01. Letter case and underscores do not count.

    Example:
        >>> print(jdl.ops.activate(jnp.array([-10.0, 2.0]), "leaky"))
        [-1.  2.]
    """
    activation = resolve_activation("activate", activation)
    x = checks.floats("activate", "x", x)
    if callable(activation):
        return activation(x)
    y = FUNCTIONS[activation](x)
    chex.assert_equal_shape([x, y])
    return y
