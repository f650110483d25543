"""From a prototxt and a caffemodel to a model."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jdl._base import checks
from jdl._base.errors import JdlError, warn
from jdl._graph.onnx_builder import OnnxNode
from jdl._imported.convention import Convention, UnknownConventionError, own_thresholds
from jdl._imported.graph import Graph, Input, blaming
from jdl._imported.model import ImportedModel
from jdl._imported.opening import opened
from jdl._imported.options import UserConvention
from jdl._imported.simplifying import simplified
from jdl.caffe._blobs import Blobs
from jdl.caffe._files import read_caffemodel, read_prototxt
from jdl.caffe._layers import LAYERS, batch_norm
from jdl.caffe._translation import CaffeTranslation

_OPSET = 13
_NO_PIXELS = (
    "does not say how to prepare pixels. Give --mean, --std and --bgr or --rgb, as its authors' code has "
    "them (in Python, mean, std and bgr); the original SSDs take --mean 104,117,123 --bgr"
)


def load_caffe(prototxt: str, caffemodel: str | None, user: UserConvention, seed: int = 0) -> ImportedModel:
    net = read_prototxt(prototxt, LAYERS)
    graph = Graph(_OPSET, path=prototxt, input=_input(prototxt, net))
    heads = [layer.detection_output_param for layer in net.layer if layer.type == "DetectionOutput"]
    if len(heads) > 1:
        raise JdlError(f"{prototxt}: has {len(heads)} DetectionOutput layers, and jdl supports one")
    convention = _of_ssd(graph, heads[0], user) if heads else Convention(family=user.family, anchors=user.anchors)
    blobs = Blobs(caffemodel, [] if caffemodel is None else read_caffemodel(caffemodel), seed)
    graphs = []
    image = jax.ShapeDtypeStruct((1, *graph.input.shape), np.float32)
    jax.eval_shape(lambda x: graphs.append(_translated(CaffeTranslation(graph, blobs, x), list(net.layer))), image)
    blobs.check_unused()
    if misfit := graphs[0].convention.refusal:
        if user.has_pixels:
            raise JdlError(f"{prototxt}: {misfit}")
        warn(prototxt, misfit)
        convention = Convention(refusal=misfit)
    given = graph.input._replace(shape=(*user.size, graph.input.shape[2])) if user.size else graph.input
    graph = simplified(graphs[0].replace(convention=convention, input=given))
    return opened(ImportedModel, graph, user, is_settled=bool(heads))


def _of_ssd(graph: Graph, head: Any, user: UserConvention) -> Convention:
    if not user.has_pixels:
        return Convention(refusal=_NO_PIXELS)
    if user.bgr is None and graph.input.shape[2] == 3:
        raise UnknownConventionError(
            f"{graph.path}: does not say whether it takes BGR, as most Caffe models do, or RGB. "
            "Give --bgr or --rgb (in Python, bgr)"
        )
    return Convention(family="caffe_ssd", spec=own_thresholds(head.confidence_threshold, head.nms_param.nms_threshold))


def _input(path: str, net: Any) -> Input:
    layers = [layer for layer in net.layer if layer.type == "Input"]
    names = [*net.input, *(top for layer in layers for top in layer.top)]
    shapes = [
        list(each.dim) for each in (*net.input_shape, *(each for layer in layers for each in layer.input_param.shape))
    ]
    shapes += [list(net.input_dim)] if net.input_dim else []
    if len(names) != 1 or [*map(len, shapes)] != [4]:
        raise JdlError(f"{path}: must have one input with four axes, but it has {names} with the shapes {shapes}")
    _, channels, height, width = shapes[0]
    where = f"{path}: its input"
    checks.image_shape(where, checks.per_axis(where, "shape", (height, width, channels), 3))
    return Input(names[0], (height, width, channels), any_size=True)


def _translated(net: CaffeTranslation, layers: list[Any]) -> Graph:
    path = net.editor.graph.path
    unread: dict[str, None] = {}
    outputs: dict[str, str] = {}
    merged = None
    for index, layer in enumerate(layers):
        if index == merged:
            continue
        net.layer = layer
        with blaming(path, OnnxNode(layer.name, layer.type, (), (), {}), "layer"):
            bottoms = net.bottoms()
            try:
                inspect.signature(LAYERS[layer.type]).bind(net, *bottoms)
            except TypeError:
                raise JdlError(f"it cannot have {len(bottoms)} bottoms") from None
            tops = layer.top
            if _is_followed_by_its_scale(layers, index):
                merged = index + 1
                tops = layers[merged].top
                results: str | Sequence[str] = batch_norm(net, bottoms[0], layers[merged])
            else:
                results = LAYERS[layer.type](net, *bottoms)
            if layer.type == "DetectionOutput":
                outputs = dict(zip(layer.bottom[:3], bottoms, strict=False))
                continue
            results = [results] if isinstance(results, str) else results
            if len(results) != len(tops):
                raise JdlError(f"it needs {len(results)} tops, not {len(tops)}")
        net.tops |= zip(tops, results, strict=True)
        unread = {name: None for name in unread if name not in layer.bottom} | dict.fromkeys(tops)
    if not (outputs := outputs or {name: net.tops[name] for name in unread}):
        raise JdlError(f"{path}: has no outputs")
    return _with_outputs(net, outputs)


def _is_followed_by_its_scale(layers: Sequence[Any], index: int) -> bool:
    norm, *rest = layers[index : index + 2]
    if norm.type != "BatchNorm" or not rest or rest[0].type != "Scale" or list(rest[0].bottom) != list(norm.top)[:1]:
        return False
    is_private = rest[0].top == norm.top or not any(norm.top[0] in later.bottom for later in layers[index + 2 :])
    return is_private and (rest[0].scale_param.axis, rest[0].scale_param.num_axes, len(norm.top)) == (1, 1, 1)


def _with_outputs(net: CaffeTranslation, outputs: dict[str, str]) -> Graph:
    """Values are named after their layers, but an output takes the name of its top where that is free."""
    editor = net.editor
    taken = {editor.graph.input.name, *editor.constants, *(name for node in editor.nodes for name in node.outputs)}
    names = [value if top in taken else editor.add("Identity", value, output=top) for top, value in outputs.items()]
    return editor.finished(outputs=tuple(names), convention=Convention(refusal=net.misfit))
