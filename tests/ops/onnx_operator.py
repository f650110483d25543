"""Runs one ONNX operator in ONNX Runtime, as an oracle."""

import numpy as np
import onnxruntime
from onnx import helper


def operator(kind, **attributes):
    """Returns a function of the operator's inputs, where None leaves one out. It keeps its session."""
    sessions = []

    def run(*inputs):
        names = ["" if each is None else f"input_{index}" for index, each in enumerate(inputs)]
        feed = {name: np.ascontiguousarray(each) for name, each in zip(names, inputs, strict=True) if name}
        if not sessions:
            sessions.append(_session(helper.make_node(kind, names, ["y"], **attributes), feed))
        return sessions[0].run(None, feed)[0]

    return run


def _session(node, feed):
    inputs = [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), None) for k, v in feed.items()]
    graph = helper.make_graph([node], "oracle", inputs, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 19)])
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def nchw(x):
    return np.transpose(x, (0, 3, 1, 2))


def nhwc(x):
    return np.transpose(x, (0, 2, 3, 1))


def pads(padding):
    return [pair[side] for side in (0, 1) for pair in padding]
