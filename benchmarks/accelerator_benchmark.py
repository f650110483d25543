"""Checks the Pallas kernels on this GPU or TPU, times them beside XLA and PyTorch, and records where they win.

Values are checked first. Then, for each batch, every distinct layer of six detectors is timed with each kind of kernel
at each tiling, and then the whole networks. PyTorch comes last, if it is installed. What does not fit in --minutes is
listed as left out. On a CPU the kernels are interpreted: that is a rehearsal, whose times mean nothing.
"""

import collections
import concurrent.futures
import functools
import importlib.util
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
import jax
from accelerator_layers import padded_layers, unusual_layers, work_of
from accelerator_trials import (
    UNTUNED,
    Compiled,
    LayerTrial,
    NetworkTrial,
    Program,
    Row,
    Run,
    Trial,
    describe,
    is_rehearsal,
    median_times,
    random_array,
)
from detectors import DETECTORS
from plans import layers_of, plan_of

import jdl
from jdl._backend import pallas, wins
from jdl._base.files import writing
from jdl.cli._terminal import table
from jdl_kernels import families
from jdl_kernels.layers import PallasLayer

if TYPE_CHECKING:
    from with_torch import Torch

MARGIN = 1.05  # A smaller lead may be noise.
LAYERS_SHARE = 0.68  # The last batch's layers end by this share of the time. The rest is for its networks and PyTorch.
STARTING_SHARE = 0.95  # Nothing starts after this share of the time.
CONFIRMED = "confirmed on this device"


class Bench:
    """Runs trials and keeps their rows. No failure stops another trial, and `save` can be called at any moment."""

    def __init__(self, setting: Row, json_path: Path | None, minutes: float, start: float) -> None:
        self.setting = setting
        self._json_path = json_path
        self._seconds = 60 * minutes
        self._start = start
        self.trials: dict[str, list[Trial]] = {"values": [], "layers": [], "networks": []}
        self.rows: dict[str, Row] = {}
        self._pool = concurrent.futures.ThreadPoolExecutor(min(16, os.cpu_count() or 1))

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def run(self, trials: Sequence[Trial], share: float, together: int = 20) -> None:
        """Starts no group of trials that would end after that share of the time, going by the group before it."""
        last = 0.0
        for first in range(0, len(trials), together):
            if (start := self.elapsed()) + last >= share * self._seconds:
                return
            group = trials[first : first + together]
            click.echo(f"{start:3.0f} s: {group[0].name}, and {len(group) - 1} more", err=True)
            futures = [{name: self.compile(each) for name, each in trial.programs().items()} for trial in group]
            # XLA tunes on the device as it compiles, which would spoil a timing.
            concurrent.futures.wait([future for each in futures for future in each.values()])
            for trial, each in zip(group, futures, strict=True):
                compiled: Compiled = {name: future.result for name, future in each.items()}
                self._record(trial, "", functools.partial(trial.measure, compiled))
            self.save()
            last = self.elapsed() - start

    def compile(self, program: Program) -> concurrent.futures.Future:
        """Lowers in this thread, as that is Python's work, and compiles on all cores."""
        try:
            options = None if program.tuned or pallas.default_target().platform == "tpu" else UNTUNED
            return self._pool.submit(program.lower().compile, options)
        except Exception as error:
            failed: concurrent.futures.Future = concurrent.futures.Future()
            failed.set_exception(error)
            return failed

    def run_torch(self, dtype: str) -> None:
        if self.elapsed() >= STARTING_SHARE * self._seconds:
            return
        try:
            torch, self.setting["torch"] = load_torch(dtype)
        except Exception as error:  # A broken installation raises all kinds of error.
            self.setting["torch"] = f"not used: {describe(error)}"
            return
        for trial in (*self.trials["networks"], *self.trials["layers"]):
            if self.rows.get(trial.name, {}).get("xla_us") and self.elapsed() < STARTING_SHARE * self._seconds:
                self._record(trial, "PyTorch: ", functools.partial(trial.measure_torch, torch))

    def _record(self, trial: Trial, who: str, measure: Callable[[], Row]) -> None:
        try:
            row = measure()
        except Exception as error:
            row = {"failures": [who + describe(error)]}
        for failure in row.get("failures", []):
            click.echo(f"FAILED {trial.name}: {failure}", err=True)
        before = self.rows.get(trial.name, {"failures": []})
        self.rows[trial.name] = before | row | {"failures": before["failures"] + row.get("failures", [])}

    def results(self) -> Row:
        rows = self.rows.copy()
        results: Row = self.setting | {"seconds": round(self.elapsed()), "left_out": []}
        for kind, trials in self.trials.items():
            results[kind] = {trial.name: rows[trial.name] for trial in trials if trial.name in rows}
            results["left_out"] += [trial.name for trial in trials if trial.name not in rows]
        for trial in self.trials["layers"]:
            if isinstance(trial, LayerTrial) and trial.name in rows:
                results["layers"][trial.name] = rows[trial.name] | {"roofline_us": self.roofline(trial.layer)}
        return results

    def roofline(self, layer: PallasLayer) -> float:
        """Microseconds at the measured peaks."""
        flops, size = work_of(layer)
        return max(flops / self.setting["tflops"] / 1e6, size / self.setting["gb_per_s"] / 1e3)

    def save(self) -> Row:
        results = self.results()
        if self._json_path:
            with writing(self._json_path) as file:
                file.write(json.dumps(results, indent=1).encode())
        return results


def load_torch(dtype: str) -> tuple["Torch", str]:
    device = pallas.default_target().platform
    if device not in ("cpu", "cuda") or importlib.util.find_spec("torch") is None:
        raise LookupError("it is not installed for this device")
    import with_torch

    if device == "cuda" and not with_torch.torch.cuda.is_available():
        raise LookupError("it finds no GPU")
    return with_torch.Torch(device, dtype), f"{with_torch.torch.__version__}, eager"


def measure_peaks(bench: Bench, dtype: str) -> Row:
    """The roofline's two ceilings, from a large matrix product and a large copy."""
    side = 64 if is_rehearsal() else 8192
    matrix = jax.device_put(random_array((side, side), dtype))
    vector = jax.device_put(random_array((1 << 12 if is_rehearsal() else 1 << 28,), "float32"))
    runs: dict[str, Run] = {}
    for name, function, array in [("product", lambda a: a @ a, matrix), ("copy", lambda a: -a, vector)]:
        program = Program(functools.partial(jax.jit(function).lower, array), tuned=False)
        runs[name] = functools.partial(bench.compile(program).result(), array)
    times = median_times(runs, jax.block_until_ready, 5, 4)
    return {"tflops": 2 * side**3 / times["product"] / 1e6, "gb_per_s": 2 * vector.nbytes / times["copy"] / 1e3}


def costliest_first(
    networks: Sequence[Sequence[PallasLayer]], cost: Callable[[PallasLayer], float]
) -> list[PallasLayer]:
    """The distinct layers, by their share of the cost of each network, so that small networks count too."""
    shares: dict[PallasLayer, float] = collections.defaultdict(float)
    for layers in networks:
        total = sum(map(cost, layers))
        for layer in layers:
            shares[layer] += cost(layer) / total
    return sorted(shares, key=shares.__getitem__, reverse=True)


def record_wins(path: Path, rows: dict[str, Row]) -> None:
    """Replaces what the table says of these layers on this kind of device, and keeps the rest."""
    devices = wins.read(path) if path.exists() else {}
    won = {name: win for name, win in devices.get(wins.device_kind(), {}).items() if name not in rows}
    for name, row in rows.items():
        if not row["failures"] and row["pallas_us"] and row["xla_us"] > MARGIN * row["pallas_us"]:
            times = {key: round(row[key], 2) for key in ("pallas_us", "xla_us")}
            won[name] = {"kernels": row["kernels"], "tiles": list(row["tiles"]), **times, "jax": jax.__version__}
    wins.write(path, devices | ({wins.device_kind(): won} if rows else {}))
    wins.PATH = path
    wins.table.cache_clear()


def print_rows(title: str, rows: dict[str, Row], columns: Sequence[str], ours: Sequence[str]) -> None:
    def cells(row: Row) -> list[str]:
        times = {column: row.get(f"{column}_us") for column in columns}
        ratios = [f"{row['xla_us'] / row[f'{each}_us']:.2f}" if times["xla"] and times[each] else "-" for each in ours]
        return [*("-" if us is None else f"{us:.1f}" for us in times.values()), *ratios]

    header = [title, *(f"{column} us" for column in columns), *(f"xla/{each}" for each in ours)]
    print(table(header, [[name, *cells(row)] for name, row in rows.items()], "l".ljust(len(header), "r")), end="\n\n")


def report(results: Row) -> bool:
    """Prints the figures, the most important last. Returns False if anything failed."""
    kernels = families.candidates(pallas.default_target())
    print_rows("layer", results["layers"], ["roofline", "xla", "torch", *kernels, "pallas"], ["pallas"])
    print_rows("network", results["networks"], ["xla", "torch", "pallas", "default"], ["pallas", "default"])
    print("{device}, jax {jax}, {dtype}, {seconds} s. PyTorch: {torch}".format(**results))
    print("Negative starts: {negative_starts}".format(**results))
    if "tflops" in results:
        print("Measured peaks: {tflops:.4g} TFLOP/s and {gb_per_s:.4g} GB/s".format(**results))
    if results["interpreted"]:
        print("A rehearsal: the kernels were interpreted, so these times say nothing of their speed.")
    rows = results["values"] | results["layers"] | results["networks"]
    failures = [f"{name}: {failure}" for name, row in rows.items() for failure in row["failures"]]
    print(f"{len(rows)} layers and networks tried, {len(results['left_out'])} left out, {len(failures)} failures")
    for failure in failures[:10]:
        print(f"FAILED {failure}")
    return not failures


def give_up(bench: Bench) -> None:
    """A compiler cannot be interrupted, so this ends the process from another thread."""
    try:
        report(bench.save())
        print("Stopped at the time limit, in the middle of a trial.", flush=True)
    finally:
        os._exit(1)


def check_values(bench: Bench, limit: int | None) -> None:
    trials = [LayerTrial(layer, timed=False) for layer in unusual_layers()]
    bench.trials["values"] += [trial for trial in trials if trial.choices()]
    bench.run(bench.trials["values"][:limit], LAYERS_SHARE)


def check_negative_starts(bench: Bench) -> str:
    """Says whether this device reads zeros where a copy starts outside the image. If not, the run still passes."""
    trials = [LayerTrial(layer, timed=False, negative_starts=True) for layer in padded_layers()]
    trials = [trial for trial in trials if trial.choices()]
    if not trials:
        return "not checked, as no kernel for this device has them"
    bench.run(trials, LAYERS_SHARE)
    rows = [bench.rows.pop(trial.name, {"failures": ["the time ran out"]}) for trial in trials]
    failures = [failure for row in rows for failure in row["failures"]]
    return f"not used, as a check failed: {failures[0]}" if failures else CONFIRMED


def measure_all(
    bench: Bench, names: Sequence[str], batches: Sequence[int], size: int | None, limit: int | None, path: Path
) -> None:
    dtype = bench.setting["dtype"]
    bench.setting |= measure_peaks(bench, dtype)
    models = {name: DETECTORS[name].load() for name in names}
    shapes = {name: (*[size or DETECTORS[name].size] * 2, 3) for name in names}
    plans = [plan_of(models[name], (1, *shapes[name])) for name in names]
    negative_starts = bench.setting["negative_starts"] == CONFIRMED
    layers = {}
    networks = {}
    for batch in batches:
        order = costliest_first([layers_of(plan, batch, dtype) for plan in plans], bench.roofline)
        layers[batch] = [LayerTrial(layer, negative_starts=negative_starts) for layer in order]
        networks[batch] = [
            NetworkTrial(f"{name}, batch {batch}", models[name], (batch, *shapes[name]), dtype) for name in names
        ]
        bench.trials["layers"] += layers[batch]
        bench.trials["networks"] += networks[batch]
    for index, batch in enumerate(batches):
        bench.run(layers[batch][:limit], LAYERS_SHARE * (index + 1) / len(batches))
        record_wins(path, bench.results()["layers"])
        bench.run(networks[batch], STARTING_SHARE, together=3)
    bench.run_torch(dtype)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(DETECTORS)))
@click.option("--batch", "batches", type=click.IntRange(1), multiple=True, default=(1, 32))
@click.option("--dtype", type=click.Choice(["bfloat16", "float32"]), default="bfloat16")
@click.option("--size", type=click.IntRange(32), help="Input size, a multiple of 32. By default each network's own.")
@click.option(
    "--layers", "limit", type=click.IntRange(0), help="Only this many layers at a batch, the costliest first."
)
@click.option("--minutes", type=click.FloatRange(0, 1440, min_open=True), default=7.5, help="Time limit.")
@click.option("--table", "table_path", type=click.Path(path_type=Path), help="The table of wins. By default jdl's own.")
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Also write every figure to this file.")
@click.option("--no-negative-starts", is_flag=True, help="Do not try copies that start outside the image.")
def main(
    names: Sequence[str],
    batches: Sequence[int],
    dtype: str,
    size: int | None,
    limit: int | None,
    minutes: float,
    table_path: Path | None,
    json_path: Path | None,
    no_negative_starts: bool,
) -> None:
    start = time.monotonic()
    path = table_path or wins.PATH
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too
    if size and size % 32:
        raise click.BadParameter("must be a multiple of 32", param_hint="--size")
    if is_rehearsal() and (not size or path.resolve() == wins.PATH.resolve()):
        raise click.UsageError("JAX found no GPU or TPU. To rehearse, give a small --size and a --table of its own.")
    setting = {"version": 1, "device": wins.device_kind(), "jax": jax.__version__, "dtype": dtype}
    setting |= {"interpreted": is_rehearsal(), "torch": "not reached", "negative_starts": "not checked"}
    bench = Bench(setting, json_path, minutes, start)
    # If either file cannot be written, the run fails now and not at its end.
    record_wins(path, {})
    bench.save()
    watchdog = threading.Timer(60 * minutes - bench.elapsed(), give_up, [bench])
    watchdog.start()
    try:
        check_values(bench, limit)
        if not (no_negative_starts or is_rehearsal()):  # The interpreter cannot confirm them.
            bench.setting["negative_starts"] = check_negative_starts(bench)
        measure_all(bench, list(dict.fromkeys(names or DETECTORS)), list(dict.fromkeys(batches)), size, limit, path)
    finally:
        watchdog.cancel()
        passed = report(bench.save())
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    try:
        main()
    except jdl.JdlError as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(2)
