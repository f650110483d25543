"""An ONNX file's bytes, its tensors and its external data."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jdl._base.errors import JdlError, WeightsError, quoted
from jdl._base.extras import require
from jdl._base.files import describe_impostor, read_bytes, reading
from jdl._imported.graph import MAX_CONSTANT_VALUES, MAX_FILE_BYTES, MAX_NODES

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, TensorProto


def read_model(path: str) -> "ModelProto":
    """Returns the model with its external data inside."""
    onnx = require("onnx", "export")
    data = read_bytes(path, WeightsError, "an ONNX file", MAX_FILE_BYTES)
    if impostor := describe_impostor(data[:256]):
        raise WeightsError(f"{path}: this is not an ONNX model but {impostor}")
    if data[4:8] == b"TFL3":
        raise WeightsError(f"{path}: this is not an ONNX model but a TFLite model; use the model's ONNX export")
    try:
        model = onnx.ModelProto.FromString(data)
    except (require("google.protobuf.message", "export").DecodeError, UnicodeError):
        raise WeightsError(f"{path}: is not a whole ONNX file; it is cut short, damaged, or something else") from None
    if not model.graph.node or not model.graph.output or not model.opset_import:
        raise WeightsError(f"{path}: is not a whole ONNX model, as it lacks nodes, outputs or an opset")
    if len(model.graph.node) > MAX_NODES:
        raise JdlError(f"{path}: has {len(model.graph.node):,} nodes, and jdl's limit is {MAX_NODES:,}")
    tensors = list(_tensors(model.graph))
    if any(len(tensor.dims) > 32 or min(tensor.dims, default=0) < 0 for tensor in tensors):
        raise WeightsError(f"{path}: has a tensor with a negative length or over 32 axes")
    if sum(math.prod(tensor.dims) for tensor in tensors) > MAX_CONSTANT_VALUES:
        raise JdlError(f"{path}: its weights and constants are over the limit of {MAX_CONSTANT_VALUES:,} values")
    for tensor in tensors:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = _external_bytes(path, tensor)
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
    return model


def _tensors(graph: "GraphProto") -> Iterator["TensorProto"]:
    yield from graph.initializer
    yield from (each.t for node in graph.node for each in node.attribute if each.HasField("t"))


def _external_bytes(path: str, tensor: "TensorProto") -> bytes:
    where = f"{path}, tensor {tensor.name!r}"
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if not isinstance(location, str) or not location or "\0" in location:
        raise WeightsError(f"{where}: its external data has no usable location")
    # A cache may link both files into one store, so the folder that the model's own link leads to counts too.
    folders = [Path(os.path.realpath(Path(path).parent)), Path(os.path.realpath(path)).parent]
    target = Path(os.path.realpath(folders[0] / location))
    if Path(location).is_absolute() or not any(map(target.is_relative_to, folders)):
        raise WeightsError(f"{where}: its external data, {quoted(location)}, lies outside the model's folder")
    if not os.path.isfile(target):  # noqa: PTH113, as pathlib's raises for a name that is too long
        raise WeightsError(f"{where}: its external data is in {quoted(location)}, which is not a file beside the model")
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", target.stat().st_size - offset))
    except ValueError:
        raise WeightsError(f"{where}: the offset and the length of its external data must be integers") from None
    if min(offset, length) < 0 or offset + length > target.stat().st_size or length > 8 * math.prod(tensor.dims):
        raise WeightsError(f"{where}: {quoted(location)} is cut short, or does not belong to this model")
    with reading(target, WeightsError) as file:
        file.seek(offset)
        return file.read(length)


def array_of(path: str, tensor: "TensorProto") -> np.ndarray:
    """Floats of every width become float32, and integers narrower than a byte become int8."""
    try:
        array = require("onnx.numpy_helper", "export").to_array(tensor)
        if array.dtype.kind in "iub":
            return array
        if array.dtype.kind not in "fV":
            raise TypeError("jdl reads only real numbers")
        with np.errstate(all="ignore"):
            return array.astype(np.int8 if "int" in array.dtype.name else np.float32, copy=False)
    except (ValueError, TypeError, LookupError, AssertionError) as error:
        raise WeightsError(f"{path}, tensor {tensor.name!r}: cannot be read: {error}") from None
