"""Measures the compile time, steady-state time, throughput and memory of single ops and whole networks.

Each implementation that can run on this device is checked against plain JAX, and timed beside it. A network is
always checked in float32: in fewer bits, rounding alone can change its results as much as a fault would.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import click
import jax
import jax.numpy as jnp
import numpy as np
from detectors import DETECTORS
from flax import nnx
from measuring import Prepare, environment, measure, random
from plans import convolution_flops

import jdl
from jdl._backend.dispatch import IMPLEMENTATIONS, plain_convolutions
from jdl._base.detector import info_of
from jdl._base.dialects import DIALECTS
from jdl._base.files import writing
from jdl.cli._terminal import table
from jdl.inference import plain_jax

# The relative error by which two implementations may differ.
TOLERANCES = {"float32": 1e-3, "float16": 2e-3, "bfloat16": 2e-2}
# Inside a network, rounding moves a few values across an activation's kink, which changes their whole gradient.
NETWORK_GRADIENT_TOLERANCE = 5e-2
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
    tolerance: float
    work: float
    unit: str = "GFLOP/s"


class Workload(NamedTuple):
    batch: int
    size: int
    dtype: str
    grad: bool

    def random(self, *shape: int) -> jax.Array:
        return random(*shape).astype(self.dtype)


def jitted(function: Callable[..., Any], *arguments: Any) -> Prepare:
    return lambda: functools.partial(jax.jit(function), *arguments)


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


def variants(function: Callable[..., Any], *arguments: Any) -> dict[str, Callable[..., Any]]:
    return {each: functools.partial(function, implementation=each) for each in runnable(function, *arguments)}


def forward_and_backward(function: Callable[..., Any], cotangent: jax.Array, *arguments: jax.Array) -> Any:
    y, backward = jax.vjp(function, *arguments)
    return y, backward(cotangent)


def op_candidates(functions: dict[str, Callable[..., Any]], grad: bool, *arguments: jax.Array) -> dict[str, Prepare]:
    if grad:
        # The output is near zero at the activation's kink, where rounding decides the slope.
        cotangent = next(iter(functions.values()))(*arguments)
        arguments = (cotangent, *arguments)
        functions = {name: functools.partial(forward_and_backward, each) for name, each in functions.items()}
    return {name: jitted(each, *arguments) for name, each in functions.items()}


def op_cases(workload: Workload) -> Iterator[Case]:
    batch, size, dtype, grad = workload
    tolerance = TOLERANCES[dtype]
    for name, share, channels, filters, window, stride, groups in CONVOLUTIONS:
        side = size // share
        x = workload.random(batch, side, side, channels)
        kernel = workload.random(window, window, channels // groups, filters)
        arguments = (x, kernel / math.sqrt(kernel.size / filters), workload.random(filters))
        conv = functools.partial(jdl.ops.conv2d, strides=stride, feature_group_count=groups, activation="leaky")
        baseline = functools.partial(lax_convolution, stride=stride, groups=groups)
        candidates = op_candidates({"lax": baseline, **variants(conv, *arguments)}, grad, *arguments)
        flops = 2 * batch * math.ceil(side / stride) ** 2 * kernel.size
        yield Case(f"{name}, {side}x{side}, {channels} to {filters}", candidates, tolerance, flops * (3 if grad else 1))

    side = size // 8
    x = workload.random(batch, side, side, 256)
    moved = x.nbytes * (2 if grad else 1)
    for layout in ("reorg", "reorg3d"):
        functions = variants(functools.partial(jdl.ops.reorg, stride=2, layout=layout), x)
        yield Case(f"{layout}, {side}x{side}, 256", op_candidates(functions, grad, x), tolerance, 2 * moved, "GB/s")
    candidates = op_candidates({"xla": jdl.ops.merge_sum}, grad, x, x + 1)
    yield Case(f"merge_sum, {side}x{side}, 256", candidates, tolerance, 3 * moved, "GB/s")


def predictor(model: nnx.Module, x: jax.Array, implementation: str, dtype: str | None = None) -> functools.partial:
    if implementation == "lax":
        return functools.partial(plain_jax(model, x), x)
    return functools.partial(jdl.for_inference(model, implementation=implementation, dtype=dtype)._for_input(x), x)


def int8_candidates(model: nnx.Module, shape: Sequence[int], batch: int) -> dict[str, Prepare]:
    """Sets a model in float32 against a copy with every profitable layer in int8, however inaccurate."""
    images = np.random.default_rng(0).random((max(batch, 2), *shape), np.float32)
    network = nnx.Sequential(model)  # With no detector_spec, it is calibrated on arrays as they are.
    small = jdl.quantize(network, list(images), max_error=0.999, log=None)
    x = jax.device_put(images[:batch])
    best = jdl.for_inference(model).implementation
    return {
        "lax, float32": functools.partial(predictor, model, x, "lax"),
        f"{best}, float32": functools.partial(predictor, model, x, best),
        best: functools.partial(predictor, small, x, best),
    }


def gradient(model: nnx.Module, x: jax.Array, implementation: str) -> functools.partial:
    """Returns the gradient of every parameter in training mode, for a loss of the outputs' size."""
    model = nnx.clone(model)
    model.train()
    model.set_attributes(implementation="xla" if implementation == "lax" else implementation, raise_if_not_found=False)
    graph, parameters, rest = cast(Any, nnx.split(model, nnx.Param, ...))

    def loss(parameters: nnx.State, rest: nnx.State, x: jax.Array) -> jax.Array:
        with plain_convolutions(implementation == "lax"):
            outputs = nnx.merge(graph, parameters, rest, copy=True)(x)
        return jnp.log(sum(jnp.mean(each.astype(jnp.float32) ** 2) for each in jax.tree.leaves(outputs)))

    return functools.partial(jax.jit(jax.grad(loss)), parameters, rest, x)


def network_candidates(model: nnx.Module, shape: Sequence[int], workload: Workload) -> dict[str, Prepare]:
    if workload.dtype == "int8":
        return int8_candidates(model, shape, workload.batch)
    plain, model = model, nnx.clone(model)
    model.set_attributes(nnx.filterlib.OfType(jdl.nn.ConvBlock), dtype=workload.dtype, raise_if_not_found=False)
    x = workload.random(workload.batch, *shape)
    names = ["lax", *runnable(jdl.ops.conv2d, x, random(3, 3, x.shape[3], 16))]
    found = {each: functools.partial(gradient if workload.grad else predictor, model, x, each) for each in names}
    if "native" in found and not workload.grad:  # The CPU kernels narrow float32 maps themselves.
        found["native"] = functools.partial(predictor, plain, x.astype(jnp.float32), "native", workload.dtype)
    return dict(found)


def network_case(name: str, model: nnx.Module, shape: Sequence[int], workload: Workload) -> Case:
    tolerance = NETWORK_GRADIENT_TOLERANCE if workload.grad else TOLERANCES["float32"]
    if workload.dtype != "float32":
        click.echo(f"Checking {name} in float32", err=True)
        measure(network_candidates(model, shape, workload._replace(dtype="float32")), 0, tolerance)
        tolerance = math.inf  # NaN still fails
    flops = convolution_flops(model, (workload.batch, *shape)) * (3 if workload.grad else 1)
    return Case(f"{name}, {shape[0]}x{shape[1]}", network_candidates(model, shape, workload), tolerance, flops)


def cases(suites: Sequence[str], models: Mapping[str, nnx.Module], workload: Workload) -> Iterator[Case]:
    square = (workload.size, workload.size, 3)
    if "ops" in suites:
        yield from op_cases(workload)
    for name in NETWORKS if "networks" in suites else ():
        yield network_case(name, DETECTORS[name].load(), square, workload)
    for source, model in models.items():
        yield network_case(Path(source).name, model, info_of(model).input_shape or square, workload)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("suites", nargs=-1, type=click.Choice(["ops", "networks"]))
@click.option(
    "--model",
    "--cfg",
    "sources",
    multiple=True,
    metavar="SOURCE",
    help="Time this model at its own size: a name, a run or any file that jdl.load opens. A cfg or a prototxt gets "
    "fresh weights. Repeat it for several.",
)
@click.option("--dialect", type=click.Choice(DIALECTS), default=DIALECTS[0], help="The fork of Darknet of a cfg.")
@click.option(
    "--dtype",
    type=click.Choice([*TOLERANCES, "int8"]),
    default="float32",
    help="The dtype to compute in. int8 is for networks.",
)
@click.option(
    "--grad",
    is_flag=True,
    help="Time the forward and the backward pass, counted as three times a convolution's work. A network runs in "
    "training mode, and its pools run on jdl's default in every row.",
)
@click.option("--batch", type=click.IntRange(1), default=1, help="Batch size.")
@click.option("--size", type=click.IntRange(32), default=416, help="The side of the image; a multiple of 32.")
@click.option("--seconds", type=click.FloatRange(0), default=1.0, help="Time spent measuring each row.")
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Also write the rows to this file.")
def main(
    suites: Sequence[str],
    sources: Sequence[str],
    dialect: str,
    dtype: str,
    grad: bool,
    batch: int,
    size: int,
    seconds: float,
    json_path: Path | None,
) -> None:
    if size % 32:
        raise click.BadParameter("must be a multiple of 32", param_hint="--size")
    if dtype == "int8" and (grad or "ops" in suites):
        raise click.BadParameter("int8 is for whole networks, without --grad", param_hint="--dtype")
    if jax.default_backend() != "cpu":  # an accelerator would round float32 operands
        jax.config.update("jax_default_matmul_precision", "highest")
    models = {source: jdl.load(source, dialect=dialect) for source in sources}
    workload = Workload(batch, size, dtype, grad)
    rows = []
    cells = []
    usual = ("networks",) if dtype == "int8" else ("ops", "networks")
    for case in cases(suites or (() if models else usual), models, workload):
        click.echo(f"Timing {case.name}", err=True)
        results = measure(case.candidates, seconds, case.tolerance)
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
    settings = {**environment(), "batch": batch, "dtype": dtype, "grad": grad}
    print(", ".join(f"{key} {value}" for key, value in settings.items()))
    print(
        table(
            ["case", "implementation", "compile ms", "run ms", "rate", "", "scratch MiB", "speedup"], cells, "llrrrlrr"
        )
    )
    if json_path:
        with writing(json_path) as file:
            file.write(json.dumps({**settings, "rows": rows}, indent=1).encode())


if __name__ == "__main__":
    try:
        main()
    except jdl.JdlError as error:
        raise SystemExit(f"error: {error}") from None
