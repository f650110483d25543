"""Times jitted functions side by side, after checking that they agree."""

import dataclasses
import functools
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jdl_kernels import cpu

# Returns a jitted function with all its arguments bound. What it does to get there counts as compiling.
Prepare = Callable[[], functools.partial]

Runners = dict[str, Callable[[], Any]]

THREADS = cpu.thread_count()
_ROUNDS = 5


@dataclasses.dataclass
class Measurement:
    implementation: str
    compile_ms: float
    scratch_mib: float  # XLA's temporary memory, and the CPU kernels' own
    median_ms: float = 0.0


def environment() -> dict[str, str | None]:
    return {
        "device": jax.devices()[0].device_kind,
        "machine": platform.machine(),
        "jax": jax.__version__,
        "cpu_kernels": None if cpu.unavailable() else cpu.build_name(),
    }


def random(*shape: int) -> jax.Array:
    return jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32))


def measure(candidates: dict[str, Prepare], seconds: float, tolerance: float = 1e-3) -> list[Measurement]:
    """Checks the candidates against the first, and times them in turns so that a busy moment affects them all."""
    results = []
    runners = []
    reference = None
    for name, prepare in candidates.items():
        start = time.perf_counter()
        bound = prepare()
        compiled = bound.func.lower(*bound.args).compile()  # type: ignore[attr-defined]
        compile_ms = (time.perf_counter() - start) * 1e3
        runners.append(functools.partial(compiled, *bound.args))
        cpu.release_scratch()
        outputs = [np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(runners[-1]())]
        scratch = compiled.memory_analysis().temp_size_in_bytes + cpu.release_scratch()
        reference = reference or outputs
        error, size = (
            sum(np.square(each, dtype=float).sum() for each in arrays)
            for arrays in (map(np.subtract, outputs, reference), reference)
        )
        if not error <= tolerance**2 * size:
            raise SystemExit(
                f"{name} disagrees with {next(iter(candidates))}: relative error {(error / size) ** 0.5:.1e}"
            )
        results.append(Measurement(name, compile_ms, scratch / 2**20))

    times: list[list[float]] = [[] for _ in runners]
    for _ in range(_ROUNDS):
        for run, samples in zip(runners, times, strict=True):
            samples += sample(run, seconds / _ROUNDS)
    for result, samples in zip(results, times, strict=True):
        result.median_ms = statistics.median(samples) * 1e3
    return results


def median_ms(runners: Runners, rounds: int, seconds: float) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(seconds / 2)  # the last runtime's threads spin for a while
            times[name] += sample(run, seconds)
    return {name: statistics.median(each) * 1e3 for name, each in times.items()}


def sample(run: Callable[[], object], seconds: float) -> list[float]:
    jax.block_until_ready(run())
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return times
