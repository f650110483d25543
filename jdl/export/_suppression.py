"""Appends NMS to an exported detector."""

import numpy as np

from jdl._base.extras import require

_MAX_PER_CLASS = 2**20  # NonMaxSuppression needs a limit, and `jdl.detect` has none


def with_nms(data: bytes, score_threshold: float, iou_threshold: float) -> bytes:
    """Replaces the outputs "boxes" and "scores" of a file with "detections" [D, 7]."""
    onnx = require("onnx", "export")
    model = onnx.ModelProto.FromString(data)
    graph = model.graph

    def add(kind: str, *inputs: str | np.ndarray | np.generic, output: str = "", **attributes: object) -> str:
        name = output or f"nms/{len(graph.node)}"
        names = [each if isinstance(each, str) else f"{name}/{at}" for at, each in enumerate(inputs)]
        arrays = {each: np.asarray(array) for each, array in zip(names, inputs, strict=True) if each is not array}
        graph.initializer.extend(onnx.numpy_helper.from_array(array, each) for each, array in arrays.items())
        graph.node.append(onnx.helper.make_node(kind, names, [name], name, **attributes))
        return name

    limits = np.array([_MAX_PER_CLASS], np.int64), np.array([iou_threshold], "f4"), np.array([score_threshold], "f4")
    scores = add("Transpose", "scores", perm=[0, 2, 1])
    chosen = add("NonMaxSuppression", "boxes", scores, *limits)  # rows of image, class and box
    labels = add("Cast", add("Gather", chosen, np.array([0, 1], np.int64), axis=1), to=onnx.TensorProto.FLOAT)
    best = add("Unsqueeze", add("GatherND", scores, chosen), np.array([1], np.int64))
    boxes = add("GatherND", "boxes", add("Gather", chosen, np.array([0, 2], np.int64), axis=1))
    add("Concat", labels, best, boxes, axis=1, output="detections")
    del graph.output[:]
    graph.output.append(onnx.helper.make_tensor_value_info("detections", onnx.TensorProto.FLOAT, ["detections", 7]))
    onnx.checker.check_model(model, full_check=True)
    return model.SerializeToString()
