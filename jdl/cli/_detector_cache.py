"""Keeps compiled detectors, so that a repeated `jdl detect` neither builds nor traces its model.

An entry's name is a hash of all that it was made from, the files' contents included, so none is ever stale.
"""

import contextlib
import hashlib
import importlib.metadata
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

import jdl
import jdl_kernels
from jdl import inference
from jdl._backend.dispatch import default_platform
from jdl._base.cache import cache_folder, trim
from jdl._base.errors import JdlError, JdlWarning
from jdl._base.extras import require
from jdl.cli._models import GivenModel
from jdl.cli._terminal import working
from jdl_kernels import cpu

_MAX_BYTES = 2 << 30  # of all entries; those used longest ago go first
_CODE = (".py", ".json", ".so")
_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "onnx", "protobuf", "safetensors")  # that read or compile a model


def detector(
    model: GivenModel, names: str | None, dialect: str, size: tuple[int, int] | None
) -> inference.CompiledDetector:
    entry = _entry(model, names, dialect, size)
    if entry and (stored := inference.restore(entry)):
        with contextlib.suppress(OSError):
            entry.touch()
        for note in stored[1]:
            warnings.warn(note, JdlWarning, stacklevel=1)
        return stored[0]
    with _noting_warnings() as notes:
        predictor = jdl.for_inference(model.detector(names, dialect), implementation="native" if entry else None)
        with working("Compiling the network..."):
            compiled = inference.compiled_detector(predictor, size)
            if entry:
                parts = inference.parts_of(predictor, compiled)
                compiled = inference.assembled(parts, compiled.spec, compiled.names)
            compiled.run(np.zeros((compiled.batch_size, *compiled.spec.input_shape), np.float32), np.inf)
    # A run that is training may have replaced its files meanwhile.
    if entry and entry == _entry(model, names, dialect, size) and not _names_other_files(model):
        with contextlib.suppress(JdlError, OSError):  # A cache that cannot be written only costs time.
            entry.parent.mkdir(parents=True, exist_ok=True)
            inference.store(entry, parts, compiled, notes)
            trim(entry.parent, "[0-9a-f]{64}", _MAX_BYTES)
    return compiled


def _entry(model: GivenModel, names: str | None, dialect: str, size: tuple[int, int] | None) -> Path | None:
    """Returns the model's file in the cache, or None if it cannot be cached. Loading reports any bad file."""
    if default_platform() != "cpu" or cpu.unavailable() or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    if model.convention.build:  # The user's own code builds it, and that may change at any time.
        return None
    files = model.files()
    settings = sorted(item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_")))
    versions = *map(_version, _LIBRARIES), cpu.build_name(), cpu.offered_products(), cpu.thread_count()
    key = hashlib.sha256(repr((files, model.convention, names, dialect, size, settings, versions)).encode())
    folders = (each for package in (jdl, jdl_kernels) for each in os.walk(Path(package.__file__ or "").parent))
    code = sorted(f"{folder}/{name}" for folder, _, listed in folders for name in listed if name.endswith(_CODE))
    try:
        for path in map(Path, filter(None, [*code, files.cfg, files.weights, files.names, names])):
            if not path.is_file():  # A pipe can be read only once.
                return None
            if path.stat().st_size >= _MAX_BYTES:  # It would not fit, and may be refused without being read.
                return None
            with path.open("rb") as file:
                key.update(hashlib.file_digest(file, "sha256").digest())
        return cache_folder() / "detectors" / key.hexdigest()
    except (OSError, JdlError):
        return None


def _version(library: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(library)
    return None


def _names_other_files(model: GivenModel) -> bool:
    """An ONNX file may keep its weights in other files, which an entry's name does not cover."""
    if (files := model.files()).format != "onnx":
        return False
    onnx = require("onnx", "export")
    graph = onnx.load(str(files.weights), "protobuf", load_external_data=False).graph
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    return any(map(onnx.external_data_helper.uses_external_data, tensors))


@contextlib.contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """Shows warnings as usual, and yields a list of jdl's own, for later runs to repeat."""
    notes = []
    show = warnings.showwarning

    def note(message: Warning | str, *details: object) -> None:
        if isinstance(message, JdlWarning):
            notes.append(str(message))
        show(message, *details)  # type: ignore[arg-type]

    warnings.showwarning = note  # type: ignore[assignment]
    try:
        yield notes
    finally:
        warnings.showwarning = show
