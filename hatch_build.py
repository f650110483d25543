"""Compiles the CPU kernels, once for each instruction set. Without them the wheel is pure Python."""

import hashlib
import importlib.util
import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = Path(__file__).parent / "jdl_kernels" / "cpu"
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno"]
FLAGS += ["-fPIC", "-shared", "-pthread", "-fvisibility=hidden"]
TABLE = PACKAGE / "instruction_sets.py"
BUILDS = {
    name: features
    for name, features in runpy.run_path(str(TABLE))["BUILDS"].items()
    if platform.machine() == "x86_64" or not features
}
FLAGS += ["-DJDL_FEATURES=" + " ".join(f"JDL_FEATURE({each})" for each in sorted(set().union(*BUILDS.values())))]
MACOS = "11.0"  # the oldest that jaxlib supports


def wheel_platform() -> tuple[str, list[str]]:
    """Returns the wheel's platform tag, and the compiler flags that make the libraries fit it."""
    if sys.platform == "darwin":
        # Python's own platform may be universal2, which the libraries are not, or 14.5, which pip does not accept.
        machine = platform.machine()
        return f"macosx_{MACOS.replace('.', '_')}_{machine}", ["-arch", machine, f"-mmacosx-version-min={MACOS}"]
    return sysconfig.get_platform().replace("-", "_").replace(".", "_"), []


def find_compiler() -> list[str] | None:
    candidates = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    return next((command for command in map(shlex.split, candidates) if shutil.which(command[0])), None)


def jaxlib_headers() -> Path:
    jaxlib = importlib.util.find_spec("jaxlib")
    assert jaxlib and jaxlib.origin, "jaxlib is a build requirement"
    return Path(jaxlib.origin).parent / "include"


def fingerprint() -> str:
    """Hashes all that the libraries are made from."""
    paths = [Path(__file__), TABLE, *sorted((PACKAGE / "src").iterdir())]
    paths += sorted(jaxlib_headers().glob("xla/ffi/api/*.h"))
    inputs = [sysconfig.get_platform(), find_compiler(), *map(Path.read_bytes, paths)]
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def compile_library(compiler: list[str], features: tuple[str, ...], target: Path) -> bool:
    source = PACKAGE / "src" / "library.cc"
    _, platform_flags = wheel_platform()
    command = [*compiler, *FLAGS, *platform_flags, *(f"-m{feature}" for feature in features)]
    command += ["-isystem", str(jaxlib_headers()), str(source), "-o", str(target)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        print(f"jdl: could not build {target.name}:\n{result.stderr}", file=sys.stderr)
    return result.returncode == 0


def compile_all(folder: Path) -> list[Path]:
    if sys.platform == "win32":
        print("jdl: the CPU kernels do not support Windows; convolutions will run on XLA", file=sys.stderr)
        return []
    compiler = find_compiler()
    libraries = []
    if compiler is not None:
        targets = [folder / f"libjdl_{name}.so" for name in BUILDS]
        with ThreadPoolExecutor() as pool:
            built = list(pool.map(compile_library, [compiler] * len(BUILDS), BUILDS.values(), targets))
        # The last build is the baseline, which is asked for the processor's features.
        libraries = [target for target, ok in zip(targets, built, strict=True) if ok and built[-1]]
    if not libraries:
        print("jdl: the CPU kernels were not built; convolutions will run on XLA", file=sys.stderr)
    return libraries


def refresh_in_place(scratch: Path) -> None:
    """For an editable install. Adding an extra, or a second environment, compiles nothing again."""
    stamp = PACKAGE / "libjdl.stamp"
    present = list(PACKAGE.glob("libjdl_*.so"))
    if len(present) == len(BUILDS) and stamp.exists() and stamp.read_text() == fingerprint():
        return
    libraries = compile_all(scratch)
    for stale in present:
        stale.unlink()
    for library in libraries:
        shutil.copy(library, PACKAGE)
    stamp.write_text(fingerprint())


class KernelBuild(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            refresh_in_place(Path(self.scratch.name))
        elif libraries := compile_all(Path(self.scratch.name)):
            build_data["force_include"] |= {str(path): f"jdl_kernels/cpu/{path.name}" for path in libraries}
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{wheel_platform()[0]}"  # ctypes loads the libraries into any Python

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
