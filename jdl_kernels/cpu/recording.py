"""Times the steps of the programs that run, for the benchmarks. See src/recording.h."""

import ctypes
from collections.abc import Callable

import jax
import numpy as np

from jdl_kernels.cpu.library import library

_ROW = np.dtype([("step", np.int64), ("round", np.int64), ("seconds", np.float64)])
_CAPACITY = 1 << 17


def record(run: Callable[[], object], members: int = 0) -> np.ndarray:
    """Returns a row for each step that `run` ran, whose round is 0. Nothing else may use the kernels meanwhile.

    With `members`, the work is cut up for that many threads but runs on one, and each job has a row before its step's.
    """
    rows = np.ones(_CAPACITY, _ROW)  # written now, so that no page fault is timed
    state = np.array([members, rows.ctypes.data, len(rows), 0, 0, 0], np.int64)
    library().functions.jdl_record(ctypes.c_void_p(state.ctypes.data))
    try:
        jax.block_until_ready(run())
    finally:
        library().functions.jdl_record(None)
    if state[3] == len(rows):
        raise ValueError(f"there are over {_CAPACITY:,} jobs to record")
    return rows[: state[3]].copy()
