"""The one way into and out of a model's files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jdl import darknet
from jdl._base import checks
from jdl._base.detector import count_classes
from jdl._base.dialects import DIALECTS
from jdl._base.errors import DataError, JdlError
from jdl._base.files import PathLike
from jdl._modules import tensors
from jdl._modules.wrapping import as_module
from jdl.models._rebuilding import from_tensors
from jdl.models.fetching import fetch
from jdl.models.sources import Files, files_of


def load(
    source: PathLike,
    weights: PathLike | None = None,
    *,
    family: str | None = None,
    dialect: str = "alexeyab",
    names: Sequence[str] | PathLike | None = None,
) -> Any:
    """Loads any model that jdl knows, as an NNX module in eval mode.

    Args:
        source: a published name, as in `fetch`; a run's folder; a Darknet cfg; a .safetensors file from `save` or
            from a run; or a PyTorch state dict of YOLOv8, YOLO11, YOLO26, SSD300 or SSDLite, as .safetensors or .npz.
        weights: a cfg's weights file. A cfg without one gets fresh weights.
        family: the head's convention, for formats whose files do not say. jdl reads no such format yet.
        dialect: the fork of Darknet that a cfg is for. A run's folder and a .safetensors file record their own.
        names: of the classes, without an SSD's background, as a list or a file. By default those of a published
            model, of a run, or of a .safetensors file. They become the model's `class_names`.

    Example:
        >>> model = jdl.load("demo")
        >>> jdl.save(model, tmp_path / "demo.safetensors")
        >>> jdl.load(tmp_path / "demo.safetensors").class_names
        ('circle', 'square', 'triangle')
    """
    checks.choice("load", "dialect", dialect, DIALECTS)
    if not isinstance(source, str | os.PathLike):
        raise JdlError(f"load: source must be a name or a path, not a {type(source).__name__}")
    if family is not None:
        raise JdlError(f"load: {source} needs no family, as its format says how its outputs become boxes")
    return from_files(files_of(source, weights), dialect, names)


def from_files(files: Files, dialect: str, names: Sequence[str] | PathLike | None = None, **options: Any) -> Any:
    """Builds the model that these files hold. `options` go to `jdl.darknet.load`."""
    if files.cfg is None:
        model = from_tensors(str(files.weights))
    else:
        model = darknet.load(files.cfg, files.weights, dialect=files.dialect or dialect, **options)
    if (names := files.names if names is None else names) is not None:
        model.class_names = _class_names(model, names)
    return model


def _class_names(model: Any, names: Sequence[str] | PathLike) -> tuple[str, ...]:
    spec = model.detector_spec
    count = spec and (getattr(model, "classes", None) or count_classes(model, spec))
    if isinstance(names, str | os.PathLike):
        names = darknet.read_names(names, count)
    elif count not in (None, len(names)):
        raise DataError(f"load: there are {len(names)} names, but the model has {count} classes")
    return (*["background"] * bool(spec and spec.background), *checks.class_names("load", names))


def pretrained(name: str) -> darknet.Network:
    """Loads a trained detector, with its class names.

    Args:
        name: as in `fetch`.

    Example:
        >>> jdl.pretrained("demo").class_names
        ('circle', 'square', 'triangle')
    """
    return from_files(Files(*fetch(name)), DIALECTS[0])


def save(model: Any, path: PathLike) -> None:
    """Writes a model, whole or not at all, in the format that the path's suffix names.

    Args:
        model: any NNX module. `load` builds jdl's own architectures again, with their class names, unless you
            have changed their submodules. Any other module is filled by `jdl.training.restore`.
        path: a .safetensors file gets every variable. A .cfg or a .weights file gets that part of a Darknet
            network. A .onnx file gets what `export_onnx` writes by default.

    Example:
        >>> jdl.save(jdl.nn.L2Normalize(2), tmp_path / "scale.safetensors")
        >>> jdl.training.restore(jdl.nn.L2Normalize(2), tmp_path / "scale.safetensors")
    """
    checks.model("save", model)
    match Path(path).suffix.lower():
        case ".safetensors":
            tensors.save(as_module(model), path)
        case ".cfg":
            darknet.save_cfg(model, path)
        case ".weights":
            darknet.save_weights(model, path)
        case ".onnx":
            from jdl.export import export_onnx

            export_onnx(model, path)
        case _:
            raise JdlError(f"{path}: its suffix names no format; use .safetensors, .cfg, .weights or .onnx")
