"""Parses a prototxt and a caffemodel."""

import collections
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jdl._base.errors import JdlError, WeightsError, some
from jdl._base.extras import require
from jdl._base.files import describe_impostor, read_bytes, read_text
from jdl._imported.graph import MAX_FILE_BYTES, MAX_NODES
from jdl.caffe._schema import label_of, message_class


class StoredLayer(NamedTuple):
    name: str
    bottoms: Sequence[str]
    tops: Sequence[str]
    blobs: list[np.ndarray]


def read_prototxt(path: str, types: Collection[str]) -> Any:
    """Returns the net with only the layers of its test phase, which must all have one of these types."""
    text = read_text(path, JdlError, "a prototxt")
    # A layer that jdl lacks has fields that it lacks, and the layer is the better thing to name.
    net = _parsed(path, text, allow_unknown_field=True)
    if net.layers:
        raise JdlError(f"{path}: has the `layers` of Caffe before 2015; convert it with upgrade_net_proto_text")
    if len(net.layer) > MAX_NODES:
        raise JdlError(f"{path}: has {len(net.layer):,} layers, and jdl's limit is {MAX_NODES:,}")
    lacking = collections.defaultdict(list)
    for layer in net.layer:
        if layer.type not in types and _is_tested(layer, net.state):
            lacking[layer.type or "no type"].append(repr(layer.name))
    if lacking:
        listed = "; ".join(
            f"{kind} (layer{'s' * (len(names) > 1)} {some(names, 20)})" for kind, names in lacking.items()
        )
        is_for_training = any(kind.endswith(("Data", "Loss")) for kind in lacking)
        advice = "It is for training; use the deploy prototxt" if is_for_training else "docs/onnx.md lists its layers"
        raise JdlError(f"{path}: has layers that jdl does not support: {listed}. {advice}")
    net = _parsed(path, text, allow_unknown_field=False)
    for index in reversed(range(len(net.layer))):
        if not _is_tested(net.layer[index], net.state):
            del net.layer[index]
    if all(layer.type == "Input" for layer in net.layer):
        raise JdlError(f"{path}: has no layers, so it is not a network's prototxt")
    return net


def _parsed(path: str, text: str, allow_unknown_field: bool) -> Any:
    text_format = require("google.protobuf.text_format", "export")
    try:
        return text_format.Parse(text, message_class("Net")(), allow_unknown_field=allow_unknown_field)
    except text_format.ParseError as error:
        place = f"{path}, line {error.GetLine()}" if error.GetLine() else path
        cause = str(error).partition(" : ")[2] or str(error)
        raise JdlError(
            f"{place}: is not a prototxt that jdl can read: {cause if len(cause) < 200 else '...' + cause[-200:]}"
        ) from None
    except RecursionError:
        raise JdlError(f"{path}: is nested too deeply to be a prototxt") from None
    except (ValueError, OverflowError) as error:
        raise JdlError(f"{path}: is not a prototxt that jdl can read: {error}") from None


def _is_tested(layer: Any, state: Any) -> bool:
    """Applies the layer's rules to the test phase, with the level and the stages of the net's `state`."""
    stages = set(state.stage)

    def holds(rule: Any) -> bool:
        return (
            (not rule.HasField("phase") or label_of(rule, "phase") == "TEST")
            and (not rule.HasField("min_level") or rule.min_level <= state.level)
            and (not rule.HasField("max_level") or state.level <= rule.max_level)
            and stages.issuperset(rule.stage)
            and stages.isdisjoint(rule.not_stage)
        )

    return any(map(holds, layer.include)) if layer.include else not any(map(holds, layer.exclude))


def read_caffemodel(path: str) -> list[StoredLayer]:
    data = read_bytes(path, WeightsError, "a caffemodel", MAX_FILE_BYTES)
    if impostor := describe_impostor(data[:256]):
        raise WeightsError(f"{path}: this is not a caffemodel but {impostor}")
    try:
        net = message_class("Weights").FromString(data)
    except (require("google.protobuf.message", "export").DecodeError, UnicodeError):
        raise WeightsError(f"{path}: is not a whole caffemodel; it is cut short, damaged, or something else") from None
    layers = [layer for layer in (*net.layer, *net.layers) if layer.blobs]
    if not layers:
        raise WeightsError(f"{path}: holds no weights, so it is not a caffemodel")
    if repeated := [
        repr(name) for name, count in collections.Counter(each.name for each in layers).items() if count > 1
    ]:
        raise WeightsError(f"{path}: has weights for several layers named {some(repeated)}")
    return [
        StoredLayer(
            each.name, each.bottom, each.top, [_array(f"{path}, layer {each.name!r}", blob) for blob in each.blobs]
        )
        for each in (*net.layer, *net.layers)
    ]


def _array(where: str, blob: Any) -> np.ndarray:
    old = (blob.num, blob.channels, blob.height, blob.width)
    shape = old if any(old) else tuple(blob.shape.dim)
    data = b"".join(blob.double_data or blob.data)
    dtype = np.dtype("<f8" if blob.double_data else "<f4")
    if len(shape) > 32 or min(shape, default=1) < 1 or len(data) != math.prod(shape) * dtype.itemsize:
        raise WeightsError(f"{where}: has a blob of shape {list(shape[:32])} with {len(data):,} bytes")
    with np.errstate(all="ignore"):
        array = np.frombuffer(data, dtype).reshape(shape).astype(np.float32, copy=False)
    if not np.isfinite(array).all():
        raise WeightsError(f"{where}: holds NaN or infinity")
    return array
