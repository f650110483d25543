"""Times jdl beside ONNX Runtime, OpenVINO, ncnn and PyTorch on a CPU, in float32 and in one process.

A NETWORK is NAME[:SIDE[:BATCH]]. Peers that are not installed are left out. The results must agree before
anything is timed, and the runtimes then take turns.
"""

import functools
import importlib.util
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np
import training_steps
import with_runtimes
from detectors import DETECTORS
from floors import floor_seconds, measure_ceilings
from measuring import THREADS, Runners, environment, median_ms
from plans import plan_for_peers

import jdl
from jdl._base.files import writing
from jdl._graph.plan import Plan
from jdl.cli._terminal import table
from jdl.inference import plain_jax

_TRAINED = ("yolo-fastest-1.1:320:8", "yolov4-tiny:320:8", "yolov8n:320:8")


def inference_runners(model: jdl.darknet.Network, plan: Plan, x: np.ndarray, folder: Path) -> Runners:
    on_device = jax.device_put(x)
    nchw = np.ascontiguousarray(x.transpose(0, 3, 1, 2))
    runners: Runners = {"jdl": functools.partial(jdl.for_inference(model), on_device)}
    jdl.export_onnx(model, folder / "net.onnx", outputs="raw", input_shape=x.shape[1:3], dynamic_batch=len(x) > 1)
    with_runtimes.write_ncnn(plan, folder / "net.param")
    for name, module, start in [*with_runtimes.OF_ONNX, ("ncnn", "ncnn", with_runtimes.on_ncnn)]:
        if importlib.util.find_spec(module):
            runners[name] = functools.partial(
                start(folder / ("net.param" if name == "ncnn" else "net.onnx"), THREADS), nchw
            )
            check(name, [y.transpose(0, 2, 3, 1) for y in runners[name]()], runners["jdl"](), 1e-3)
    runners["plain JAX"] = functools.partial(plain_jax(model, on_device), on_device)
    check("plain JAX", runners["plain JAX"](), runners["jdl"](), 1e-3)
    return runners


def training_runners(name: str, x: np.ndarray) -> Runners:
    if not importlib.util.find_spec("torch"):
        raise jdl.JdlError("--train needs PyTorch: pip install torch")
    if name == "yolov8n":
        ours, theirs = training_steps.yolov8_steps(x)
    else:
        model = DETECTORS[name].load()
        ours = training_steps.in_jdl(model, jax.device_put(x))
        theirs = training_steps.in_torch(model, plan_for_peers(model, x.shape), x)
    runners: Runners = {"jdl": ours, "PyTorch": theirs}
    check("PyTorch", runners["PyTorch"](), runners["jdl"](), 2e-2)
    return runners


def check(
    name: str, theirs: Sequence[jax.typing.ArrayLike], ours: Sequence[jax.typing.ArrayLike], tolerance: float
) -> None:
    if not all(np.allclose(*pair, tolerance, tolerance) for pair in zip(theirs, ours, strict=True)):
        raise jdl.JdlError(f"{name} and jdl disagree")


def parsed(network: str, train: bool) -> tuple[str, np.ndarray]:
    sides = {name: each.size for name, each in DETECTORS.items()} | ({"yolov8n": 640} if train else {})
    name, *numbers = network.split(":")
    if name not in sides or len(numbers) > 2 or not all(text.isdecimal() and int(text) for text in numbers):
        raise jdl.JdlError(f"{network} is not NAME[:SIDE[:BATCH]] with one of {', '.join(sides)}")
    side, batch = [*map(int, numbers), *(sides[name], 1)[len(numbers) :]]
    return name, np.random.default_rng(0).random((batch, side, side, 3), np.float32)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("networks", nargs=-1, metavar="[NETWORK]...")
@click.option("--train", is_flag=True, help="Time the forward and backward pass, beside PyTorch.")
@click.option("--rounds", type=click.IntRange(1), default=5, help="Number of turns for each runtime.")
@click.option("--seconds", type=click.FloatRange(0), default=0.5, help="Length of each runtime's turn.")
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Also write the rows to this file.")
@click.option("--chart", type=click.Path(path_type=Path), help="Also draw the rows in this PNG file.")
def main(
    networks: Sequence[str], train: bool, rounds: int, seconds: float, json_path: Path | None, chart: Path | None
) -> None:
    jax.config.update("jax_platforms", "cpu")
    rows: list[dict[str, Any]] = []
    for network in networks or (_TRAINED if train else DETECTORS):
        click.echo(f"Timing {network}", err=True)
        name, x = parsed(network, train)
        if train:
            runners = training_runners(name, x)
        else:
            model = DETECTORS[name].load()
            plan = plan_for_peers(model, x.shape)
            with tempfile.TemporaryDirectory() as folder:
                runners = inference_runners(model, plan, x, Path(folder))
        times = median_ms(runners, rounds, seconds)
        rows.append({"network": network, "ms": times, "ratio": times["jdl"] / min(list(times.values())[1:])})
        if not train:
            ceilings = measure_ceilings(THREADS, seconds)
            rows[-1] |= {"floor_ms": floor_seconds(plan, ceilings) * 1e3, "ceilings": ceilings._asdict()}

    header = ["network", *(f"{name} ms" for name in rows[0]["ms"]), "jdl / best peer", *["jdl / floor"] * (not train)]
    cells = [
        [row["network"], *(f"{ms:.1f}" for ms in row["ms"].values()), f"{row['ratio']:.2f}"]
        + ([] if train else [f"{row['ms']['jdl'] / row['floor_ms']:.2f}"])
        for row in rows
    ]
    print(", ".join(f"{key} {value}" for key, value in (environment() | {"threads": THREADS}).items()))
    print(table(header, cells, "l" + "r" * (len(header) - 1)))
    print(f"Geometric mean of the ratios: {statistics.geometric_mean(row['ratio'] for row in rows):.2f}")
    if json_path:
        with writing(json_path) as file:
            file.write(json.dumps({**environment(), "threads": THREADS, "rows": rows}, indent=1).encode())
    if chart:
        from chart import draw

        draw(rows, THREADS, chart)


if __name__ == "__main__":
    try:
        main()
    except jdl.JdlError as error:
        raise SystemExit(f"error: {error}") from None
