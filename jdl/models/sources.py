"""Tells what kind of model a name or a path stands for, and which files hold it."""

import os
from pathlib import Path
from typing import NamedTuple

from jdl._base.errors import JdlError, closest
from jdl._base.files import PathLike, read_json
from jdl._base.formats import foreign_format
from jdl._imported.options import UserConvention
from jdl.models.catalogue import FAMILY_OF, NAMES
from jdl.models.fetching import fetch

_TENSOR_SUFFIXES = (".safetensors", ".npz", ".pt", ".pth")  # the last two get the advice on converting them
_WHOLE_SUFFIXES = (".onnx", *_TENSOR_SUFFIXES)
CAFFE_SUFFIXES = (".prototxt", ".prototext")
WEIGHTS_SUFFIXES = (".weights", ".caffemodel")


class ModelFiles(NamedTuple):
    """A Darknet model has a `cfg`, and a Caffe model has its prototxt there. Any other has only `weights`."""

    cfg: PathLike | None
    weights: PathLike | None
    names: Path | None = None
    dialect: str | None = None  # if a run recorded it
    family: str | None = None  # of a published ONNX file

    @property
    def format(self) -> str:
        """One of "darknet", "caffe", "onnx" and "tensors"."""
        if self.cfg is None:
            return "onnx" if _suffix(self.weights) == ".onnx" else "tensors"
        return "caffe" if _suffix(self.cfg) in CAFFE_SUFFIXES or _suffix(self.weights) == ".caffemodel" else "darknet"


def check_options(files: ModelFiles, user: UserConvention) -> None:
    """Raises for anything that these files have no use for."""
    source = files.cfg or files.weights
    if user.family not in (None, files.family) and (files.format not in ("onnx", "caffe") or files.family):
        raise JdlError(f"load: {source} needs no family, as its format says how its outputs become boxes")
    if user.anchors and files.format not in ("onnx", "caffe"):
        raise JdlError(f"load: anchors are for the raw maps of an ONNX or a Caffe file, and {source} is neither")
    if user.build and files.format != "tensors":
        raise JdlError(f"--build is for a run or a .safetensors file, and {source} is neither")
    if user.keypoints and files.format != "tensors":
        raise JdlError(f"load: keypoints is for the state dict of a pose network, and {source} is not one")


def _suffix(path: PathLike | None) -> str:
    return Path(path or "").suffix.lower()


def is_name(source: PathLike) -> bool:
    """Tells whether this is a published model's name. A near miss counts, so that it gets a suggestion."""
    if not isinstance(source, str) or source.endswith((".cfg", ".caffemodel", *CAFFE_SUFFIXES, *_WHOLE_SUFFIXES)):
        return False
    if _is_file(source):
        return False
    return source in NAMES or (not _is_folder(source) and closest(source, NAMES) is not None)


def holds_weights(source: PathLike) -> bool:
    """Tells whether the source includes its weights. A cfg does not."""
    return is_name(source) or _is_folder(source) or _suffix(source) in _WHOLE_SUFFIXES or bool(foreign_format(source))


def files_of(source: PathLike, weights: PathLike | None = None) -> ModelFiles:
    """Returns the source's files, and downloads them if it is a published name."""
    if name := foreign_format(source):
        raise JdlError(f"{source}: jdl does not read the {name} format; use the model's ONNX export")
    if _suffix(source) == ".caffemodel":
        raise JdlError(f"{source}: holds only weights; give the path of its prototxt first")
    if weights is not None and holds_weights(source):
        raise JdlError(f"{source} has weights of its own; to use {weights}, give the path of its cfg first")
    if is_name(source):
        return published(str(source))
    if _is_folder(source):
        return _of_run(Path(source))
    cfg, weights = (None, source) if holds_weights(source) else (source, weights)
    return ModelFiles(cfg, weights, None if weights is None else _names_beside(Path(weights)))


def published(name: str) -> ModelFiles:
    *files, names = fetch(name)
    return (
        ModelFiles(None, files[0], names, family=FAMILY_OF[name])
        if name in FAMILY_OF
        else ModelFiles(files[0], files[1], names)
    )


def _of_run(folder: Path) -> ModelFiles:
    tensors = folder / "best.safetensors"
    weights = folder / "best.weights"
    if tensors.exists() == weights.exists():
        finding = (
            "both best.weights and best.safetensors; name one"
            if weights.exists()
            else "no best.weights or best.safetensors"
        )
        raise JdlError(f"{folder}: is taken for the folder of a run, but it has {finding}")
    if tensors.exists():
        return ModelFiles(None, tensors, _names_beside(tensors))
    metrics = (
        read_json(folder / "metrics.json", JdlError, "a run's metrics", 1 << 30)
        if _is_file(folder / "metrics.json")
        else {}
    )
    dialect = metrics.get("dialect") if isinstance(metrics, dict) else None
    return ModelFiles(folder / "best.cfg", weights, _names_beside(weights), dialect)


def _names_beside(weights: Path) -> Path | None:
    """The class names that `jdl train` wrote beside these weights, if it did."""
    names = weights.parent / "names.txt"
    return names if weights.stem in ("best", "last") and _is_file(names) else None


# Unlike pathlib's, these never raise for a path that is too long or out of reach.
_is_file = os.path.isfile
_is_folder = os.path.isdir
