"""Compiles the Pallas kernels for an H100 or a TPU v5e, with no device, at the layers of six detectors.

For "gpu" it needs JAX's CUDA plugin and ptxas. It fails if a kernel spills registers, or if a dense convolution
does not use the warpgroup matrix instruction. For "tpu" it needs libtpu: see docs/accelerators.md.
"tpu-lowering" stops at Mosaic's input, and needs only JAX.
"""

import collections
import concurrent.futures
import functools
import os
import re
import socket
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np
from accelerator_trials import UNTUNED, reference, repeated, unusual_layers
from detectors import DETECTORS
from jax.experimental import topologies
from plans import layers_of, plan_of

import jdl
from jdl._backend import pallas
from jdl_kernels import gpu, tpu
from jdl_kernels.layers import Convolution, Layer, Reorg

# What XLA would ask the driver for.
H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100"  dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  l2_cache_size: 52428800  memory_bandwidth: 3350000000000  device_memory_size: 80000000000
}"""


class Defect(Exception):
    """A kernel that compiled, but not into what it should have."""


def selected_layers(kernels: Any, everything: bool) -> list[Layer]:
    """All layers in bfloat16 at batch 1. At batch 32 and in float32: all, or one for each form of kernel."""
    plans = [plan_of(each.load(), (1, each.size, each.size, 3)) for each in DETECTORS.values()]
    first, *others = (
        [layer for plan in plans for layer in layers_of(plan, batch, dtype)]
        for dtype in ("bfloat16", "float32")
        for batch in (1, 32)
    )

    def form(layer: Layer) -> Any:
        if everything or isinstance(layer, Reorg) or kernels.supports(layer):
            return layer
        tiles = kernels.tilings(layer)[0]
        sizes = tiles[:3] if kernels is gpu else layer.kernel[:2]
        return layer.dtype, sizes, layer.depthwise, layer.x[3] % 8 > 0, layer.kernel[3] % 8 > 0

    rest = {form(layer): layer for layers in others for layer in layers}.values()
    return list(dict.fromkeys([*first, *rest, *(layer for layer in unusual_layers() if not kernels.supports(layer))]))


def compile_for(devices: Any, function: Any, arguments: Any, options: dict[str, Any]) -> str:
    """Splits arguments 0 and 3, a layer's images and residual, over the devices."""
    mesh = jax.sharding.Mesh(np.array(devices), ("batch",))

    def placed(index: int, array: Any) -> jax.ShapeDtypeStruct:
        spec = jax.P("batch") if index in (0, 3) and len(devices) > 1 else jax.P()
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=jax.NamedSharding(mesh, spec))

    arguments = [jax.tree.map(functools.partial(placed, index), each) for index, each in enumerate(arguments)]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        text = jax.jit(function).lower(*arguments).compile(options).as_text()
    if text is None or "all-gather" in text:
        raise Defect("the batch is gathered")
    return text


def operands_of(layer: Layer) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, layer.dtype) for shape in layer.operands]


def compile_layer(devices: Any, layer: Layer, tiles: Any, options: dict[str, Any]) -> str:
    """With no tiles, as the ops do it, and a batch of two goes to two devices."""
    if tiles is None:
        function = functools.partial(pallas.run, layer, required=True)
    else:
        function = functools.partial((gpu if devices[0].platform == "gpu" else tpu).run, layer, tiles=tiles)
    return compile_for(devices[: 2 if layer.x[0] == 2 and not tiles else 1], function, operands_of(layer), options)


def check_on_gpu(devices: Any, layer: Layer, tiles: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx", "xla_dump_hlo_as_proto": True}
        compile_layer(devices, layer, tiles, UNTUNED | dump)
        paths = [path for path in Path(folder).glob("*.ptx") if ".entry jdl_" in path.read_text()]
        if not paths:
            raise Defect("no PTX holds the kernel")
        ptx = paths[0].read_text()
        command = ["ptxas", "-v", "-arch=sm_90a", "-o", f"{folder}/kernel.cubin", str(paths[0])]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill", report)]
    if not spills or any(spills):
        raise Defect(f"ptxas reports spills of {spills} bytes")
    if isinstance(layer, Convolution) and not (layer.depthwise or layer.exact) and "wgmma.mma_async" not in ptx:
        raise Defect("no wgmma in the PTX")
    registers = max(map(int, re.findall(r"Used (\d+) registers", report)))
    return ", ".join([f"{registers} registers", *(word for word in ("wgmma", "cp.async") if word in ptx)])


def check_network(devices: Any, name: str) -> str:
    """A whole predictor holds a kernel for each convolution and reorg, and nothing from cuDNN."""
    model, x = DETECTORS[name].load(), jax.ShapeDtypeStruct((1, *[DETECTORS[name].size] * 2, 3), "float32")
    bound = jdl.for_inference(model, implementation="pallas", dtype="bfloat16")._for_input(x)  # type: ignore[arg-type]
    text = compile_for(devices[:1], bound.func, [*bound.args, x], UNTUNED)
    return expect_calls(text, "triton", len(layers_of(plan_of(model, x.shape), 1, "bfloat16")))


def check_benchmark(devices: Any, layer: Layer) -> str:
    """The benchmark divides its times by the number of copies, so the GPU's compiler must keep them all."""
    kernel, xla = functools.partial(gpu.run, layer), functools.partial(pallas.with_xla, pallas.Call(layer, False))
    compile_for(devices[:1], functools.partial(reference, layer), operands_of(layer), UNTUNED)
    return ", ".join(
        expect_calls(compile_for(devices[:1], repeated(function, 5), operands_of(layer), UNTUNED), target, 5)
        for function, target in [(kernel, "triton"), (xla, "cudnn")]
    )


def expect_calls(text: str, target: str, count: int) -> str:
    calls = re.findall(r'custom_call_target="([^"]+)"', text)
    if len(calls) != count or not all(target in call for call in calls):
        raise Defect(f"expected {count} calls of {target}, found {collections.Counter(calls)}")
    return f"{count} calls of {target}"


def check_lowering(layer: Layer) -> str:
    traced = jax.jit(functools.partial(pallas.run, layer, required=True)).trace(*operands_of(layer))
    if "@tpu_custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text():
        raise Defect("the program holds no Mosaic kernel")
    return "lowered"


def check_on_tpu(devices: Any, layer: Layer, tiles: Any) -> str:
    if "tpu_custom_call" not in compile_layer(devices, layer, tiles, {}):
        raise Defect("the program holds no Mosaic kernel")
    return "compiled"


def devices_of(platform: str) -> Any:
    if platform == "gpu":
        return topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x2").devices
    if os.environ.get("TPU_SKIP_MDS_QUERY") != "1" or any(name != "lo" for _, name in socket.if_nameindex()):
        raise click.ClickException("libtpu may query a cloud metadata server; use the command in docs/accelerators.md")
    return topologies.get_topology_desc("v5e:2x2", "tpu").devices[:2]


def checks_for(target: str, everything: bool) -> dict[str, Callable[[], str]]:
    if target == "tpu-lowering":
        return {str(layer): functools.partial(check_lowering, layer) for layer in selected_layers(tpu, everything)}
    devices, (kernels, check) = devices_of(target), (gpu, check_on_gpu) if target == "gpu" else (tpu, check_on_tpu)
    checks: dict[str, Callable[[], str]] = {}
    for layer in selected_layers(kernels, everything):
        checks[str(layer)] = functools.partial(check, devices, layer, None)
        for tiles in kernels.tilings(layer)[1:] if everything else []:
            checks[f"{layer} at {tiles}"] = functools.partial(check, devices, layer, tiles)
    if target == "gpu":
        for name in DETECTORS if everything else ["yolov4-tiny", "yolov2"]:
            checks[name] = functools.partial(check_network, devices, name)
        checks["the benchmark's programs"] = functools.partial(check_benchmark, devices, next(unusual_layers()))
    return checks


@click.command(help=__doc__)
@click.argument("target", type=click.Choice(["gpu", "tpu", "tpu-lowering"]))
@click.option("--all", "everything", is_flag=True, help="Every layer at both batches, in both dtypes, at each tiling.")
@click.option("--match", default="", help="Only the checks whose name matches this regular expression.")
def main(target: str, everything: bool, match: str) -> None:
    jax.config.update("jax_platforms", "cpu")
    checks = {name: check for name, check in checks_for(target, everything).items() if re.search(match, name)}

    def passes(name: str) -> bool:
        try:
            click.echo(f"{name}: {checks[name]()}")
        except Exception as error:  # the compilers raise many kinds, and the other checks still matter
            click.echo(f"{name}: FAILED: {type(error).__name__}: {error}", err=True)
            return False
        return True

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = sum(pool.map(passes, checks))
    click.echo(f"{passed} of {len(checks)} checks passed for {target} on jax {jax.__version__}")
    if passed < len(checks) or not checks:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
