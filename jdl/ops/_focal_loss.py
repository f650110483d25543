"""Binary cross-entropies that weigh easy examples down."""

import numbers

import chex
import jax
import jax.numpy as jnp

from jdl._backend.dtypes import widen
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError
from jdl.ops._targets import cross_entropy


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
    if isinstance(alpha, numbers.Real) and alpha == -1:
        alpha = None
    if isinstance(alpha, numbers.Real) and not 0 <= alpha <= 1:
        raise JdlError(f"sigmoid_focal_loss: alpha must be from 0 to 1, or None, not {alpha!r}")
    logits, targets = _checked("sigmoid_focal_loss", logits, targets, gamma, reduction)
    entropy = targets * jax.nn.softplus(-logits) + (1 - targets) * jax.nn.softplus(logits)
    error = targets * jax.nn.sigmoid(-logits) + (1 - targets) * jax.nn.sigmoid(logits)
    # For gamma below 1, the power's slope at an error of 0 is infinite.
    loss = entropy * jnp.maximum(error, jnp.finfo(error.dtype).tiny) ** gamma
    if alpha is not None:
        loss *= targets * alpha + (1 - targets) * (1 - alpha)
    chex.assert_equal_shape([logits, loss])
    return _reduced(loss, reduction)


def varifocal_loss(
    logits: jax.Array,
    targets: jax.Array,
    *,
    positive: jax.Array | None = None,
    alpha: float = 0.75,
    gamma: float = 2.0,
    reduction: str = "none",
) -> jax.Array:
    """Computes the cross-entropy of scores that estimate a box's IoU (Zhang et al., 2021, arXiv:2008.13367).

    A positive's binary cross-entropy is weighted by its target, and a negative's by alpha * sigmoid(logits) ** gamma.
    As in RT-DETR, that weight is a constant to the gradient.

    Args:
        logits: an array of any shape.
        targets: of the same shape: a positive's IoU with its truth, and 0 for a negative.
        positive: booleans of the same shape. None takes the targets above 0, so a matched box that misses its truth
            counts as a negative.
        alpha: the weight of negatives.
        gamma: how strongly easy negatives are weighted down.
        reduction: "none" keeps the shape, and "sum" and "mean" give a scalar. The mean of no elements is 0.

    Returns:
        The loss, in at least float32.

    Example:
        >>> print(np.round(jdl.ops.varifocal_loss(jnp.zeros(2), jnp.array([0.5, 0])).tolist(), 3))
        [0.347 0.13 ]
    """
    op = "varifocal_loss"
    logits, targets = _checked(op, logits, targets, gamma, reduction)
    positive = targets > 0 if positive is None else checks.array(op, "positive", positive)
    if positive.shape != logits.shape:
        raise ShapeError(f"{op}: positive must have the shape of logits, {logits.shape}, not {positive.shape}")
    if isinstance(alpha, numbers.Real) and not alpha >= 0:
        raise JdlError(f"{op}: alpha must be at least 0, not {alpha!r}")
    weights = jnp.where(positive, targets, alpha * jax.nn.sigmoid(jax.lax.stop_gradient(logits)) ** gamma)
    return _reduced(weights * cross_entropy(logits, targets), reduction)


def _checked(
    op: str, logits: jax.Array, targets: jax.Array, gamma: float, reduction: str
) -> tuple[jax.Array, jax.Array]:
    checks.choice(op, "reduction", reduction, ("none", "sum", "mean"))
    logits = widen(checks.floats(op, "logits", logits))
    targets = checks.array(op, "targets", targets).astype(logits.dtype)
    if targets.shape != logits.shape:
        raise ShapeError(
            f"{op}: targets must have the shape of logits, {logits.shape}, not {targets.shape}; "
            "`jax.nn.one_hot` makes them from class numbers"
        )
    if isinstance(gamma, numbers.Real) and not gamma >= 0:
        raise JdlError(f"{op}: gamma must be at least 0, not {gamma!r}")
    return logits, targets


def _reduced(loss: jax.Array, reduction: str) -> jax.Array:
    if reduction == "none":
        return loss
    return loss.mean() if reduction == "mean" and loss.size != 0 else loss.sum()
