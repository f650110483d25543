"""Detection layers for JAX: `jdl.ops` are functions, `jdl.nn` modules, `jdl.darknet` reads Darknet's files."""

import importlib
from typing import TYPE_CHECKING, Any

from jdl._base.errors import CfgError, DataError, JdlError, JdlWarning, ShapeError, WeightsError

if TYPE_CHECKING:
    from jdl import darknet, data, demo, nn, ops, ssd, training
    from jdl._base.detector import DetectorSpec
    from jdl.comparison import Comparison, compare, save_dump
    from jdl.evaluation import Evaluation, evaluate
    from jdl.export import export_onnx
    from jdl.inference import Detections, Predictor, detect, draw, for_inference, preprocess
    from jdl.models import fetch, pretrained
    from jdl.training import train

__all__ = [
    "CfgError",
    "Comparison",
    "DataError",
    "Detections",
    "DetectorSpec",
    "Evaluation",
    "JdlError",
    "JdlWarning",
    "Predictor",
    "ShapeError",
    "WeightsError",
    "compare",
    "darknet",
    "data",
    "demo",
    "detect",
    "draw",
    "evaluate",
    "export_onnx",
    "fetch",
    "for_inference",
    "nn",
    "ops",
    "preprocess",
    "pretrained",
    "save_dump",
    "ssd",
    "train",
    "training",
]

# Imported on first use, so that `jdl.ops` needs no Flax and `jdl --help` no JAX.
_PACKAGES = ("darknet", "data", "demo", "nn", "ops", "ssd", "training")
_HOMES = {
    name: home
    for home, names in {
        "_base.detector": "DetectorSpec",
        "comparison": "Comparison compare save_dump",
        "evaluation": "Evaluation evaluate",
        "export": "export_onnx",
        "inference": "Detections Predictor detect draw for_inference preprocess",
        "models": "fetch pretrained",
        "training": "train",
    }.items()
    for name in names.split()
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"jdl.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jdl.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jdl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
