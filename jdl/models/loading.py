"""The one way into and out of a model's files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flax import nnx

from jdl import darknet
from jdl._backend.forks import refuse_after_fork
from jdl._base import checks
from jdl._base.detector import count_classes
from jdl._base.dialects import DIALECTS
from jdl._base.errors import DataError, JdlError
from jdl._base.families import FAMILIES
from jdl._base.files import PathLike
from jdl._modules import tensors
from jdl._modules.model import Model
from jdl._modules.wrapping import as_module
from jdl.caffe.loading import load_caffe
from jdl.models._rebuilding import from_tensors
from jdl.models.sources import Convention, Files, files_of
from jdl.onnx.loading import load_onnx


def load(
    source: PathLike,
    weights: PathLike | None = None,
    *,
    family: str | None = None,
    dialect: str = "alexeyab",
    names: Sequence[str] | PathLike | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool | None = None,
) -> Model:
    """Loads any model that jdl knows, as an NNX module in eval mode.

    It takes NHWC images. A model from an ONNX or a Caffe file returns a tuple of the file's outputs, in the file's own
    order and layout, or else the inputs of the file's NMS. Both formats need the "export" extra.

    Args:
        source: a published name, as in `fetch`; a run's folder; a Darknet cfg; a .onnx file; a Caffe .prototxt; a
            .safetensors file from `save` or from a run; or a PyTorch state dict of YOLOv8, YOLO11, YOLO26, SSD300 or
            SSDLite, as .safetensors or .npz.
        weights: a cfg's weights file, or a prototxt's caffemodel. Without one, they get fresh weights.
        family: the convention of an ONNX file whose metadata has none: "ultralytics", "yolov5", "yolox", "nanodet",
            "picodet" or "ultraface". With neither, the network runs, but it has no `detector_spec`.
        dialect: the fork of Darknet that a cfg is for. A run's folder and a .safetensors file record their own.
        names: of the classes, without an SSD's background, as a list or a file. By default those of a published
            model, of a run, or of a .safetensors or ONNX file. They become the model's `class_names`.
        mean: what a Caffe SSD subtracts from pixels of 0 to 255: one number, or (blue, green, red). Its files do not
            say, so it has a `detector_spec` only if `mean`, `std` or `bgr` is given.
        std: what a Caffe SSD then divides them by, in the same form. It is 1 over Caffe's `scale`.
        bgr: True if a Caffe SSD takes blue, green and red, as most do, and False if it takes RGB.

    Example:
        >>> model = jdl.load("demo")
        >>> jdl.save(model, tmp_path / "demo.safetensors")
        >>> jdl.load(tmp_path / "demo.safetensors").class_names
        ('circle', 'square', 'triangle')
    """
    refuse_after_fork("load")
    checks.choice("load", "dialect", dialect, DIALECTS)
    if not isinstance(source, str | os.PathLike):
        raise JdlError(f"load: source must be a name or a path, not a {type(source).__name__}")
    if family is not None:
        checks.choice("load", "family", family, FAMILIES)
    return from_files(files_of(source, weights), dialect, names, Convention(family, mean, std, bgr))


def from_files(
    files: Files,
    dialect: str,
    names: Sequence[str] | PathLike | None = None,
    convention: Convention | None = None,
    *,
    partial: bool = False,
    seed: int = 0,
) -> Model:
    """Builds the model that these files hold. `partial` lets Darknet's weights end early."""
    family, mean, std, bgr = convention = convention or Convention()
    convention.check(files)
    model: Model
    if files.format == "onnx":
        model = load_onnx(str(files.weights), family or files.family)
    elif files.format == "caffe":
        model = load_caffe(str(files.cfg), None if files.weights is None else str(files.weights), mean, std, bgr, seed)
    elif files.cfg is None:
        model = from_tensors(str(files.weights))
    else:
        model = darknet.load(
            files.cfg, files.weights, dialect=files.dialect or dialect, partial=partial, rngs=nnx.Rngs(seed)
        )
    if (names := files.names if names is None else names) is not None:
        model.class_names = _class_names(model, names)
    return model


def _class_names(model: Model, names: Sequence[str] | PathLike) -> tuple[str, ...]:
    spec = model.detector_spec
    count = (
        None if spec is None else (model.classes if isinstance(model, darknet.Network) else count_classes(model, spec))
    )
    if isinstance(names, str | os.PathLike):
        names = darknet.read_names(names, count)
    elif count not in (None, len(names)):
        raise DataError(f"load: there are {len(names)} names, but the model has {count} classes")
    return (*["background"] * bool(spec and spec.background), *checks.class_names("load", names))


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
