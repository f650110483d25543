"""The conventions of detectors' files: how pixels are prepared, and which outputs each family has.

A graph's `convention` may hold its "family", fields of its DetectorSpec as "spec", "cut" if NMS was cut off, the
"strides" of a refitted head, and a "refusal" that says why no family applies.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jdl._base.detector import DetectorSpec
from jdl._base.errors import JdlError
from jdl._base.families import FAMILIES
from jdl._imported import decoding, losses
from jdl._imported.graph import Graph, Node
from jdl._imported.operators import DYNAMIC_FAKE_QUANTIZE, FAKE_QUANTIZE, OPERATORS, Kind
from jdl._imported.running import run_node
from jdl._modules.building import frozen

Values = Mapping[str, Any]  # anything with a shape, by name
Shapes = Sequence[tuple[int, ...]]

# Every run of neighbouring strides from 4 to 128, those that begin at 8 first.
_STRIDES = [tuple(2**power for power in range(first, end)) for first in (3, 2, 4, 5) for end in range(first + 1, 9)]
_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)
_GREY = 114 / 255


def _cells(graph: Graph, strides: Sequence[int]) -> int:
    height, width, _ = graph.input.shape
    return sum(-(-height // stride) * -(-width // stride) for stride in strides)


def is_head_conv(graph: Graph, node: Node) -> bool:
    """Any convolution but the fixed one that takes the mean of a distribution, whose weights may have been rounded."""
    kernel = graph.constants.get(node.inputs[1]) if node.op == "Conv" else None
    if kernel is None:
        return False
    return not (len(kernel) == 1 < kernel.size and np.allclose(kernel.ravel(), np.arange(kernel.size), atol=0.25))


def tail_of(graph: Graph) -> list[Node]:
    """The last convolutions and the nodes after them, depth first from the first output."""
    nodes = graph.behind(graph.outputs[:1], lambda node: node.op == "Shape" or is_head_conv(graph, node))
    return [node for node in nodes if node.op != "Shape"]


def _ultralytics(graph: Graph, values: Values, shapes: Shapes) -> Any:
    if [len(shape) for shape in shapes] != [3]:
        return None
    tail = tail_of(graph)
    if shapes[0][2] == 6 and any(node.op == "TopK" for node in tail):
        heads = [values[node.outputs[0]].shape for node in tail if is_head_conv(graph, node)]
        level = [shape for shape in heads if shape[2:] == heads[0][2:]]
        return decoding.EndToEnd(level[1][1]) if len(level) == 2 else None
    if shapes[0][1] <= 4 or all(shapes[0][2] != _cells(graph, strides) for strides in _STRIDES):
        return None
    # A head that feeds NMS may leave its boxes as corners. Centres need a halving.
    scalars = {
        (node.op, float(x.item()))
        for node in tail
        for name in node.inputs
        if (x := values[name]) is not None and isinstance(x, np.ndarray) and x.size == 1
    }
    has_corners = graph.convention.get("cut") and not scalars & {("Div", 2), ("Mul", 0.5)}
    if has_corners:
        return decoding.ultralytics_corners
    return decoding.ultralytics_fractions if _has_boxes_in_fractions(graph, values) else decoding.ultralytics


def _has_boxes_in_fractions(graph: Graph, values: Values) -> bool:
    """With distances of 0, the centres are those of the cells. The rest of the decoding is cheap in NumPy."""
    known = dict(values)
    tail = {node.name for node in graph.behind(graph.outputs, lambda node: node.op in ("Conv", "Shape", "Softmax"))}
    for node in (each for each in graph.nodes if each.name in tail and each.op != "Shape"):
        if node.op in ("Sigmoid", FAKE_QUANTIZE, DYNAMIC_FAKE_QUANTIZE):
            known[node.outputs[0]] = known[node.inputs[0]]
        elif node.op == "Softmax" or OPERATORS[node.op].kind is Kind.CHANNELS_LAST:
            known[node.outputs[0]] = np.zeros(values[node.outputs[0]].shape, np.float32)
        elif not any(isinstance(known[name], jax.ShapeDtypeStruct) for name in node.inputs):
            known |= zip(node.outputs, run_node(graph, node, [known[name] for name in node.inputs], 1), strict=True)
    y = known[graph.outputs[0]]
    return isinstance(y, np.ndarray) and bool(0.5 <= y[0, :2].max() <= 1)


def _yolov5(graph: Graph, values: Values, shapes: Shapes) -> Any:
    """Older exports also return the raw maps, as [N, anchors, H, W, 5 + classes]."""
    if len(shapes[0]) != 3 or shapes[0][2] < 6 or any(len(shape) != 5 for shape in shapes[1:]):
        return None
    counts = {anchors * _cells(graph, strides) for strides in _STRIDES for anchors in range(2, 7)}
    return decoding.yolov5 if shapes[0][1] in counts else None


def _yolox(graph: Graph, values: Values, shapes: Shapes) -> Any:
    strides = next((each for each in _STRIDES if shapes[0][1:2] == (_cells(graph, each),)), None)
    if strides is None or [len(shape) for shape in shapes] != [3] or shapes[0][2] < 6:
        return None
    is_decoded = any(node.op == "Exp" for node in tail_of(graph))
    return decoding.yolov5 if is_decoded else decoding.Yolox(strides)


def _distributions(graph: Graph, values: Values, shapes: Shapes) -> Any:
    strides = tuple(8 << level for level in range(len(shapes) // 2))
    if len(shapes) % 2 or any(len(shape) != 3 for shape in shapes):
        return None
    levels = [[at for at, shape in enumerate(shapes) if shape[1] == _cells(graph, [stride])] for stride in strides]
    if any(len(level) != 2 for level in levels):
        return None
    # Both may have 32 entries, so the scores are told by their sigmoid.
    squashed = [any(node.op == "Sigmoid" for node in tail_of(graph.replace(outputs=(name,)))) for name in graph.outputs]
    scores, boxes = zip(*(level if squashed[level[0]] else level[::-1] for level in levels), strict=True)
    widths = [{shapes[at][2] for at in places} for places in (scores, boxes)]
    is_marked = all(squashed[at] for at in scores) and not any(squashed[at] for at in boxes)
    if not is_marked or [*map(len, widths)] != [1, 1] or min(widths[1]) % 4 or min(widths[1]) < 8:
        return None
    return decoding.Distributions(strides, scores, boxes)


def _pair(shapes: Shapes) -> bool:
    """Whether they are boxes [N, K, 4] and scores [N, K, classes]."""
    return [len(shape) for shape in shapes] == [3, 3] and shapes[0] == (*shapes[1][:2], 4)


def _ultraface(graph: Graph, values: Values, shapes: Shapes) -> Any:
    """One of its exports leaves the boxes encoded, and so has no Exp."""
    is_decoded = any(node.op == "Exp" for node in graph.behind(graph.outputs[1:], lambda node: node.op == "Conv"))
    return decoding.ultraface if _pair(shapes[::-1]) and shapes[0][2] > 1 and is_decoded else None


def _caffe_ssd(graph: Graph, values: Values, shapes: Shapes) -> Any:
    if len(shapes) != 3 or shapes[2][1:] != (2, math.prod(shapes[0][1:])) or shapes[2][2] % 4 or not shapes[2][2]:
        return None
    classes, rest = divmod(4 * math.prod(shapes[1][1:]), shapes[2][2])
    return decoding.caffe_ssd if classes > 1 and not rest else None


class _Family(NamedTuple):
    decoder: Callable[[Graph, Values, Shapes], Any]  # None if the outputs are not this family's
    outputs: str
    spec: Mapping[str, Any]


_BY_LEVEL = "scores [1, cells, classes] after a sigmoid and logits [1, cells, 4 * bins] for each stride"
_FAMILIES = {
    "ultralytics": _Family(
        _ultralytics, "[1, 4 + classes, cells] or [1, rows, 6]", {"letterbox": "centred", "pad_value": _GREY}
    ),
    "yolov5": _Family(_yolov5, "[1, anchors * cells, 5 + classes]", {"letterbox": "centred", "pad_value": _GREY}),
    "yolox": _Family(
        _yolox, "[1, cells, 5 + classes]", {"letterbox": "top_left", "pad_value": _GREY, "bgr": True, "std": 1 / 255}
    ),
    "nanodet": _Family(
        _distributions,
        _BY_LEVEL,
        {"letterbox": "centred", "pad_value": 0.0, "bgr": True, "mean": _MEAN[::-1], "std": _STD[::-1]},
    ),
    "picodet": _Family(_distributions, _BY_LEVEL, {"cubic": True, "mean": _MEAN, "std": _STD}),
    "ultraface": _Family(
        _ultraface,
        "scores [1, K, classes] and decoded boxes [1, K, 4]",
        {"mean": 127 / 255, "std": 128 / 255, "background": True},
    ),
    "caffe_ssd": _Family(
        _caffe_ssd, "codes [1, 4K], scores [1, K * classes] and priors [1, 2, 4K]", {"background": True}
    ),
    "jdl": _Family(
        lambda graph, values, shapes: decoding.as_they_are if _pair(shapes) else None,
        "boxes [1, K, 4] and scores [1, K, classes]",
        {},
    ),
}


def detector_spec(graph: Graph, values: Values) -> DetectorSpec | None:
    """The spec of the graph's own family, if it has one."""
    if (name := graph.convention.get("family")) is None:
        return None
    family = _FAMILIES[name]
    if (decode := family.decoder(graph, values, _shapes(graph, values))) is None:
        raise JdlError(
            f"{graph.path}: its outputs are {_listed(graph, values)}, but those of the family {name!r} are "
            f"{family.outputs}. {_advice(graph, values)}"
        )
    is_end_to_end = isinstance(decode, decoding.EndToEnd)
    loss = None
    if graph.logits:
        strides = tuple(graph.convention.get("strides", ()))
        loss = losses.multibox if name == "caffe_ssd" else losses.Aligned(strides, is_end_to_end)
    fields: dict[str, Any] = {"align_corners": False, "nms": not is_end_to_end, **family.spec}
    fields |= {key: frozen(value) for key, value in graph.convention.get("spec", {}).items()}
    return DetectorSpec(input_shape=graph.input.shape, decode=decode, loss=loss, **fields)


def why_no_detector(graph: Graph, values: Values) -> str:
    if refusal := graph.convention.get("refusal"):
        return f"{graph.path}: {refusal}"
    return (
        f"{graph.path}: does not say how to prepare pixels, or how its outputs {_listed(graph, values)} become boxes. "
        f"{_advice(graph, values)}"
    )


def _shapes(graph: Graph, values: Values) -> Shapes:
    return [tuple(values[name].shape) for name in graph.outputs]


def _listed(graph: Graph, values: Values) -> str:
    return ", ".join(str(list(shape)) for shape in _shapes(graph, values))


def _advice(graph: Graph, values: Values) -> str:
    fitting = [name for name in FAMILIES if _FAMILIES[name].decoder(graph, values, _shapes(graph, values))]
    if not fitting:
        return "They fit no family that jdl knows; in Python, give jdl.for_inference a DetectorSpec (docs/onnx.md)"
    return f"They fit {' or '.join(f'--family {name}' for name in fitting)} (in Python, jdl.load's family)"
