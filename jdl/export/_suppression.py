"""Appends NMS to an exported detector."""

from typing import Any

import numpy as np

from jdl._base.extras import require

_MAX_PER_CLASS = 2**20  # NonMaxSuppression needs a limit, and `jdl.detect` has none


class _Builder:
    """Appends nodes to a GraphProto. An input that is not a name becomes a constant."""

    def __init__(self, graph: Any, prefix: str) -> None:
        self._graph = graph
        self._prefix = prefix

    def __call__(self, kind: str, *inputs: Any, output: str = "", **attributes: object) -> str:
        return self.several(1, kind, *inputs, output=output, **attributes)[0]

    def several(self, count: int, kind: str, *inputs: Any, output: str = "", **attributes: object) -> list[str]:
        onnx = require("onnx", "export")
        name = output or f"{self._prefix}/{len(self._graph.node)}"
        names = [each if isinstance(each, str) else f"{name}/{at}" for at, each in enumerate(inputs)]
        arrays = {each: np.asarray(array) for each, array in zip(names, inputs, strict=True) if each is not array}
        self._graph.initializer.extend(onnx.numpy_helper.from_array(array, each) for each, array in arrays.items())
        outputs = [name, *(f"{name}/output_{at}" for at in range(1, count))]
        self._graph.node.append(onnx.helper.make_node(kind, names, outputs, name, **attributes))
        return outputs


def with_nms(data: bytes, score_threshold: float, iou_threshold: float, distance_exponent: float | None) -> bytes:
    """Replaces the outputs "boxes" and "scores" of a file with "detections" [D, 7]."""
    onnx = require("onnx", "export")
    model = onnx.ModelProto.FromString(data)
    graph = model.graph
    add = _Builder(graph, "nms")
    scores = add("Transpose", "scores", perm=[0, 2, 1])
    if distance_exponent is None:
        limits = [_MAX_PER_CLASS], np.array([iou_threshold], "f4"), np.array([score_threshold], "f4")
        _rows(add, scores, add("NonMaxSuppression", "boxes", scores, *limits), "detections")
    else:
        # ONNX has no operator for DIoU NMS, so a loop takes the best row until none is left.
        chosen = add("Transpose", add("NonZero", add("Greater", scores, np.float32(score_threshold))))
        rows = _rows(add, scores, chosen)
        step = _distance_step(iou_threshold, distance_exponent)
        _, kept = add.several(2, "Loop", "", _has_rows(add, rows), rows, output="DistanceNMS", body=step)
        add("Reshape", kept, [-1, 7], output="detections")
    del graph.output[:]
    graph.output.append(onnx.helper.make_tensor_value_info("detections", onnx.TensorProto.FLOAT, ["detections", 7]))
    onnx.checker.check_model(model, full_check=True)
    return model.SerializeToString()


def _rows(add: _Builder, scores: str, chosen: str, output: str = "") -> str:
    """Turns rows of image, class and box into detections."""
    labels = add("Cast", add("Gather", chosen, [0, 1], axis=1), to=require("onnx", "export").TensorProto.FLOAT)
    best = add("Unsqueeze", add("GatherND", scores, chosen), [1])
    boxes = add("GatherND", "boxes", add("Gather", chosen, [0, 2], axis=1))
    return add("Concat", labels, best, boxes, axis=1, output=output)


def _has_rows(add: _Builder, rows: str, output: str = "") -> str:
    return add("Greater", add("Size", rows), 0, output=output)


def _distance_step(iou_threshold: float, exponent: float) -> Any:
    """The loop's body. It gives the best row, and passes on the others that this one does not suppress."""
    onnx = require("onnx", "export")
    info = onnx.helper.make_tensor_value_info
    kinds = onnx.TensorProto
    inputs = [info("turn", kinds.INT64, []), info("going", kinds.BOOL, []), info("rows", kinds.FLOAT, [None, 7])]
    outputs = [info("goes_on", kinds.BOOL, []), info("rest", kinds.FLOAT, [None, 7]), info("best", kinds.FLOAT, [1, 7])]
    graph = onnx.helper.make_graph([], "step", inputs, outputs)
    add = _Builder(graph, "step")

    def area(low: str, high: str) -> str:
        return add("ReduceProd", add("Relu", add("Sub", high, low)), axes=[1])

    def squared_distance(a: str, b: str) -> str:
        return add("ReduceSumSquare", add("Sub", a, b), axes=[1])

    def ratio(part: str, whole: str) -> str:
        return add("Div", part, add("Max", whole, np.float32(1e-18)))

    widths = [2, 1, 2, 2]
    group, score, low, high = add.several(4, "Split", "rows", widths, axis=1)
    index = add("ArgMax", score, axis=0, keepdims=0)
    best = add("Gather", "rows", index, output="best")
    best_group, _, best_low, best_high = add.several(4, "Split", best, widths, axis=1)
    shared = area(add("Max", low, best_low), add("Min", high, best_high))
    iou = ratio(shared, add("Sub", add("Add", area(low, high), area(best_low, best_high)), shared))
    centres = (add("Div", add("Add", *corners), np.float32(2)) for corners in ((low, high), (best_low, best_high)))
    diagonal = squared_distance(add("Max", high, best_high), add("Min", low, best_low))
    penalty = add("Pow", ratio(squared_distance(*centres), diagonal), np.float32(exponent))
    is_close = add("Greater", add("Sub", iou, penalty), np.float32(iou_threshold))
    is_suppressed = add("And", is_close, add("Equal", squared_distance(group, best_group), np.float32(0)))
    goes = add("ScatterElements", add("Reshape", is_suppressed, [-1]), index, [True])
    _has_rows(add, add("Compress", "rows", add("Not", goes), axis=0, output="rest"), "goes_on")
    return graph
