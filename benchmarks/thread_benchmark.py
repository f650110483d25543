"""Estimates how much faster a predictor would be on more cores than this machine has.

The work is cut up for that many threads, and one thread runs and times every job. Each round of jobs is then dealt to
whichever thread would be free first, and pays for one barrier. All else is counted as serial. Shared memory bandwidth,
traffic between caches and lower clocks are not counted, so a real machine will gain less.

A MODEL is a file, a name, a run's folder, CFG,WEIGHTS, or FILE:FAMILY.
"""

import functools
import heapq
import os
import statistics
import time
from collections.abc import Callable, Sequence

import click
import jax
import numpy as np
import sources
from measuring import environment

import jdl
from jdl.cli._terminal import table
from jdl_kernels.cpu.recording import record

_BARRIER_SECONDS = 2e-6  # an assumption: some tens of cache lines pass between cores


def makespan(jobs: np.ndarray, threads: int) -> float:
    free_at = [0.0] * threads
    for seconds in jobs:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return max(free_at) + _BARRIER_SECONDS * (min(len(jobs), threads) > 1)


def one_call(run: Callable[[], object], threads: int) -> tuple[np.ndarray, float]:
    """Returns the rows of a call's jobs, and the seconds that it spent outside them."""
    seconds = []

    def timed() -> None:
        start = time.perf_counter()
        jax.block_until_ready(run())
        seconds.append(time.perf_counter() - start)

    rows = record(timed, threads)
    jobs = rows[rows["round"] > 0]
    return jobs, seconds[0] - jobs["seconds"].sum()


def estimate(calls: Sequence[tuple[np.ndarray, float]], threads: int) -> tuple[float, float]:
    """Returns the seconds of a call on that many threads, and their serial part. Each job takes its median time."""
    seconds = np.median([jobs["seconds"] for jobs, _ in calls], 0)
    serial = statistics.median(outside for _, outside in calls)
    rounds = np.split(seconds, np.flatnonzero(np.diff(calls[0][0]["round"])) + 1)
    return serial + sum(makespan(each, threads) for each in rounds), serial


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("--threads", "counts", type=click.IntRange(2, 256), multiple=True, default=(2, 4, 8, 16))
@click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), help="The predictor's dtype.")
@click.option("--rounds", type=click.IntRange(1), default=21, help="Number of calls for each count of threads.")
def main(models: Sequence[str], counts: Sequence[int], dtype: str | None, rounds: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    os.environ["JDL_THREADS"] = "1"
    rows = []
    for text in models:
        source = sources.load(text)
        x = jax.device_put(np.random.default_rng(0).random((1, *source.input_shape), np.float32))
        run = functools.partial(jdl.for_inference(source.model, implementation="native", dtype=dtype), x)
        jax.block_until_ready(run())
        turns = [[one_call(run, threads) for threads in (1, *counts)] for _ in range(rounds)]
        (alone, _), *others = map(estimate, zip(*turns, strict=True), (1, *counts))
        speedups = [f"{alone / seconds:.1f}" for seconds, _ in others]
        rows.append([text, f"{alone * 1e3:.2f}", f"{others[-1][1] * 1e3:.2f}", *speedups])
    print(", ".join(f"{key} {value}" for key, value in environment().items()))
    header = ["model", "ms on one thread", "serial ms", *(f"estimate for {count}" for count in counts)]
    print(table(header, rows, "l" + "r" * (len(header) - 1)))


if __name__ == "__main__":
    try:
        main()
    except jdl.JdlError as error:
        raise SystemExit(f"error: {error}") from None
