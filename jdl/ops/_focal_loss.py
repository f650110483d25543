"""The focal loss of RetinaNet."""

import numbers

import chex
import jax
import jax.numpy as jnp

from jdl._backend.dtypes import widen
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError

_OP = "sigmoid_focal_loss"


def sigmoid_focal_loss(
    logits: jax.Array, targets: jax.Array, *, alpha: float | None = 0.25, gamma: float = 2.0, reduction: str = "none"
) -> jax.Array:
    """Computes binary cross-entropy with easy examples weighted down (Lin et al., 2017, arXiv:1708.02002).

    With p = sigmoid(logits) and targets t, the loss is a * e ** gamma * -(t log(p) + (1 - t) log(1 - p)), where the
    error e is t (1 - p) + (1 - t) p and the weight a is t alpha + (1 - t) (1 - alpha). Values and gradients are
    finite for all finite logits.

    Args:
        logits: an array of any shape.
        targets: of the same shape: 1 for a positive, 0 for a negative, or a value between them.
        alpha: the weight of positives, from 0 to 1. None, or torchvision's -1, weights both kinds by 1.
        gamma: how strongly easy examples are weighted down. 0 gives plain cross-entropy.
        reduction: "none" keeps the shape, and "sum" and "mean" give a scalar. The mean of no elements is 0.

    Returns:
        The loss, in at least float32.

    Example:
        >>> loss = jdl.ops.sigmoid_focal_loss(jnp.array([0.0, 0.0, 4.0]), jnp.array([1, 0, 1]))
        >>> print(np.round(loss.tolist(), 3))
        [0.043 0.13  0.   ]
    """
    checks.choice(_OP, "reduction", reduction, ("none", "sum", "mean"))
    logits = widen(checks.floats(_OP, "logits", logits))
    targets = checks.array(_OP, "targets", targets).astype(logits.dtype)
    if targets.shape != logits.shape:
        raise ShapeError(
            f"{_OP}: targets must have the shape of logits, {logits.shape}, not {targets.shape}; "
            "`jax.nn.one_hot` makes them from class numbers"
        )
    if isinstance(alpha, numbers.Real) and alpha == -1:
        alpha = None
    if isinstance(alpha, numbers.Real) and not 0 <= alpha <= 1:
        raise JdlError(f"{_OP}: alpha must be from 0 to 1, or None, not {alpha!r}")
    if isinstance(gamma, numbers.Real) and not gamma >= 0:
        raise JdlError(f"{_OP}: gamma must be at least 0, not {gamma!r}")
    entropy = targets * jax.nn.softplus(-logits) + (1 - targets) * jax.nn.softplus(logits)
    error = targets * jax.nn.sigmoid(-logits) + (1 - targets) * jax.nn.sigmoid(logits)
    # For gamma below 1, the power's slope at an error of 0 is infinite.
    loss = entropy * jnp.maximum(error, jnp.finfo(error.dtype).tiny) ** gamma
    if alpha is not None:
        loss *= targets * alpha + (1 - targets) * (1 - alpha)
    chex.assert_equal_shape([logits, loss])
    if reduction == "none":
        return loss
    return loss.mean() if reduction == "mean" and loss.size != 0 else loss.sum()
