"""A compiled detector as a file, which opens without building or tracing its model, and without Flax.

It holds the length of a JSON header, the header, the programs from `jax.export`, the packed weights, and a checksum. It
suits only the jdl, the JAX and the processor that wrote it, so it is for a cache and has no version. It is not
safetensors, whose reader copies every array, and whose arrays are not aligned for JAX to adopt them from a mapped file.
"""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from jdl._base.detector import DetectorSpec, conventions
from jdl._base.files import replacing
from jdl.inference._scanning import CompiledDetector
from jdl_kernels import cpu

_ALIGNMENT = 64  # JAX adopts an array that starts on a cache line without copying it.


class Parts(NamedTuple):
    programs: Sequence[jax.export.Exported]  # the network, which takes the weights and one input, and its decoders
    weights: Sequence[jax.Array]


def assembled(parts: Parts, spec: DetectorSpec, names: Sequence[str] | None) -> CompiledDetector:
    cpu.build_name()  # registers the kernels with XLA
    network, *decoders = (jax.jit(program.call) for program in parts.programs)
    classes = parts.programs[-1].out_avals[1].shape[2]
    return CompiledDetector(functools.partial(network, list(parts.weights)), decoders, spec, names, classes)


def store(path: Path, parts: Parts, detector: CompiledDetector, notes: Sequence[str]) -> None:
    arrays = [np.frombuffer(program.serialize(), np.uint8) for program in parts.programs]
    arrays += map(np.asarray, parts.weights)
    header = {
        "arrays": [(array.dtype.name, array.shape) for array in arrays],
        "programs": len(parts.programs),
        "spec": conventions(detector.spec),
        "names": detector.names,
        "notes": notes,
    }
    text = json.dumps(header).encode()
    with replacing(path) as partial, partial.open("wb") as file:
        for array in [np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8), *arrays]:
            file.write(array.tobytes())
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.flush()
        file.write(_checksum(np.memmap(partial, np.uint8, "r")))


def restore(path: Path) -> tuple[CompiledDetector, list[str]] | None:
    """Returns the detector and its notes, or None if the file is missing or damaged."""
    try:
        data = np.memmap(path, np.uint8, "r").view(np.ndarray)
    except (OSError, ValueError):
        return None
    if len(data) % _ALIGNMENT != 32 or _checksum(data[:-32]) != data[-32:].tobytes():
        return None
    end = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:end].tobytes())
    arrays = []
    for dtype, shape in header["arrays"]:
        start = end + -end % _ALIGNMENT
        arrays.append(np.ndarray(shape, dtype, data, start))
        end = start + arrays[-1].nbytes
    fields: Any = {name: tuple(each) if isinstance(each, list) else each for name, each in header["spec"].items()}
    programs = [jax.export.deserialize(bytearray(array)) for array in arrays[: header["programs"]]]
    parts = Parts(programs, jax.device_put(arrays[len(programs) :]))
    names = header["names"] and tuple(header["names"])
    return assembled(parts, DetectorSpec(decode=_compiled_in, **fields), names), header["notes"]


def _checksum(data: np.ndarray) -> bytes:
    """Hashes the sum of each 4 KiB page. That runs at the speed of memory; hashing it all would slow the start."""
    return hashlib.sha256(np.add.reduceat(data.view(np.uint64), np.arange(0, len(data) // 8, 512)).data).digest()


def _compiled_in(*_: object) -> NoReturn:
    raise AssertionError("a stored detector's decoding is in its programs")
