"""Recognises and loads the state dicts of YOLOv8, YOLO11 and YOLO26."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from flax import nnx

from jdl import nn
from jdl._base.errors import JdlError, WeightsError
from jdl._modules.building import keypoint_shape
from jdl._modules.state_dicts import Tensors, by_path, fill, original_names, prefix_of, without_prefix
from jdl.yolo._network import NumberedYolo, repeats
from jdl.yolo._yolo11 import YOLO11, YOLO26
from jdl.yolo._yolov8 import YOLOv8

_FIRST_BLOCK = "2.m.0.cv1.conv.weight"
# Only YOLO26's own losses for masks and keypoints read these.
_FOR_TRAINING = ("proto.semseg", "cv4_sigma", "one2one_cv4_sigma", "flow_model")
# The state dicts' name for each part of a block.
_PARTS: dict[type, dict[str, str]] = {
    nn.Bottleneck: {"reduce": "cv1", "expand": "cv2"},
    nn.C2f: {"enter": "cv1", "join": "cv2", "blocks": "m"},
    nn.C3: {"enter": "cv1", "bypass": "cv2", "join": "cv3", "blocks": "m"},
    nn.SPPF: {"reduce": "cv1", "join": "cv2"},
    nn.SeparableConv: {"depthwise": "0", "pointwise": "1"},
    nn.Prototypes: {
        "refine": "feat_refine",
        "fuse": "feat_fuse",
        "enter": "cv1",
        "upsample": "upsample",
        "smooth": "cv2",
        "project": "cv3",
    },
    nn.AttentionBlock: {
        "qkv": "attn.qkv",
        "position": "attn.pe",
        "project": "attn.proj",
        "expand": "ffn.0",
        "contract": "ffn.1",
    },
}


def from_state_dict(stored: Tensors, where: object, keypoints: tuple[int, int] | None = None) -> NumberedYolo | None:
    """Returns None if the tensors are not those of a YOLO that jdl has."""
    tensors = without_prefix(stored, _FIRST_BLOCK) or {}
    kind = YOLOv8 if "22.cv3.0.2.weight" in tensors else YOLO26 if "23.one2one_cv3.0.2.weight" in tensors else YOLO11
    head = f"{kind.head_number}.{'one2one_' * kind.one_to_one}"
    last = tensors.get(f"{head}cv3.0.2.weight")
    downsamples = [tensors.get(f"{layer}.conv.weight", np.empty(0)) for layer in (0, 1, 3, 5, 7)]
    if last is None or any(each.ndim != 4 for each in (last, *downsamples)):
        return None
    if "0.bn.weight" not in tensors:
        raise WeightsError(
            f"{where}: its batch norm has been fused into its convolutions; save the state dict before that"
        )
    options = _scale(kind, tensors, tuple(map(len, downsamples))) | _task(tensors, head, keypoints, where)
    where = f"{where}, read as {kind.__name__}{options['scale']}"
    try:
        model = nnx.eval_shape(lambda: kind(len(last), class_features=last.shape[1], rngs=nnx.Rngs(0), **options))
    except JdlError as error:
        raise WeightsError(f"{where}: {error}") from None
    fill(model, tensors, original_names(model, tensors), where)
    return model


def _scale(kind: type[NumberedYolo], tensors: Tensors, features: tuple[int, ...]) -> dict[str, Any]:
    """Returns the published scale that the tensors have, or else the nearest one with their own channels and depth."""
    blocks = [len({name.split(".")[2] for name in tensors if name.startswith(f"{layer}.m.")}) for layer in (2, 4)]
    counts = (3, 6) if kind is YOLOv8 else (2, 2)
    has_c3k = "2.m.0.cv3.conv.weight" in tensors
    for name, scale in kind.scales.items():
        fits = scale.features == features and [repeats(count, scale.depth) for count in counts] == blocks
        if fits and (kind is YOLOv8 or has_c3k == (name in "mlx")):
            return {"scale": name}
    return {"scale": "m" if has_c3k else "n", "features": features, "depth": sum(blocks) / sum(counts)}


def _task(tensors: Tensors, head: str, keypoints: tuple[int, int] | None, where: object) -> dict[str, Any]:
    last = tensors.get(f"{head}cv4_kpts.0.weight", tensors.get(f"{head}cv4.0.2.weight"))
    if last is None or last.ndim != 4:
        return {}
    values, features = last.shape[:2]
    if f"{head[:2]}.proto.cv1.conv.weight" in tensors:
        return {"task": "segment", "task_features": features}
    if values == 1:
        return {"task": "obb", "task_features": features}
    shapes = [(values // each, each) for each in (3, 2) if values % each == 0]
    if (sigmas := tensors.get(f"{head}cv4_sigma.0.weight")) is not None:  # two for each point
        shapes = [shape for shape in shapes if sigmas.shape[:1] == (2 * shape[0],)]
    if not shapes:
        raise WeightsError(f"{where}: its head has {values} further values a cell, which are no masks, points or angle")
    if keypoints is None and len(shapes) == 1:
        keypoints = shapes[0]
    if keypoints is None or keypoint_shape("load", keypoints) not in shapes:
        choices = " or ".join(f"--keypoints {points}x{each}" for points, each in shapes)
        raise WeightsError(
            f"{where}: has {values} values a cell for keypoints{f', and not {keypoints}' * bool(keypoints)}. "
            f"Give its points and the values of each as {choices} (in Python, jdl.load's keypoints={shapes[0]})"
        )
    return {"task": "pose", "keypoints": tuple(keypoints), "task_features": features}


@original_names.register
def _ultralytics_names(model: NumberedYolo, tensors: Tensors) -> Mapping[str, str | None]:
    if (prefix := prefix_of(tensors, _FIRST_BLOCK)) is None:
        return {}
    head = prefix + str(model.head_number)
    names: dict[str, str | None] = {prefix + theirs: ours for theirs, ours in layer_names(model).items()}
    # This convolution takes the mean bin. jdl computes that, so the tensor may only hold the bins' numbers.
    if np.array_equal(np.ravel(tensors.get(f"{head}.dfl.conv.weight", [])), np.arange(16)):
        names[f"{head}.dfl"] = None
    if isinstance(model, YOLO26):
        names |= {f"{head}.{name}": None for name in _FOR_TRAINING}
        for theirs, ours in _heads(model).items():
            names[f"{head}.{theirs}cv4_kpts.*"] = f"{ours}.task_head.layers.*.layers.2"
    return names


def _heads(model: NumberedYolo) -> dict[str, str]:
    return {"one2one_": "head", "": "one_to_many_head"} if isinstance(model, YOLO26) else {"": "head"}


def layer_names(model: NumberedYolo) -> dict[str, str]:
    """Maps the path of each convolution and batch norm in a state dict to its path in the model."""
    modules = by_path(model, nnx.Module)
    parts = [(alias.removeprefix("layer_"), path) for alias, path in model.layer_aliases.items()]
    for prefix, head in _heads(model).items():
        branches = {"cv2": "box_layers", "cv3": "class_layers", "cv4": "task_head.layers"}
        parts += [(f"{model.head_number}.{prefix}{theirs}", f"{head}.{ours}") for theirs, ours in branches.items()]
        parts.append((f"{model.head_number}.proto", f"{head}.task_head.prototypes"))
    return dict(pair for theirs, ours in parts for pair in _names(theirs, ours, modules.get(ours)))


def _names(theirs: str, ours: str, module: object) -> Iterator[tuple[str, str]]:
    if isinstance(module, nn.ConvBlock) and module.norm is not None:
        yield from ((f"{theirs}.conv", ours), (f"{theirs}.bn", f"{ours}.norm"))
    elif isinstance(module, nn.ConvBlock | nn.ConvTranspose):
        yield theirs, ours
    elif isinstance(module, nnx.Sequential):
        yield from _names(theirs, f"{ours}.layers", module.layers)
    elif isinstance(module, nnx.List):
        for index, each in enumerate(module):
            yield from _names(f"{theirs}.{index}", f"{ours}.{index}", each)
    else:
        for part, name in _PARTS.get(type(module), {}).items():
            yield from _names(f"{theirs}.{name}", f"{ours}.{part}", vars(module)[part])
