"""The two ways to number truths: as jdl's batches do, from 0 with -1 for padding, and as SSDs do, from 1 with 0."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from jdl._backend.stand_in import unless_exported
from jdl._base.errors import JdlError, JdlWarning

_CURE = "For the labels of a jdl.data.Batch, which count from 0 and pad with -1, pass padding_label=-1"


def from_one(op: str, boxes: jax.Array, labels: jax.Array, padding_label: int | None) -> jax.Array:
    """Returns labels that count from 1. If the caller named no convention, signs of the other one are reported."""
    if padding_label not in (None, 0, -1):
        raise JdlError(f"{op}: padding_label must be -1 or 0, not {padding_label!r}")
    if padding_label is not None:
        return labels - padding_label
    has_area = (boxes[..., 2:] > boxes[..., :2]).all(-1)
    signs = jnp.stack([(labels < 0).any(), ((labels == 0) & has_area).any()])
    if isinstance(signs, jax.core.Tracer):
        return unless_exported(functools.partial(_report_when_run, op), lambda _, labels: [labels], signs, labels)[0]
    if signs[0]:
        raise JdlError(f"{op}: a label is negative, but here classes count from 1 and 0 marks padding. {_CURE}")
    _report(op, signs)
    return labels


def _report_when_run(op: str, signs: jax.Array, labels: jax.Array) -> list[jax.Array]:
    def reported() -> jax.Array:
        # The labels depend on the callback's result, or XLA would drop the call.
        zero = jax.ShapeDtypeStruct((), labels.dtype)
        callback = functools.partial(_report, op, zero=zero.dtype.type(0))
        return labels + jax.pure_callback(callback, zero, signs, vmap_method="sequential")

    return [jax.lax.cond(signs.any(), reported, lambda: labels)]


def _report(op: str, signs: Any, zero: Any = None) -> Any:
    negative, boxed_padding = signs.tolist()
    if negative or boxed_padding:
        finding = "a label is negative" if negative else "a box has the label 0, and so is taken for padding"
        warnings.warn(f"{op}: {finding}. {_CURE}; if classes count from 1, pass padding_label=0", JdlWarning, 1)
    return zero
