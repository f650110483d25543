"""Refuses work in a process that was forked while JAX ran. JAX's threads are not copied, so it would wait for ever."""

import os

from jdl._backend.jax_internals import has_started
from jdl._base.errors import JdlError

_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = _is_forked or has_started()


def refuse_after_fork(op: str) -> None:
    if _is_forked:
        raise JdlError(
            f"{op}: this process was forked from one that had used JAX, and JAX would hang in it. Start workers with "
            'multiprocessing.get_context("spawn"), or load the model only after the fork'
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
