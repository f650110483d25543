"""Recognises and loads the state dicts of YOLOv8, YOLO11 and YOLO26."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from flax import nnx

from jdl import nn
from jdl._base.errors import WeightsError
from jdl._modules.state_dicts import Tensors, fill, without_prefix
from jdl.yolo import _yolo11, _yolov8
from jdl.yolo._network import SCALES, NumberedYolo

# The state dicts' name for each part of a block.
_PARTS: dict[type, dict[str, str]] = {
    nn.Bottleneck: {"reduce": "cv1", "expand": "cv2"},
    nn.C2f: {"enter": "cv1", "join": "cv2", "blocks": "m"},
    nn.C3: {"enter": "cv1", "bypass": "cv2", "join": "cv3", "blocks": "m"},
    nn.SPPF: {"reduce": "cv1", "join": "cv2"},
    nn.SeparableConv: {"depthwise": "0", "pointwise": "1"},
    nn.AttentionBlock: {
        "qkv": "attn.qkv",
        "position": "attn.pe",
        "project": "attn.proj",
        "expand": "ffn.0",
        "contract": "ffn.1",
    },
}


def from_state_dict(stored: Tensors, where: object) -> NumberedYolo | None:
    """Returns None if the tensors are not those of a YOLO that jdl has."""
    tensors = without_prefix(stored, "2.m.0.cv1.conv.weight") or {}
    number = 22 if "22.cv3.0.2.weight" in tensors else 23
    last = tensors.get(f"{number}.cv3.0.2.weight", tensors.get("23.one2one_cv3.0.2.weight"))
    if last is None or last.ndim != 4 or "0.conv.weight" not in tensors:
        return None
    if "0.bn.weight" not in tensors:
        raise WeightsError(
            f"{where}: its batch norm has been fused into its convolutions; save the state dict before that"
        )
    is_yolo26 = "23.one2one_cv3.0.2.weight" in tensors
    kind = _yolov8.YOLOv8 if number == 22 else _yolo11.YOLO26 if is_yolo26 else _yolo11.YOLO11
    scales, repeats = (SCALES["YOLOv8"], 3) if number == 22 else (SCALES["YOLO11"], 2)
    size = len(tensors["0.conv.weight"]), len({name.split(".")[2] for name in tensors if name.startswith("2.m.")})
    scale = next((name for name, each in scales.items() if (*each.features(64), each.repeats(repeats)) == size), None)
    if scale is None:
        raise WeightsError(
            f"{where}: has the names of {kind.__name__}, but none of its scales has a stem of {size[0]} channels and "
            f"{size[1]} inner blocks. Build the model from jdl.nn, and fill it with jdl.load_state_dict"
        )
    options: dict[str, Any] = {"scale": scale, "class_features": last.shape[1]}
    model = nnx.eval_shape(lambda: kind(len(last), rngs=nnx.Rngs(0), **options))

    names: dict[str, str | None] = {**original_names(model)}
    # This convolution takes the mean bin. jdl computes that, so the tensor may only hold the bins' numbers.
    if np.array_equal(np.ravel(tensors.get(f"{number}.dfl.conv.weight", [])), np.arange(16)):
        names[f"{number}.dfl"] = None
    fill(model, tensors, names, f"{where}, read as {kind.__name__}{scale}")
    return model


def original_names(model: NumberedYolo) -> dict[str, str]:
    """Maps the path of each convolution and batch norm in a state dict to its path in the model."""
    modules = {".".join(map(str, path)): node for path, node in nnx.iter_graph(model)}
    parts = {alias.removeprefix("layer_"): path for alias, path in model.layer_aliases.items()}
    number = max(map(int, parts)) + 1
    heads = {"one2one_": "head", "": "one_to_many_head"} if isinstance(model, _yolo11.YOLO26) else {"": "head"}
    for prefix, head in heads.items():
        parts |= {f"{number}.{prefix}cv2": f"{head}.box_layers", f"{number}.{prefix}cv3": f"{head}.class_layers"}
    return dict(pair for theirs, ours in parts.items() for pair in _names(theirs, ours, modules[ours]))


def _names(theirs: str, ours: str, module: nnx.Module) -> Iterator[tuple[str, str]]:
    if isinstance(module, nn.ConvBlock):
        yield from ((f"{theirs}.conv", ours), (f"{theirs}.bn", f"{ours}.norm")) if module.norm else [(theirs, ours)]
    elif isinstance(module, nnx.Sequential):
        yield from _names(theirs, f"{ours}.layers", module.layers)
    elif isinstance(module, nnx.List):
        for index, each in enumerate(module):
            yield from _names(f"{theirs}.{index}", f"{ours}.{index}", each)
    else:
        for part, name in _PARTS[type(module)].items():
            yield from _names(f"{theirs}.{name}", f"{ours}.{part}", getattr(module, part))
