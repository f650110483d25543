"""Runs a Mosaic GPU kernel on the CPU, in JAX's interpreter, and fails if that finds a race.

The interpreter keeps its state in global variables and needs ordered effects, so it cannot be a part of another
program. That program calls back to Python instead, and one thread runs all the kernels in turn.
"""

import concurrent.futures
from collections.abc import Callable

import jax
import numpy as np

_THREAD = concurrent.futures.ThreadPoolExecutor(1, "jdl-interpreter")


def interpret(kernel: Callable[..., jax.Array], result: jax.ShapeDtypeStruct, *operands: jax.Array) -> jax.Array:
    def call(*arrays: jax.Array) -> np.ndarray:
        return _THREAD.submit(_run, kernel, *map(np.asarray, arrays)).result()

    return jax.pure_callback(call, result, *operands)


def _run(kernel: Callable[..., jax.Array], *arrays: np.ndarray) -> np.ndarray:
    # JAX has no public way to reset the state after an error or, in 0.11, to learn of a race.
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    gpu_callbacks.reset_gpu_interpret_mode_state()
    with jax.default_device(jax.local_devices(backend="cpu")[0]), jax.numpy_dtype_promotion("standard"):
        y = np.asarray(kernel(*arrays))
    if gpu_callbacks.get_races().races_found:
        raise RuntimeError("RACE DETECTED in a Mosaic GPU kernel; the log has the two accesses")
    return y
