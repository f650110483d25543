"""Compiles the Pallas kernels at the layers of six detectors, with no device.

"gpu" compiles the Mosaic GPU and Triton kernels for an H100, and "blackwell" the Mosaic GPU ones for a B200. Both need
JAX's CUDA plugin and ptxas. They fail if a kernel spills registers, or if a dense convolution does not use the matrix
units. "tpu" compiles for a v5e and needs libtpu: see docs/accelerators.md. "tpu-lowering" stops at Mosaic's input, and
needs only JAX.
"""

import collections
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence

import accelerator_compilers as compilers
import click
import jax
from accelerator_compilers import Defect, Devices, compile_for
from accelerator_layers import (
    families_for,
    operands_of,
    padded_layers,
    reference,
    repeated,
    unusual_layers,
    with_kernel,
    with_op,
    with_xla,
)
from detectors import DETECTORS
from plans import layers_of, plan_of

import jdl
from jdl._backend import pallas
from jdl_kernels import families
from jdl_kernels.families import Choice
from jdl_kernels.layers import BLACKWELL, HOPPER, Convolution, PallasLayer, Reorg, Target

TARGETS = {
    "gpu": Target("cuda", HOPPER),
    "blackwell": Target("cuda", BLACKWELL),
    "tpu": Target("tpu"),
    "tpu-lowering": Target("tpu"),
}
CUSTOM_CALLS = {"mosaic": "mosaic_gpu", "triton": "triton", "tpu": "tpu_custom_call"}

Check = tuple[str, Callable[[], str]]  # its name, and a function that describes the result or raises


@functools.cache
def detector_layers() -> dict[tuple[str, int], list[PallasLayer]]:
    """The distinct layers, for each dtype and batch."""
    plans = [plan_of(each.load(), (1, each.size, each.size, 3)) for each in DETECTORS.values()]
    return {
        (dtype, batch): list(dict.fromkeys(layer for plan in plans for layer in layers_of(plan, batch, dtype)))
        for dtype in ("bfloat16", "float32")
        for batch in (1, 32)
    }


def selected_layers(family: str, target: Target, everything: bool) -> list[PallasLayer]:
    """One layer for each form of kernel. A device's preferred family also gets every one in bfloat16 at batch 1."""
    layers = [layer for each in detector_layers().values() for layer in each]
    if target.capability == BLACKWELL:
        layers = [layer for layer in layers if layer.dtype != "float32" or family in families_for(layer, target)]
    if everything:
        return layers
    is_main_path = family == families.candidates(target)[0] and target.capability != BLACKWELL
    selected = list(detector_layers()["bfloat16", 1]) if is_main_path else []
    seen = {form_of(layer, family, target) for layer in selected}
    forms = {form_of(layer, family, target): layer for layer in layers}
    return selected + [layer for form, layer in forms.items() if form not in seen]


def form_of(layer: PallasLayer, family: str, target: Target) -> Hashable:
    """What decides a kernel's instructions and its need for registers, as opposed to its loop counts."""
    if isinstance(layer, Reorg) or family not in families_for(layer, target):
        return layer
    tiles = families.load(family).tilings(layer, target)[0]
    if family == "mosaic":
        return layer.dtype, layer.depthwise, tiles[0] * tiles[1], tiles[2], layer.activation == "mish"
    sizes = layer.kernel[:2] if family == "tpu" else tiles[:3]
    return layer.dtype, layer.depthwise, sizes, layer.x[3] % 8 > 0, layer.kernel[3] % 8 > 0


def check_kernel(devices: Devices, target: Target, layer: PallasLayer, choice: Choice) -> str:
    if reason := families.why_unsupported(choice.family, layer, target):
        raise Defect(reason)
    function = functools.partial(with_kernel, layer, target, choice)
    build = functools.partial(compile_for, devices[:1], function, operands_of(layer, choice.family))
    return check_build(build, target, layer, choice.family)


def check_op(devices: Devices, target: Target, layer: PallasLayer) -> str:
    """Goes through the ops' own choice of kernel, and splits the batch over two devices."""
    build = functools.partial(compile_for, devices, functools.partial(with_op, layer), operands_of(layer))
    return check_build(build, target, layer, families_for(layer, target)[0])


def check_build(build: Callable[..., str], target: Target, layer: PallasLayer, family: str) -> str:
    if family == "tpu":
        if CUSTOM_CALLS[family] not in build():
            raise Defect("the program holds no kernel")
        return "compiled"
    if family == "mosaic":
        assembly = compilers.assemble_mosaic(build)
        compilers.require_waits(assembly)
    else:
        assembly = compilers.assemble_triton(build)
    dense = isinstance(layer, Convolution) and not (layer.depthwise or layer.exact)
    return compilers.inspect(assembly, target, dense)


def check_network(devices: Devices, family: str, name: str) -> str:
    """A whole predictor must hold a kernel for each convolution and reorg, and nothing from cuDNN."""
    detector = DETECTORS[name]
    model = detector.load()
    x = jax.ShapeDtypeStruct((1, detector.size, detector.size, 3), "float32")
    with pallas.interpreted(family):  # The weights are then packed for that family.
        bound = jdl.for_inference(model, implementation="pallas", dtype="bfloat16")._for_input(x)
    text = compile_for(devices[:1], bound.func, [*bound.args, x])
    return expect_calls(text, CUSTOM_CALLS[family], len(layers_of(plan_of(model, x.shape), 1, "bfloat16")))


def check_benchmark(devices: Devices, target: Target, layer: PallasLayer) -> str:
    """The benchmark divides its times by the number of copies, so the GPU's compiler must keep them all."""
    compile_for(devices[:1], functools.partial(reference, layer), operands_of(layer))
    text = compile_for(devices[:1], repeated(functools.partial(with_xla, layer), 5), operands_of(layer))
    results = [expect_calls(text, "cudnn", 5)]
    for family in families_for(layer, target):
        function = functools.partial(with_kernel, layer, target, Choice(family))
        text = compile_for(devices[:1], repeated(function, 5), operands_of(layer, family))
        results.append(expect_calls(text, CUSTOM_CALLS[family], 5))
    return ", ".join(results)


def expect_calls(text: str, name: str, count: int) -> str:
    calls = re.findall(r'custom_call_target="([^"]+)"', text)
    if len(calls) != count or not all(name in call for call in calls):
        raise Defect(f"expected {count} calls of {name}, found {collections.Counter(calls)}")
    return f"{count} calls of {name}"


def check_lowering(layer: PallasLayer) -> str:
    traced = jax.jit(functools.partial(with_op, layer)).trace(*operands_of(layer))
    if CUSTOM_CALLS["tpu"] not in traced.lower(lowering_platforms=("tpu",)).as_text():
        raise Defect("the program holds no kernel")
    return "lowered"


def kernels_to_compile(family: str, target: Target, everything: bool) -> Iterator[tuple[PallasLayer, Choice]]:
    kernels = families.load(family)
    for layer in selected_layers(family, target, everything):
        yield layer, Choice(family)
        if everything:
            others = [*kernels.tilings(layer, target)[1:], *kernels.unconfirmed_tilings(layer, target)[:1]]
            yield from ((layer, Choice(family, tiles)) for tiles in others)
    for layer in padded_layers():
        if family in families_for(layer, target):
            yield from ((layer, Choice(family, tiles)) for tiles in kernels.unconfirmed_tilings(layer, target)[:1])
    if everything:
        yield from ((layer, Choice(family)) for layer in unusual_layers() if family in families_for(layer, target))


def checks_for(name: str, everything: bool) -> Iterator[Check]:
    target = TARGETS[name]
    unusual = [layer for layer in unusual_layers() if families_for(layer, target)]
    if name == "tpu-lowering":
        for layer in [*selected_layers("tpu", target, everything), *unusual]:
            yield str(layer), functools.partial(check_lowering, layer)
        return
    devices = compilers.devices_of(target)
    available: Sequence[str] = families_for(unusual[0], target)
    for family in ["mosaic"] if name == "blackwell" else available:
        for layer, choice in kernels_to_compile(family, target, everything):
            label = f"{family}: {layer}" + (f" at {choice.tiles}" if choice.tiles else "")
            yield label, functools.partial(check_kernel, devices, target, layer, choice)
    if name != "blackwell":
        yield from ((f"op: {layer}", functools.partial(check_op, devices, target, layer)) for layer in unusual)
    if name == "gpu":
        for detector in DETECTORS if everything else ["yolov4-tiny"]:
            yield detector, functools.partial(check_network, devices, available[0], detector)
        yield "the benchmark's programs", functools.partial(check_benchmark, devices, target, unusual[0])


def passes(name: str, check: Callable[[], str]) -> bool:
    try:
        click.echo(f"{name}: {check()}")
    except Exception as error:  # The compilers raise many kinds, and the other checks still matter.
        click.echo(f"{name}: FAILED: {type(error).__name__}: {error}", err=True)
        return False
    return True


@click.command(help=__doc__)
@click.argument("targets", nargs=-1, required=True, type=click.Choice(list(TARGETS)))
@click.option("--all", "everything", is_flag=True, help="Every layer at both batches, in both dtypes, at each tiling.")
@click.option("--match", default="", help="Only the checks whose name matches this regular expression.")
def main(targets: Sequence[str], everything: bool, match: str) -> None:
    if "blackwell" in targets and "gpu" in targets:
        raise click.UsageError("one process can compile for only one kind of GPU")
    jax.config.update("jax_platforms", "cpu")
    failed = False
    for target in targets:
        results = {
            name: passes(name, check) for name, check in checks_for(target, everything) if re.search(match, name)
        }
        click.echo(f"{sum(results.values())} of {len(results)} checks passed for {target} on jax {jax.__version__}")
        failed |= not results or not all(results.values())
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
