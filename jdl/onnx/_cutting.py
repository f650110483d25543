"""Cuts a graph before its NMS, whose result has no fixed size."""

from collections.abc import Sequence
from typing import Any

from jdl._base.errors import some, warn
from jdl._graph.onnx_builder import OnnxNode
from jdl._imported.convention import own_thresholds
from jdl._imported.graph import Graph
from jdl._imported.simplifying import folded

_NMS = ("NonMaxSuppression", "NMS")  # the second is in the names of TensorRT's plugins
_OWN_OUTPUTS = ("boxes", "scores", "coefficients", "prototypes", "keypoints", "xywhr")  # in jdl's exports
_GATHERS = ("Gather", "GatherElements", "GatherND")
_MOVES = ("Reshape", "Squeeze", "Transpose", "Unsqueeze")


def without_nms(graph: Graph) -> Graph:
    from_pixels = _from_pixels(graph)
    suppressions = [node for node in graph.nodes if any(word in node.op for word in _NMS)]
    is_own = graph.convention.family == "jdl"
    if is_own:
        suppressions += [node for node in graph.nodes if node.op == "Loop"]  # its DIoU and rotated NMS
    # Ultralytics spells rotated NMS out, and starts it by picking the boxes above a threshold.
    picks = [node for node in graph.nodes if node.op == "NonZero" and node.inputs[0] in from_pixels][:1]
    if not (ends := suppressions or picks):
        return graph
    if is_own and all(name in graph.makers for name in _OWN_OUTPUTS[:2]):
        outputs = [name for name in _OWN_OUTPUTS if name in graph.makers]
    elif dense := _dense_output(graph, ends, from_pixels):
        outputs = [*dense, *_untouched_outputs(graph, ends)]
    else:
        names = _last_of_fixed_size(graph, suppressions, from_pixels) if suppressions else []
        names = [_with_classes(graph, name) for name in names]
        earlier = [_before_selection(graph, name, from_pixels) for name in names]
        outputs = earlier if {*earlier}.isdisjoint(names) else names  # Their rows must stay in step.
        outputs = list(dict.fromkeys(_with_classes(graph, name) for name in outputs))
    if not outputs:
        return graph
    warn(
        graph.path,
        f"is cut before its NMS (node {ends[0].name!r}), so the model returns "
        f"{some([*map(repr, outputs)], 6)} in place of the file's outputs; jdl's own NMS takes over",
    )
    rules = _rules(graph, ends, outputs, from_pixels)
    spec = {**rules, **graph.convention.spec} if is_own else {**graph.convention.spec, **rules}
    return graph.replace(outputs=tuple(outputs), convention=graph.convention.replace(is_cut=True, spec=spec)).pruned()


def _rules(graph: Graph, ends: Sequence[OnnxNode], cut: Sequence[str], from_pixels: set[str]) -> dict[str, Any]:
    """The fields of a DetectorSpec with which jdl selects as the file does."""
    nms = ends[0]

    def number(name: str) -> float | None:
        array = folded(graph.replace(outputs=(name,)).pruned()).constants.get(name) if name else None
        return array.item() if array is not None and array.size == 1 else None

    def is_end(node: OnnxNode) -> bool:
        return node.op == "Shape" or not {*node.outputs}.isdisjoint(cut)

    iou, score = nms.attributes.get("iou_threshold"), nms.attributes.get("score_threshold")
    if nms.op == "NonMaxSuppression":
        iou, score = map(number, [*nms.inputs[3:], "", ""][:2])
    before = [node for node in graph.behind(nms.inputs, is_end) if not is_end(node)]
    floors = [number(node.inputs[1]) for node in before if node.op in ("Greater", "GreaterOrEqual")]
    score = max((each for each in (score, *floors) if isinstance(each, float) and each < 1), default=None)
    # Scores that are reduced only to rank or pick the cells still reach the NMS with all their classes.
    scores = graph.behind(nms.inputs[1:2] or nms.inputs, lambda node: is_end(node) or node.op in ("TopK", "NonZero"))
    has_best = any(node.op in ("ArgMax", "ReduceMax") for node in scores)

    def is_zeroed(node: OnnxNode) -> bool:
        return node.op == "Mul" and any(number(name) == 0 for name in node.inputs if name not in from_pixels)

    # With one score a box, classes stay apart only if each one's boxes are moved by a multiple of its number.
    sees_classes = any(
        node.op in ("ArgMax", "Equal") and node.outputs[0] in from_pixels
        for node in graph.behind(nms.inputs, lambda node: is_end(node) or is_zeroed(node))
    )
    is_agnostic = nms.op == "NonMaxSuppression" and len(ends) == 1 and has_best and not sees_classes
    is_agnostic = bool(nms.attributes.get("class_agnostic", is_agnostic))
    return own_thresholds(score, iou) | {"best_class": has_best, "class_agnostic": is_agnostic}


def _untouched_outputs(graph: Graph, suppressions: Sequence[OnnxNode]) -> list[str]:
    """The file's maps that owe nothing to its NMS, such as the prototypes of masks."""
    names = {node.name for node in suppressions}
    made = {name: graph.behind([name], lambda node: node.op == "Conv") for name in graph.outputs}
    return [
        name for name, nodes in made.items() if not any(node.name in names or node.op == "Concat" for node in nodes)
    ]


def _with_classes(graph: Graph, name: str) -> str:
    """Goes back from a box's best class to all its scores, and from boxes moved by their class to plain ones."""

    def has_class(name: str) -> bool:
        return any(node.op == "ArgMax" for node in graph.behind([name], lambda node: node.op in ("Conv", "Shape")))

    node = graph.makers.get(name)
    while node and node.op in (*_MOVES, "Cast", "Greater", "GreaterOrEqual"):
        node = graph.makers.get(node.inputs[0])
    if node and node.op in ("ArgMax", "ReduceMax"):
        return node.inputs[0]
    unmoved = [each for each in node.inputs if not has_class(each)] if node and node.op == "Add" else []
    return unmoved[0] if len(unmoved) == 1 else name


def _before_selection(graph: Graph, name: str, from_pixels: set[str]) -> str:
    """MMDeploy gives its NMS only the best cells. A family needs them all, and sorting them is slow."""
    node = graph.makers.get(name)
    while node and node.op in _MOVES:
        node = graph.makers.get(node.inputs[0])
    if not node or node.op not in _GATHERS or node.inputs[1] not in from_pixels:
        return name
    source = graph.makers.get(node.inputs[0])
    return source.inputs[0] if source and source.op == "Flatten" else node.inputs[0]


def _from_pixels(graph: Graph) -> set[str]:
    """The values that depend on more of the image than its shape."""
    found = {graph.input.name}
    for node in graph.nodes:
        if node.op not in ("Shape", "Size") and found.intersection(node.inputs):
            found.update(node.outputs)
    return found


def _dense_output(graph: Graph, suppressions: Sequence[OnnxNode], from_pixels: set[str]) -> list[str]:
    """The head's own output: the last Concat after the scores through which all that NMS sees has passed."""
    needed = {node.name for node in graph.behind(name for node in suppressions for name in node.inputs)}
    live = {name for node in suppressions for name in node.inputs} & from_pixels
    narrows: list[OnnxNode] = []
    for node in reversed(graph.nodes):
        if node.name not in needed or not live.intersection(node.outputs):
            continue
        if node.op in ("Conv", "Sigmoid", "Softmax"):
            break
        # A Concat with constants only pads the batch.
        if len(live) == 1 and node.op == "Concat" and len(from_pixels.intersection(node.inputs)) > 1:
            # YOLOX joins its cells along the last axis, and then transposes them.
            is_transposed = narrows and narrows[-1].op == "Transpose" and narrows[-1].inputs == node.outputs
            return list((narrows[-1] if is_transposed and node.attributes.get("axis") != 1 else node).outputs)
        narrows += [node] if len(live) == 1 else []
        live = (live - {*node.outputs}) | from_pixels.intersection(node.inputs)
    return []


def _last_of_fixed_size(graph: Graph, suppressions: Sequence[OnnxNode], from_pixels: set[str]) -> list[str]:
    """What NMS reads, or else what the selection before it reads."""
    unsized = set[str]()
    found = []
    for node in graph.nodes:
        if (
            any(node is each for each in suppressions)
            or (node.op == "NonZero" and node.inputs[0] in from_pixels)
            or unsized & {*node.inputs}
        ):
            unsized.update(node.outputs)
            found += [name for name in node.inputs if name in from_pixels and name not in unsized]
    direct = [name for node in suppressions for name in node.inputs[:2]]
    return list(dict.fromkeys(found if unsized.intersection(direct) else direct))
