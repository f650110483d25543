"""Appends NMS to an exported detector."""

import numpy as np

from jdl._base.detector import DetectorSpec
from jdl._graph.onnx_builder import TYPES, Editor, OnnxGraph, Port

_MAX_PER_CLASS = 2**20  # NonMaxSuppression needs a limit, and `jdl.detect` has none


def with_nms(graph: OnnxGraph, spec: DetectorSpec) -> OnnxGraph:
    """Replaces the outputs that have a row for each box with "detections" [D, 7 + the task's values]."""
    editor = Editor(graph, keep_nodes=True)
    add = editor.add
    score_threshold, iou_threshold = spec.score_threshold or 0, (spec.iou_threshold or 0) if spec.nms else 1
    maps = [name for name in graph.outputs if name == "prototypes"]
    columns = {
        name: int(np.prod(np.array(graph.ports[name].shape[2:], int)))
        for name in graph.outputs
        if name not in ("scores", *maps)
    }
    width = 3 + sum(columns.values())
    scores = add("Transpose", "scores", perm=[0, 2, 1])
    if spec.class_agnostic:  # NMS sees one class, and each box keeps its own.
        classes, scores = add("ArgMax", "scores", axis=2), add("ReduceMax", scores, [1])
    elif spec.best_class:
        scores = add("Where", add("Less", scores, add("ReduceMax", scores, [1])), np.float32(0), scores)

    def rows_at(chosen: str, output: str = "") -> str:
        """Turns rows of image, class and box into detections."""
        places = add("Gather", chosen, [0, 2], axis=1)
        class_id = add("GatherND", classes, places) if spec.class_agnostic else add("Gather", chosen, [1], axis=1)
        labels = add("Cast", add("Concat", add("Gather", chosen, [0], axis=1), class_id, axis=1), to=TYPES["float32"])
        best = add("Unsqueeze", add("GatherND", scores, chosen), [1])
        found = {name: add("GatherND", name, places) for name in columns}
        rows = (add("Flatten", each) if name == "keypoints" else each for name, each in found.items())
        return add("Concat", labels, best, *rows, axis=1, output=output)

    if spec.distance_exponent is None:
        limits = [_MAX_PER_CLASS], np.array([iou_threshold], "f4"), np.array([score_threshold], "f4")
        rows_at(add("NonMaxSuppression", "boxes", scores, *limits), "detections")
    else:
        # ONNX has no operator for DIoU NMS, so a loop takes the best row until none is left.
        rows = rows_at(add("Transpose", add("NonZero", add("Greater", scores, np.float32(score_threshold)))))
        step = _distance_step(graph.opset, width, iou_threshold, spec.distance_exponent, spec.class_agnostic)
        _, kept = editor.add_with_outputs(2, "Loop", "", _has_rows(editor, rows), rows, name="DistanceNMS", body=step)
        add("Reshape", kept, [-1, width], output="detections")
    ports = {**graph.ports, "detections": Port(["detections", width])}
    return editor.finished(outputs=("detections", *maps), ports=ports)


def _has_rows(editor: Editor[OnnxGraph], rows: str, output: str = "") -> str:
    return editor.add("Greater", editor.add("Size", rows), 0, output=output)


def _distance_step(opset: int, width: int, iou_threshold: float, exponent: float, class_agnostic: bool) -> OnnxGraph:
    """The loop's body. It gives the best row, and passes on the others that this one does not suppress."""
    inputs = {"turn": Port([], "int64"), "going": Port([], "bool"), "rows": Port([None, width])}
    outputs = {"goes_on": Port([], "bool"), "rest": Port([None, width]), "best": Port([1, width])}
    editor = Editor(OnnxGraph(opset, outputs=tuple(outputs), ports=inputs | outputs), prefix="step")
    add = editor.add

    def area(low: str, high: str) -> str:
        return add("ReduceProd", add("Relu", add("Sub", high, low)), [1])

    def squared_distance(a: str, b: str) -> str:
        return add("ReduceSumSquare", add("Sub", a, b), axes=[1])

    def ratio(part: str, whole: str) -> str:
        return add("Div", part, add("Max", whole, np.float32(1e-18)))

    def parts(rows: str) -> tuple[str, ...]:
        """The group within which rows suppress each other, the score, and the two corners."""
        spans = (0, 1 if class_agnostic else 2), (2, 3), (3, 5), (5, 7)
        return tuple(add("Slice", rows, [start], [end], [1]) for start, end in spans)

    group, score, low, high = parts("rows")
    index = add("ArgMax", score, axis=0, keepdims=0)
    best_group, _, best_low, best_high = parts(add("Gather", "rows", index, output="best"))
    shared = area(add("Max", low, best_low), add("Min", high, best_high))
    iou = ratio(shared, add("Sub", add("Add", area(low, high), area(best_low, best_high)), shared))
    centres = (add("Div", add("Add", *corners), np.float32(2)) for corners in ((low, high), (best_low, best_high)))
    diagonal = squared_distance(add("Max", high, best_high), add("Min", low, best_low))
    penalty = add("Pow", ratio(squared_distance(*centres), diagonal), np.float32(exponent))
    is_close = add("Greater", add("Sub", iou, penalty), np.float32(iou_threshold))
    is_suppressed = add("And", is_close, add("Equal", squared_distance(group, best_group), np.float32(0)))
    goes = add("ScatterElements", add("Reshape", is_suppressed, [-1]), index, [True])
    _has_rows(editor, add("Compress", "rows", add("Not", goes), axis=0, output="rest"), "goes_on")
    return editor.finished()
