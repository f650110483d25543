"""Boxes as offsets from their priors."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl.ops import convert_boxes

Priors = jax.Array | np.ndarray
Variances = tuple[float, float]
VARIANCES = (0.1, 0.2)


def encode_boxes(boxes: jax.Array, priors: Priors, *, variances: Variances = VARIANCES) -> jax.Array:
    """Encodes boxes as offsets from their priors. A box with no area gets a finite code.

    The code is (centre - prior centre) / prior size / variances[0], then log(size / prior size) / variances[1].

    Args:
        boxes: [..., K, 4].
        priors: [K, 4], as (x1, y1, x2, y2) in fractions of the input.
        variances: the divisors of the centre's code and of the size's code.

    Example:
        >>> print(jdl.ssd.encode_boxes(jnp.array([[1.0, 0, 3, 2]]), jnp.array([[0.0, 0, 2, 2]])))
        [[5. 0. 0. 0.]]
    """
    boxes, prior_centre, prior_size = _with_priors("encode_boxes", "boxes", boxes, priors)
    centre, size = jnp.split(convert_boxes(boxes, "xyxy", "cxcywh"), 2, -1)
    growth = jnp.maximum(size / prior_size, 1e-8)
    codes = jnp.concatenate([(centre - prior_centre) / prior_size / variances[0], jnp.log(growth) / variances[1]], -1)
    chex.assert_equal_shape([boxes, codes])
    return codes


def decode_boxes(
    codes: jax.Array, priors: Priors, *, variances: Variances = VARIANCES, max_growth: float | None = None
) -> jax.Array:
    """Turns codes back into boxes [..., K, 4]. It is the inverse of `encode_boxes`.

    Args:
        codes: [..., K, 4].
        priors: [K, 4], as (x1, y1, x2, y2) in fractions of the input.
        variances: the divisors of the centre's code and of the size's code.
        max_growth: the largest factor by which a box may exceed its prior. torchvision uses 1000 / 16.

    Example:
        >>> print(jdl.ssd.decode_boxes(jnp.array([[5.0, 0, 0, 0]]), jnp.array([[0.0, 0, 2, 2]])))
        [[1. 0. 3. 2.]]
    """
    codes, prior_centre, prior_size = _with_priors("decode_boxes", "codes", codes, priors)
    exponent = codes[..., 2:] * variances[1]
    growth = jnp.exp(exponent if max_growth is None else jnp.minimum(exponent, jnp.log(max_growth)))
    centred = jnp.concatenate([prior_centre + codes[..., :2] * variances[0] * prior_size, growth * prior_size], -1)
    chex.assert_equal_shape([codes, centred])
    return convert_boxes(centred, "cxcywh", "xyxy")


def _with_priors(op: str, name: str, values: jax.Array, priors: Priors) -> tuple[jax.Array, jax.Array, jax.Array]:
    values = checks.boxes(op, name, values)
    priors = checks.boxes(op, "priors", priors)
    if priors.ndim != 2 or values.shape[-2:] != priors.shape:
        raise ShapeError(f"{op}: {name} must be [..., K, 4] and priors [K, 4], not {values.shape} and {priors.shape}")
    centred = jnp.expand_dims(convert_boxes(priors, "xyxy", "cxcywh"), range(values.ndim - 2))
    return values, centred[..., :2], centred[..., 2:]
