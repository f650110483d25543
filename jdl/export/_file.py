"""Serialises a graph as the bytes of an ONNX file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jdl._base.errors import JdlError
from jdl._base.extras import require
from jdl._graph.onnx_graph import INPUT, Graph, channels_first
from jdl._graph.plan import Value, permuted

OPSET = 13  # old enough for every runtime in use
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf holds 2 GiB in all


def serialize(graph: Graph, x: Value, outputs: Mapping[str, Value], metadata: Mapping[str, str]) -> bytes:
    """Returns the file's bytes. Outputs with four axes are NCHW."""
    onnx = require("onnx", "export")
    helper = onnx.helper
    names = {}
    for name, value in outputs.items():
        inner = graph.get(value, channels_first(value))
        is_taken = inner in names or inner == INPUT or inner in graph.constants
        names[graph.add("Identity", inner) if is_taken else inner] = name

    needed = set(names)
    nodes = []
    for kind, inputs, written, attributes in reversed(graph.operators):
        if needed.intersection(written):
            needed.update(inputs)
            renamed = ([names.get(each, each) for each in group] for group in (inputs, written))
            nodes.append(helper.make_node(kind, *renamed, written[0], **attributes))
    constants = {name: array for name, array in graph.constants.items() if name in needed}
    if (size := sum(array.nbytes for array in constants.values())) > _MAX_WEIGHT_BYTES:
        raise JdlError(f"export_onnx: the weights take {size:,} bytes, and one ONNX file holds 2 GiB")

    def described(name: str, value: Value) -> Any:
        shape = permuted(value.shape, channels_first(value))
        lengths = [graph.label(length) for length in shape]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)), lengths)

    results = [described(name, value) for name, value in outputs.items()]
    model = helper.make_model_gen_version(
        helper.make_graph(nodes[::-1], "jdl", [described(INPUT, x)], results),
        producer_name="jdl",
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    helper.set_model_props(model, dict(metadata))
    return model.SerializeToString()
