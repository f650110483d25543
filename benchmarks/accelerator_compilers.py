"""Compiles a function for a GPU or a TPU that is not there, and reads what the GPU's compilers made of a kernel."""

import contextlib
import functools
import itertools
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import jax
import numpy as np
from accelerator_trials import UNTUNED
from jax.experimental import topologies

from jdl_kernels.layers import HOPPER, Target

Devices = Sequence[Any]  # JAX has no type for a device that is only described

# What XLA would ask an H100's driver for. A B200 is described as an H100 with its own compute capability.
_GPU = """
platform_name: "CUDA"  device_description_str: "NVIDIA %s"  dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: %d feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  l2_cache_size: 52428800  memory_bandwidth: 3350000000000  device_memory_size: 80000000000
}"""


class Defect(Exception):
    """A kernel compiled, but not into what it should have."""


class Assembly(NamedTuple):
    ptx: str
    report: str  # the output of `ptxas -v`


def devices_of(target: Target) -> Devices:
    """Describes two devices. A process can compile for only one kind of GPU."""
    if target.platform == "tpu":
        if os.environ.get("TPU_SKIP_MDS_QUERY") != "1" or any(name != "lo" for _, name in socket.if_nameindex()):
            raise click.ClickException("libtpu may query a cloud metadata server; see docs/accelerators.md")
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices[:2]
    if target.capability != HOPPER:
        # With no GPU, Mosaic assumes Hopper, and has no public way to be told otherwise.
        from jax.experimental.mosaic.gpu import utils

        vars(utils)["_infer_arch"] = lambda: target.capability
    config = _GPU % ("H100" if target.capability == HOPPER else "B200", target.capability[0])
    try:
        return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x2").devices
    except (RuntimeError, NotImplementedError) as error:
        raise click.ClickException(
            f"JAX's CUDA plugin is needed; .ci/check-accelerators installs it ({error})"
        ) from None


def compile_for(
    devices: Devices, function: Callable[..., object], arguments: Sequence[object], **options: str | bool
) -> str:
    """Returns the optimised HLO. Arguments 0 and 3, a layer's images and residual, are split over the devices."""
    mesh = jax.sharding.Mesh(np.array(devices), ("batch",))

    def placed(index: int, array: jax.Array) -> jax.ShapeDtypeStruct:
        spec = jax.P("batch") if index in (0, 3) and len(devices) > 1 else jax.P()
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=jax.NamedSharding(mesh, spec))

    arguments = [jax.tree.map(functools.partial(placed, index), each) for index, each in enumerate(arguments)]
    untuned = UNTUNED if devices[0].platform == "gpu" else {}
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        text = jax.jit(function).lower(*arguments).compile(untuned | options).as_text()
    if text is None or "all-gather" in text:
        raise Defect("the batch is gathered")
    return text


def assemble_mosaic(build: Callable[..., str]) -> Assembly:
    """`build` compiles a program that holds one kernel, and takes options for XLA."""
    with _mosaic_dump() as path:
        build()
        text = path.read_text()
    return Assembly(text, text)


def assemble_triton(build: Callable[..., str]) -> Assembly:
    with tempfile.TemporaryDirectory() as folder:
        build(xla_dump_to=folder, xla_dump_emitter_re="ptx", xla_dump_hlo_as_proto=True)
        for path in Path(folder).glob("*.ptx"):
            if ".entry jdl_" in (ptx := path.read_text()):
                command = ["ptxas", "-v", "-arch=sm_90a", "-o", f"{folder}/kernel.cubin", str(path)]
                return Assembly(ptx, subprocess.run(command, capture_output=True, text=True, check=True).stderr)
    return Assembly("", "")


def inspect(assembly: Assembly, target: Target, uses_matrix_units: bool) -> str:
    """Describes a kernel, or raises a Defect."""
    architecture = "sm_{}{}a".format(*target.capability)
    if ".entry jdl_" not in assembly.ptx or f"for '{architecture}'" not in assembly.report:
        raise Defect(f"no kernel was compiled for {architecture}")
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill", assembly.report)]
    if not spills or any(spills):
        raise Defect(f"ptxas reports spills of {spills} bytes")
    instruction = "wgmma.mma_async" if target.capability == HOPPER else "tcgen05.mma"
    if uses_matrix_units and instruction not in assembly.ptx:
        raise Defect(f"the PTX has no {instruction}")
    registers = max(map(int, re.findall(r"Used (\d+) registers", assembly.report)))
    return f"{registers} registers" + f", {instruction}" * (instruction in assembly.ptx)


def require_waits(assembly: Assembly) -> None:
    """Checks that a Mosaic kernel awaits each product before it reuses the buffers. The race detector cannot."""
    steps = re.findall(
        r"wgmma\.commit_group|wgmma\.wait_group\S* 0|\bbra\b|cp\.async\.bulk|st\.shared|stmatrix", assembly.ptx
    )
    for step, following in itertools.pairwise([*steps, ""]):
        if step == "wgmma.commit_group" and not following.startswith("wgmma.wait_group"):
            raise Defect("a wgmma is not awaited at once")


@contextlib.contextmanager
def _mosaic_dump() -> Iterator[Path]:
    """Collects Mosaic's PTX and ptxas report, which C++ prints. With a dump folder it would also log every pass."""
    variables = ("MOSAIC_GPU_DUMP_PTX", "MOSAIC_GPU_DUMP_PTXAS")
    sys.stdout.flush()
    with tempfile.NamedTemporaryFile() as file:
        stdout = os.dup(1)
        os.dup2(file.fileno(), 1)
        os.environ.update(dict.fromkeys(variables, "1"))
        try:
            yield Path(file.name)
        finally:
            for name in variables:
                del os.environ[name]
            os.dup2(stdout, 1)
            os.close(stdout)
