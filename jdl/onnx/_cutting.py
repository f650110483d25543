"""Cuts a graph before its NMS, whose result has no fixed size."""

from collections.abc import Sequence

from jdl._base.errors import some, warn
from jdl._imported.graph import Graph, Node

_NMS = ("NonMaxSuppression", "NMS")  # the second is in the names of TensorRT's plugins
OWN_OUTPUTS = ("boxes", "scores")  # what jdl's own exports call the inputs of their NMS


def without_nms(graph: Graph) -> Graph:
    suppressions = [node for node in graph.nodes if any(word in node.op for word in _NMS)]
    if graph.convention.get("family") == "jdl":
        suppressions += [node for node in graph.nodes if node.op == "Loop"]  # its DIoU NMS
    if not suppressions:
        return graph
    if graph.convention.get("family") == "jdl" and all(name in graph.makers for name in OWN_OUTPUTS):
        outputs: Sequence[str] = OWN_OUTPUTS
    else:
        outputs = _dense_output(graph, suppressions) or _last_of_fixed_size(graph, suppressions)
    if not outputs:
        return graph
    warn(
        graph.path,
        f"is cut before its NMS (node {suppressions[0].name!r}), so the model returns {some([*map(repr, outputs)], 6)} "
        "in place of the file's outputs; jdl's own NMS takes over",
    )
    return graph.replace(outputs=tuple(outputs), convention={**graph.convention, "cut": True}).pruned()


def _from_pixels(graph: Graph) -> set[str]:
    """The values that depend on more of the image than its shape."""
    found = {graph.input.name}
    for node in graph.nodes:
        if node.op not in ("Shape", "Size") and found.intersection(node.inputs):
            found.update(node.outputs)
    return found


def _dense_output(graph: Graph, suppressions: Sequence[Node]) -> list[str]:
    """The head's own output: the last Concat after the convolutions through which all that NMS sees has passed."""
    from_pixels = _from_pixels(graph)
    needed = {node.name for node in graph.behind(name for node in suppressions for name in node.inputs)}
    live = {name for node in suppressions for name in node.inputs} & from_pixels
    narrows: list[Node] = []
    for node in reversed(graph.nodes):
        if node.name not in needed or not live.intersection(node.outputs):
            continue
        if node.op == "Conv":
            break
        if len(live) == 1 and node.op == "Concat":
            # Only Ultralytics keeps the cells last. The others' outputs are transposed once more.
            is_transposed = narrows and narrows[-1].op == "Transpose" and narrows[-1].inputs == node.outputs
            keeps_transpose = is_transposed and graph.convention.get("family") != "ultralytics"
            return list((narrows[-1] if keeps_transpose else node).outputs)
        narrows += [node] if len(live) == 1 else []
        live = (live - {*node.outputs}) | from_pixels.intersection(node.inputs)
    return []


def _last_of_fixed_size(graph: Graph, suppressions: Sequence[Node]) -> list[str]:
    """What NMS reads, or else what the selection before it reads."""
    from_pixels = _from_pixels(graph)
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
