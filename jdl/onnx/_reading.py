"""Turns a ModelProto into a graph whose nodes can run in order."""

import collections
import graphlib
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jdl._base.errors import JdlError, some
from jdl._base.extras import require
from jdl._graph.onnx_builder import TYPES, Names, OnnxNode
from jdl._imported.convention import Convention
from jdl._imported.family import BYTES
from jdl._imported.graph import Graph, Input
from jdl._imported.operators import CAFFE_ONLY, OPERATORS, attributes_of
from jdl.onnx._file import array_of

if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto, NodeProto, ValueInfoProto

MIN_OPSET = 7  # Older ones broadcast in another way.
DEFAULT_SIZE = (640, 640)  # for a file that takes any size and names none

_DOMAINS = ("", "ai.onnx")
_FLOATS = (10, 11, 16)  # ONNX's float16, double and bfloat16
_INTEGERS = {TYPES[name]: name for name in ("int32", "int64")}
_PIXELS = {TYPES["uint8"]: BYTES, TYPES["int8"]: BYTES | {"mean": 128 / 255}}  # for an input of integers
_WITH_OPTIONAL_OUTPUTS = ("BatchNormalization", "Dropout", "LayerNormalization", "MaxPool")
_CONSTANTS = {"value": None, "value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def graph_of(model: "ModelProto", path: str, size: Sequence[int] | None, convention: Convention) -> Graph:
    """`size` is the (height, width) for a file that takes any."""
    opset = next((each.version for each in model.opset_import if each.domain in _DOMAINS), 0)
    if opset < MIN_OPSET:
        raise JdlError(f"{path}: has opset {opset}, and jdl reads {MIN_OPSET} and later")
    constants = {_text(tensor.name): array_of(path, tensor) for tensor in model.graph.initializer}
    outputs = tuple(_text(each.name) for each in model.graph.output)
    read = {*outputs, *(_text(name) for node in model.graph.node for name in node.input)}
    tensors = {_text(each.name): each for each in model.graph.initializer}
    tensors |= {_text(name): each.t for node in model.graph.node for name in node.output for each in node.attribute}
    names = Names()
    nodes = []
    for proto in model.graph.node:
        node = _node(proto, path, names, read)
        if node.op.endswith("QuantizeLinear") and node.inputs[2:] and node.inputs[2] in tensors:
            # The zero point's type sets the range, and NumPy has no types of 4 bits.
            number = tensors[node.inputs[2]].data_type
            node = node._replace(attributes={**node.attributes, "output_dtype": number})
        if (
            node.op == "Constant"
            and len(node.attributes) == len(node.outputs) == 1
            and {*node.attributes} <= {*_CONSTANTS}
        ):
            constants[node.outputs[0]] = _constant(path, node)
        else:
            nodes.append(node)
    inputs = [each for each in model.graph.input if _text(each.name) not in constants]
    image = next((each for each in inputs if len(each.type.tensor_type.shape.dim) == 4), None)
    if image is None:
        raise JdlError(f"{path}: has no input with four axes, so it is not a model of images")
    given = {*constants, *(_text(each.name) for each in inputs)}
    ordered = _in_order(path, nodes, given, outputs)
    metadata = {_text(each.key): _text(each.value) for each in model.metadata_props}
    pixels = _input(path, image, size)
    sizes = {name: array for name, array in size_inputs(model, pixels).items() if name not in constants}
    if any(array.max() > 1 for array in sizes.values()):
        convention = convention.replace(original_size=max(pixels.shape[:2]))
    convention = convention.replace(spec={**_PIXELS.get(image.type.tensor_type.elem_type, {}), **convention.spec})
    constants |= sizes
    return Graph(opset, ordered, constants, outputs, metadata, path=path, input=pixels, convention=convention).pruned()


def size_inputs(model: "ModelProto", image: Input) -> dict[str, np.ndarray]:
    """Fixes the inputs with which a file scales its boxes to the original image, since jdl does that itself.

    Exporters differ in whether the width or the height comes first, so both are the input's longer side.
    """
    arrays = {}
    for each in model.graph.input:
        name, tensor = _text(each.name), each.type.tensor_type
        is_pair = [length.dim_value for length in tensor.shape.dim][1:] == [2]
        if is_pair and (word := re.search("scale|size|shape", name.lower())):
            value = 1 if word[0] == "scale" else max(image.shape[:2])
            arrays[name] = np.full((image.batch or 1, 2), value, _INTEGERS.get(tensor.elem_type, "float32"))
    return arrays


def _text(value: str | bytes) -> str:
    """Protobuf returns bytes for a string that is not UTF-8."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _node(proto: "NodeProto", path: str, names: Names, read: set[str]) -> OnnxNode:
    op = _text(proto.op_type) if proto.domain in _DOMAINS else f"{_text(proto.domain)}.{_text(proto.op_type)}"
    inputs = [*map(_text, proto.input)]
    outputs = [*map(_text, proto.output)]
    name = names.new(_text(proto.name) or "".join(outputs[:1]) or op)
    while inputs and not inputs[-1]:
        inputs.pop()
    while op in _WITH_OPTIONAL_OUTPUTS and len(outputs) > 1 and (not outputs[-1] or outputs[-1] not in read):
        outputs.pop()
    if not outputs or not all(outputs):
        raise JdlError(f"{path}, node {name!r} ({op}): has an output without a name, or none")
    attributes = {_text(each.name): _attribute(path, each) for each in proto.attribute}
    if op == "Cast" and isinstance(attributes.get("to"), int) and attributes["to"] in _FLOATS:
        attributes["to"] = 1
    return OnnxNode(name, op, tuple(inputs), tuple(outputs), attributes)


def _attribute(path: str, proto: "AttributeProto") -> Any:
    """None for a subgraph, and for the other kinds that no supported operator has."""
    match require("onnx", "export").AttributeProto.AttributeType.Name(proto.type):
        case "FLOAT":
            return proto.f
        case "INT":
            return proto.i
        case "STRING":
            return _text(proto.s)
        case "FLOATS":
            return list(proto.floats)
        case "INTS":
            return list(proto.ints)
        case "TENSOR":
            return array_of(path, proto.t)
    return None


def _constant(path: str, node: OnnxNode) -> np.ndarray:
    [(key, value)] = node.attributes.items()
    if value is None or isinstance(value, str):
        raise JdlError(f"{path}, node {node.name!r} (Constant): holds no numbers")
    return np.asarray(value, _CONSTANTS[key])


def _in_order(path: str, nodes: Sequence[OnnxNode], given: set[str], outputs: Sequence[str]) -> tuple[OnnxNode, ...]:
    """Keeps the file's order if the nodes can run in it, as the standard asks."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in node.outputs:
            if name in given or name in makers:
                raise JdlError(f"{path}, node {node.name!r} ({node.op}): makes {name!r}, which exists already")
            makers[name] = index
    for node in nodes:
        if lacking := [name for name in node.inputs if name and name not in makers and name not in given]:
            raise JdlError(f"{path}, node {node.name!r} ({node.op}): reads {lacking[0]!r}, which nothing makes")
    if lacking := [name for name in outputs if name not in makers and name not in given]:
        raise JdlError(f"{path}: nothing makes its output {lacking[0]!r}")
    sources = {index: [makers[name] for name in node.inputs if name in makers] for index, node in enumerate(nodes)}
    if all(source < index for index in sources for source in sources[index]):
        return tuple(nodes)
    try:
        return tuple(nodes[index] for index in graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        cycle = [repr(nodes[index].name) for index in error.args[1][1:]]
        raise JdlError(f"{path}: its graph has a cycle, through the nodes {some(cycle, 5)}") from None


def _input(path: str, image: "ValueInfoProto", size: Sequence[int] | None) -> Input:
    batch, *lengths = (max(each.dim_value, 0) or None for each in image.type.tensor_type.shape.dim)
    channels_last = lengths[2] in (1, 3, 4) and lengths[0] not in (1, 3, 4)
    channels, height, width = (lengths[2], *lengths[:2]) if channels_last else lengths
    if batch is not None and batch > 256:
        raise JdlError(f"{path}: is made for batches of {batch:,}, and jdl's limit is 256")
    usual = size or DEFAULT_SIZE
    shape = height or usual[0], width or usual[1], channels or 3
    return Input(_text(image.name), shape, batch, None in (height, width), channels_last)


def check_supported(graph: Graph) -> None:
    """Names each operator and attribute that jdl lacks once, in one error."""
    lacking = collections.Counter[str]()
    for node in graph.nodes:
        if node.op not in OPERATORS or node.op in CAFFE_ONLY:
            lacking[node.op] += 1
        elif unknown := _unknown_attributes(node.op, node.attributes):
            lacking[f"{node.op} with {', '.join(unknown)}"] += 1
    if lacking:
        if any(op.startswith("com.microsoft") for op in lacking):
            advice = "use the file from before ONNX Runtime optimised it"
        else:
            advice = "use an export of the network alone, with a fixed size and simplified"
        listed = some([f"{op[:60]} ({count:,})" for op, count in lacking.most_common()], 12)
        raise JdlError(f"{graph.path}: {advice}. It has operators that jdl does not support: {listed}")
    known = {"", graph.input.name, *graph.constants, *graph.makers}
    if others := sorted({*graph.outputs, *(name for node in graph.nodes for name in node.inputs)} - known):
        raise JdlError(f"{graph.path}: needs the input {some([*map(repr, others)])}, and jdl gives only the image")


def _unknown_attributes(op: str, attributes: Mapping[str, Any]) -> list[str]:
    known = attributes_of(op)
    values = {"mode": ("cubic",), "coordinate_transformation_mode": ("tf_crop_and_resize",)} if op == "Resize" else {}
    refused = [
        f"{key}={each}" for key, each in attributes.items() if isinstance(each, str) and each in values.get(key, ())
    ]
    return [key for key, value in attributes.items() if key not in known or value is None] + refused
