"""The one writer of ONNX files, and jdl's entry in their metadata."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jdl._base.detector import METADATA_VERSION
from jdl._base.errors import JdlError
from jdl._base.extras import require
from jdl._base.files import PathLike, reading
from jdl._base.formats import foreign_format
from jdl._graph.onnx_builder import OnnxGraph

if TYPE_CHECKING:
    from onnx import GraphProto, ValueInfoProto

METADATA_KEY = "jdl"
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf holds 2 GiB in all


def own_metadata(outputs: str, facts: Mapping[str, object], names: Sequence[str] | None) -> dict[str, str]:
    """`facts` say how to prepare images and to read the outputs, so that the file opens again as a detector."""
    entry = {"version": METADATA_VERSION, "outputs": outputs, **facts}
    return {METADATA_KEY: json.dumps(entry | ({"names": [*map(str, names)]} if names else {}))}


def check_destination(path: PathLike) -> None:
    if name := foreign_format(path):
        raise JdlError(f"{path}: jdl does not write the {name} format; export a .onnx file, and convert that")
    if not os.path.isfile(path):  # noqa: PTH113, as pathlib's raises for a name that is too long
        return
    # Protobuf writes fields in order, so a file begins with its one-byte IR version and its producer.
    mark = require("onnx", "export").ModelProto(ir_version=1, producer_name="jdl").SerializeToString()
    with reading(path, JdlError) as file:
        start = file.read(len(mark))
    if start and start[2:] != mark[2:]:
        raise JdlError(f"{path}: is there already, and is not an ONNX file that jdl wrote; choose another name")


def serialize(graph: OnnxGraph) -> bytes:
    helper = require("onnx", "export").helper
    if (size := sum(array.nbytes for array in graph.constants.values())) > _MAX_WEIGHT_BYTES:
        raise JdlError(f"the weights take {size:,} bytes, and one ONNX file holds 2 GiB")
    opsets = [helper.make_opsetid("", graph.opset)]
    model = helper.make_model_gen_version(_proto(graph), producer_name="jdl", opset_imports=opsets)
    helper.set_model_props(model, dict(graph.metadata))
    return model.SerializeToString()


def _proto(graph: OnnxGraph) -> "GraphProto":
    onnx = require("onnx", "export")
    helper, from_array = onnx.helper, onnx.numpy_helper.from_array

    def described(name: str) -> "ValueInfoProto":
        if (port := graph.ports.get(name)) is None:
            return onnx.ValueInfoProto(name=name)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)), port.shape)

    def attribute(value: object) -> object:
        if isinstance(value, OnnxGraph):
            return _proto(value)
        return from_array(value) if isinstance(value, np.ndarray) else value

    nodes = [
        helper.make_node(op, inputs, outputs, name, **{key: attribute(each) for key, each in attributes.items()})
        for name, op, inputs, outputs, attributes in graph.nodes
    ]
    constants = [from_array(array, name) for name, array in graph.constants.items()]
    return helper.make_graph(nodes, "jdl", [*map(described, graph.inputs)], [*map(described, graph.outputs)], constants)
