"""Builds the model that a file of tensors holds: one that jdl saved, or a PyTorch state dict."""

from typing import Any

from flax import nnx

from jdl import ssd, yolo
from jdl._base.detector import require_spec
from jdl._base.errors import JdlError, WeightsError, some
from jdl._imported import interfaces as imported
from jdl._modules import tensors
from jdl._modules.model import Model
from jdl._modules.state_dicts import read_tensors
from jdl.darknet.interfaces import rebuilt
from jdl.ssd import state_dicts as ssd_state_dicts
from jdl.yolo import state_dicts as yolo_state_dicts

_KINDS = {kind.__name__: kind for kind in (ssd.SSD300, ssd.SSDLite, yolo.YOLOX, yolo.YOLOv8, yolo.YOLO11, yolo.YOLO26)}


def from_tensors(path: str, keypoints: tuple[int, int] | None = None) -> Model:
    """`keypoints` is for a pose network's state dict, whose shapes may not tell (4, 3) from (6, 2)."""
    if (facts := tensors.stored_facts(path)) is None:
        model = _from_state_dict(path, keypoints)
    else:
        model = _built(facts.architecture, path)
        tensors.fill(model, path, facts._replace(in_eval_mode=True))
    if keypoints and (facts is not None or require_spec("load", model).task != "pose"):
        raise JdlError(f"load: keypoints is for the state dict of a pose network, and {path} is not one")
    return model


def _built(architecture: object, path: str) -> Model:
    match architecture:
        case {"kind": "Darknet", "cfg": str(cfg), "dialect": str(dialect)}:
            return rebuilt(path, cfg, dialect)
        case {"kind": "Graph", "graph": dict(graph)}:
            return imported.rebuilt(path, graph)
        case {"kind": "Quantized", "model": inner}:
            from jdl.quantization import Quantized  # late, since it needs the data sets and evaluation

            return Quantized(_built(inner, path))
        case {"kind": str(kind), **options} if kind in _KINDS:
            return _abstract(kind, options, path)
    raise WeightsError(
        f"{path}: holds weights, but no architecture that this jdl can build. "
        "Build the model in Python, and fill it with jdl.training.restore. "
        "On the command line, add --build MODULE:FUNCTION"
    )


def _abstract(kind: str, options: dict[Any, Any], path: str) -> Model:
    """Builds the architecture with weights that are still to be filled."""
    try:
        return nnx.eval_shape(lambda: _KINDS[kind](**options, rngs=nnx.Rngs(0)))
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise WeightsError(f"{path}: its description of the model is damaged: {error}") from None


def _from_state_dict(path: str, keypoints: tuple[int, int] | None) -> Model:
    stored = read_tensors(path)
    model = ssd_state_dicts.from_state_dict(stored, path) or yolo_state_dicts.from_state_dict(stored, path, keypoints)
    if model is None:
        raise WeightsError(
            f"{path}: is not a state dict of YOLOv8, YOLO11, YOLO26, SSD300 or SSDLite; its names are "
            f"{some(list(stored)) or 'none'}. Build the model in Python, and fill it with jdl.load_state_dict"
        )
    return model
