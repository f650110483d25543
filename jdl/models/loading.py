"""The one way into and out of a model's files."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flax import nnx

from jdl import darknet
from jdl._backend.forks import refuse_after_fork
from jdl._base import checks
from jdl._base.detector import count_classes, info_of
from jdl._base.dialects import DIALECTS
from jdl._base.errors import DataError, JdlError
from jdl._base.files import PathLike
from jdl._imported.families import FAMILIES
from jdl._imported.options import RESIZES, UserConvention, anchor_pairs
from jdl._modules import tensors
from jdl._modules.model import Model
from jdl._modules.wrapping import as_trainable_module, variables_of
from jdl.caffe.loading import load_caffe
from jdl.models._rebuilding import from_tensors
from jdl.models.own_architecture import built
from jdl.models.sources import ModelFiles, check_options, files_of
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
    resize: str | None = None,
    pad: float | None = None,
    anchors: Sequence[Sequence[float]] | None = None,
    size: int | Sequence[int] | None = None,
    keypoints: tuple[int, int] | None = None,
) -> Model:
    """Loads any model that jdl knows, as an NNX module in eval mode.

    It takes NHWC images. A model from an ONNX or a Caffe file returns a tuple of the file's outputs, in the file's own
    order and layout, or else the inputs of the file's NMS. Both formats need the "export" extra.

    Args:
        source: a published name, as in `fetch`; a run's folder; a Darknet cfg; a .onnx file; a Caffe .prototxt; a
            .safetensors file from `save` or from a run; or a PyTorch state dict of YOLOv8, YOLO11, YOLO26, SSD300 or
            SSDLite, as .safetensors or .npz.
        weights: a cfg's weights file, or a prototxt's caffemodel. Without one, they get fresh weights.
        family: how the outputs of an ONNX or a Caffe file become boxes, and which pixels it takes, if its metadata
            does not say. docs/onnx.md lists the families. Without one the network runs, but has no `detector_spec`.
        dialect: the fork of Darknet that a cfg is for. A run's folder and a .safetensors file record their own.
        names: of the classes, without an SSD's background, as a list or a file. By default those of a published
            model, of a run, or of a .safetensors or ONNX file. They become the model's `class_names`.
        mean: what is subtracted from pixels of 0 to 255, in place of the model's own: one number, or one for each
            channel in the model's order. A Caffe SSD has a `detector_spec` only if its pixels are given.
        std: what they are then divided by, in the same form. It is 1 over Caffe's `scale`.
        bgr: True if the model takes blue, green and red, and False if it takes RGB.
        resize: "stretch", or "area" to stretch by averaging; or "centred" or "top_left" for a letterbox.
        pad: the letterbox's grey, from 0 to 255.
        anchors: of raw YOLO maps, as (width, height) in pixels, from the finest map to the coarsest.
        size: the input's (height, width), for an ONNX or a Caffe network that takes any.
        keypoints: (points, values) of a pose network's state dict, if its shapes leave that open.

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
    if resize is not None:
        checks.choice("load", "resize", resize, tuple(RESIZES))
    sides: Any = None if size is None else checks.per_axis("load", "size", size, 2)
    pairs = () if anchors is None else anchor_pairs(anchors)
    user = UserConvention(family, mean, std, bgr, resize, pad, pairs, sides, keypoints)
    model = from_files(files_of(source, weights), dialect, names, user)
    if sides is not None and tuple(sides) != (model.model_info().input_shape or ())[:2]:
        raise JdlError(f"load: {source} has a size of its own; size is for an ONNX or a Caffe network that takes any")
    return model


def from_files(
    files: ModelFiles,
    dialect: str,
    names: Sequence[str] | PathLike | None = None,
    convention: UserConvention | None = None,
    *,
    partial: bool = False,
    seed: int = 0,
) -> Model:
    """Builds the model that these files hold. `partial` lets Darknet's weights end early."""
    user = convention or UserConvention()
    check_options(files, user)
    model: Model
    if files.format == "onnx":
        model = load_onnx(str(files.weights), user._replace(family=user.family or files.family))
    elif files.format == "caffe":
        model = load_caffe(str(files.cfg), None if files.weights is None else str(files.weights), user, seed)
    elif user.build:
        model = _with_pixels(built(user.build, str(files.weights)), user, files.weights)
    elif files.cfg is None:
        model = _with_pixels(from_tensors(str(files.weights), user.keypoints), user, files.weights)
    else:
        rngs = nnx.Rngs(seed)
        network = darknet.load(files.cfg, files.weights, dialect=files.dialect or dialect, partial=partial, rngs=rngs)
        model = _with_pixels(network, user, files.cfg)
    if (names := files.names if names is None else names) is not None:
        model.class_names = _class_names(model, names)
    return model


def _with_pixels(model: Any, user: UserConvention, source: PathLike | None) -> Model:
    """The model may be of the user's own architecture."""
    if user.has_pixels:
        if (spec := info_of(model).spec) is None:
            raise JdlError(f"{source}: has no detection head, so jdl has no use for a convention of pixels")
        model.detector_spec = dataclasses.replace(spec, **user.pixels(source, vars(spec), spec.input_shape[2]))
    return model


def _class_names(model: Model, names: Sequence[str] | PathLike) -> tuple[str, ...]:
    spec = info_of(model).spec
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
            tensors.save(_holder_of_weights(model), path)
        case ".cfg":
            darknet.save_cfg(model, path)
        case ".weights":
            darknet.save_weights(model, path)
        case ".onnx":
            from jdl.export import export_onnx

            export_onnx(model, path)
        case _:
            raise JdlError(f"{path}: its suffix names no format; use .safetensors, .cfg, .weights or .onnx")


def _holder_of_weights(model: Any) -> nnx.Module:
    """Refuses a callable whose weights the file would lack."""
    module = as_trainable_module(model, "save")
    if module is not model and not variables_of(module):
        raise JdlError(f"save: a {type(model).__name__} has no variables to write; pass the model that it runs")
    return module
