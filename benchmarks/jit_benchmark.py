"""Measures the compile time, steady-state time, throughput and memory of single ops and whole networks.

Each implementation that can run on this device is checked against plain JAX, and timed beside it.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import jax
from detectors import DETECTORS
from measuring import Prepare, environment, measure, random
from plans import convolution_flops

import jdl
from jdl._base.files import writing
from jdl.cli._terminal import table
from jdl.inference import plain_jax

IMPLEMENTATIONS = ("xla", "native", "pallas")
NETWORKS = ("yolov4-tiny", "yolo-fastest-1.1")  # one of dense convolutions, and one of depthwise ones

# Each row holds a name, the divisor of --size, channels, filters, window, stride and groups.
CONVOLUTIONS = [
    ("first layer", 1, 3, 32, 3, 1, 1),
    ("3x3", 8, 128, 256, 3, 1, 1),
    ("deep 3x3", 32, 512, 1024, 3, 1, 1),
    ("strided 3x3", 4, 128, 256, 3, 2, 1),
    ("1x1", 8, 256, 128, 1, 1, 1),
    ("grouped 3x3", 8, 256, 256, 3, 1, 8),
    ("depthwise 3x3", 4, 96, 96, 3, 1, 96),
]


class Case(NamedTuple):
    name: str
    candidates: dict[str, Prepare]
    work: float
    unit: str = "GFLOP/s"


def jitted(function: Callable[..., Any], *arguments: Any, **options: Any) -> Prepare:
    return lambda: functools.partial(jax.jit(functools.partial(function, **options)), *arguments)


def runnable(function: Callable[..., Any], *arguments: Any) -> list[str]:
    """Returns the implementations that accept this call. Pallas is left out on a CPU, where it is only interpreted."""
    names = []
    for name in IMPLEMENTATIONS:
        try:
            jax.eval_shape(functools.partial(function, implementation=name), *arguments)
        except jdl.JdlError:
            continue
        names += [name] * (name != "pallas" or jax.default_backend() != "cpu")
    return names


def lax_convolution(x: jax.Array, kernel: jax.Array, bias: jax.Array, stride: int, groups: int) -> jax.Array:
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    numbers = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, numbers, groups)
    return jax.nn.leaky_relu(y + bias[None, None, None], 0.1)


def op_cases(batch: int, size: int) -> Iterator[Case]:
    for name, share, channels, filters, window, stride, groups in CONVOLUTIONS:
        side = size // share
        arguments = (
            random(batch, side, side, channels),
            random(window, window, channels // groups, filters),
            random(filters),
        )
        conv = functools.partial(jdl.ops.conv2d, strides=stride, feature_group_count=groups, activation="leaky")
        candidates = {"lax": jitted(lax_convolution, *arguments, stride=stride, groups=groups)}
        candidates |= {each: jitted(conv, *arguments, implementation=each) for each in runnable(conv, *arguments)}
        flops = 2 * batch * math.ceil(side / stride) ** 2 * arguments[1].size
        yield Case(f"{name}, {side}x{side}, {channels} to {filters}", candidates, flops)

    side = size // 8
    x = random(batch, side, side, 256)
    for layout in ("reorg", "reorg3d"):
        reorg = functools.partial(jdl.ops.reorg, stride=2, layout=layout)
        candidates = {each: jitted(reorg, x, implementation=each) for each in runnable(reorg, x)}
        yield Case(f"{layout}, {side}x{side}, 256", candidates, 2 * x.nbytes, "GB/s")
    yield Case(f"merge_sum, {side}x{side}, 256", {"xla": jitted(jdl.ops.merge_sum, x, x + 1)}, 3 * x.nbytes, "GB/s")


def network_case(name: str, model: jdl.darknet.Network, x: jax.Array) -> Case:
    def predictor(implementation: str) -> functools.partial:
        return functools.partial(jdl.for_inference(model, implementation=implementation)._for_input(x), x)

    candidates: dict[str, Prepare] = {"lax": lambda: functools.partial(plain_jax(model, x), x)}
    for each in runnable(jdl.ops.conv2d, x, random(3, 3, x.shape[3], 16)):
        candidates[each] = functools.partial(predictor, each)
    return Case(f"{name}, {x.shape[1]}x{x.shape[2]}", candidates, convolution_flops(model, x.shape))


def cases(suites: Sequence[str], cfgs: Sequence[Path], batch: int, size: int) -> Iterator[Case]:
    if "ops" in suites:
        yield from op_cases(batch, size)
    for name in NETWORKS if "networks" in suites else ():
        yield network_case(name, DETECTORS[name].load(), random(batch, size, size, 3))
    for cfg in cfgs:
        model = jdl.darknet.load(cfg)
        yield network_case(cfg.stem, model, random(batch, *model.input_shape))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("suites", nargs=-1, type=click.Choice(["ops", "networks"]))
@click.option(
    "--cfg",
    "cfgs",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="Also time this Darknet cfg, at its own size.",
)
@click.option("--batch", type=click.IntRange(1), default=1, help="Batch size.")
@click.option("--size", type=click.IntRange(32), default=416, help="The side of the image; a multiple of 32.")
@click.option("--seconds", type=click.FloatRange(0), default=1.0, help="Time spent measuring each row.")
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Also write the rows to this file.")
def main(
    suites: Sequence[str], cfgs: Sequence[Path], batch: int, size: int, seconds: float, json_path: Path | None
) -> None:
    if size % 32:
        raise click.BadParameter("must be a multiple of 32", param_hint="--size")
    if jax.default_backend() != "cpu":  # an accelerator would round float32 operands
        jax.config.update("jax_default_matmul_precision", "highest")
    rows = []
    cells = []
    for case in cases(suites or (() if cfgs else ("ops", "networks")), cfgs, batch, size):
        click.echo(f"Timing {case.name}", err=True)
        results = measure(case.candidates, seconds)
        for index, each in enumerate(results):
            rate = case.work / each.median_ms / 1e6
            speedup = results[0].median_ms / each.median_ms
            rows.append(
                {"case": case.name, **dataclasses.asdict(each), "rate": rate, "unit": case.unit, "speedup": speedup}
            )
            figures = [
                f"{each.compile_ms:.0f}",
                f"{each.median_ms:.3f}",
                f"{rate:.1f}",
                case.unit,
                f"{each.scratch_mib:.1f}",
            ]
            cells.append(["" if index else case.name, each.implementation, *figures, f"{speedup:.2f}"])
    print(", ".join(f"{key} {value}" for key, value in (environment() | {"batch": batch}).items()))
    print(
        table(
            ["case", "implementation", "compile ms", "run ms", "rate", "", "scratch MiB", "speedup"], cells, "llrrrlrr"
        )
    )
    if json_path:
        with writing(json_path) as file:
            file.write(json.dumps({**environment(), "batch": batch, "rows": rows}, indent=1).encode())


if __name__ == "__main__":
    try:
        main()
    except jdl.JdlError as error:
        raise SystemExit(f"error: {error}") from None
