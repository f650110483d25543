"""Loads the best build of the kernels that this processor can run, and calls it from JAX."""

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jdl_kernels.cpu.instruction_sets import BUILDS
from jdl_kernels.geometry import Shape
from jdl_kernels.threads import thread_count

_FOLDER = Path(__file__).parent
_HANDLERS = ("jdl_program", "jdl_batch_norm", "jdl_frozen_norm")


class Library(NamedTuple):
    name: str
    functions: ctypes.CDLL


def _path(name: str) -> Path:
    return _FOLDER / f"libjdl_{name}.so"


def runnable_builds() -> list[str]:
    """Returns the builds that are installed and that this processor can run, best first."""
    if not _path("baseline").exists():
        return []
    has = ctypes.CDLL(str(_path("baseline"))).jdl_has_feature
    return [name for name, needs in BUILDS.items() if _path(name).exists() and all(map(has, map(str.encode, needs)))]


@functools.cache
def _load() -> Library | str:
    wanted = os.environ.get("JDL_CPU_KERNELS", "")
    if wanted == "off":
        return "JDL_CPU_KERNELS is off"
    if sys.platform == "win32":
        return "the CPU kernels do not support Windows; use WSL 2 for them"
    try:
        builds = runnable_builds()
        if not builds and (_FOLDER / "src").is_dir():
            return (
                f"jdl was imported from its source in {_FOLDER.parents[1]}, where no CPU kernels are built; "
                "run Python elsewhere, or `pip install -e .` there with a C++17 compiler"
            )
        if not builds:
            return "the CPU kernels were not built; install a C++17 compiler and reinstall jdl"
        if wanted and wanted not in builds:
            return f"JDL_CPU_KERNELS is {wanted!r}, but this machine runs only {', '.join(builds)}"
        name = wanted or builds[0]
        functions = ctypes.CDLL(str(_path(name)))
        handlers = {target: getattr(functions, target) for target in _HANDLERS}
        functions.jdl_kind.restype = ctypes.c_int64
        functions.jdl_is_offered.argtypes = functions.jdl_instruction_rate.argtypes = [ctypes.c_int64]
        functions.jdl_instruction_rate.restype = ctypes.c_double
    except (OSError, AttributeError) as error:
        return f"the CPU kernels do not load ({error}); reinstall jdl"
    pointer = ctypes.c_void_p
    size = ctypes.c_int64
    functions.jdl_pack.argtypes = [pointer, size, pointer, size, pointer, pointer, pointer]
    functions.jdl_release_scratch.restype = size
    for target, handler in handlers.items():
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
    return Library(name, functions)


def unavailable() -> str | None:
    """Returns why the kernels cannot run here, or None if they can."""
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def library() -> Library:
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(loaded)
    return loaded


def build_name() -> str:
    return library().name


def kind_number(name: str) -> int:
    """Returns the number that src/kinds.h gives a kind of step."""
    number = library().functions.jdl_kind(name.encode())
    if number < 0:
        raise ValueError(f"this build of the CPU kernels has no step called {name!r}; see src/kinds.h")
    return number


def release_scratch() -> int:
    """Frees the memory that the kernels keep between calls, which XLA does not see. Returns its bytes."""
    return 0 if unavailable() else library().functions.jdl_release_scratch()


def call(
    handler: str,
    inputs: Sequence[jax.Array],
    outputs: Sequence[Shape],
    aliases: dict[int, int] | None = None,
    **attributes: np.ndarray | np.generic | bool,
) -> list[jax.Array]:
    """Calls one of the library's handlers. `aliases` maps inputs to the outputs that may reuse their memory."""
    library()
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in outputs]
    run = jax.ffi.ffi_call(handler, results, vmap_method="sequential", input_output_aliases=aliases)
    return list(run(*inputs, threads=np.int64(thread_count()), **attributes))


def run_program(
    code: Sequence[int], inputs: Sequence[jax.Array], outputs: Sequence[Shape], scratch: int = 0
) -> list[jax.Array]:
    """Runs encoded steps. The buffers are numbered in order: inputs, outputs, and one of `scratch` floats."""
    return call("jdl_program", inputs, outputs, code=np.array(code, np.int64), scratch=np.int64(scratch))
