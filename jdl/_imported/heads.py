"""Gives a graph's head other classes and another input size, and keeps the convention of its outputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jdl._base.errors import JdlError
from jdl._graph.onnx_builder import Editor, OnnxNode
from jdl._imported import tails
from jdl._imported.evidence import Evidence
from jdl._imported.graph import Graph
from jdl._imported.recognition import detector_spec
from jdl._imported.resizing import resized
from jdl._imported.running import run_graph, traced_values
from jdl._imported.simplifying import folded
from jdl._imported.tables import Table
from jdl._imported.values import Maps, joined
from jdl._modules.trainable import RARE_OBJECT, Refit, take_entries

_YOLOX_BIAS = -2.0  # Its objectness, which is kept, already makes most scores small.
_MOVES = ("Concat", "Flatten", "Reshape", "Transpose")

Values = Mapping[str, Any]


def refitted_head(graph: Graph, refit: Refit, size: tuple[int, ...]) -> Graph:
    refitted = _refitted_ssd if graph.convention.family == "caffe_ssd" else _refitted_yolo
    return folded(refitted(graph, traced_values(graph), refit, size))


def _not_standard(graph: Graph) -> JdlError:
    return JdlError(
        f"{graph.path}: its head is not the usual one of {graph.convention.family!r}, so jdl cannot refit it"
    )


def _take_filters(
    editor: Editor[Graph], conv: OnnxNode, before: int, entries: Sequence[int | None], blank: Any
) -> None:
    """Keeps these of each anchor's `before` filters. None stands for a blank one, whose bias is `blank`."""
    if conv.attributes.get("group", 1) != 1:
        raise _not_standard(editor.graph)
    kernel = editor.constants[conv.inputs[1]]
    bias = editor.constants[conv.inputs[2]] if any(conv.inputs[2:]) else np.zeros(len(kernel), np.float32)
    kernel = np.ascontiguousarray(take_entries(kernel.T, before, entries, 0).T)
    blanks = np.where([entry is None for entry in entries], blank, 0).astype(np.float32)
    bias = take_entries(bias, before, entries, 0) + np.resize(blanks, len(kernel))
    inputs = conv.inputs[0], editor.constant(f"{conv.name}.kernel", kernel), editor.constant(f"{conv.name}.bias", bias)
    editor.nodes = [node._replace(inputs=inputs) if node.name == conv.name else node for node in editor.nodes]


def _levels(graph: Graph, values: Values) -> list[tails.Level]:
    by_size: dict[tuple[int, ...], list[str]] = {}
    for node in Evidence(graph, values).heads(0):
        by_size.setdefault(values[node.outputs[0]].shape[2:], []).append(node.outputs[0])
    levels = [
        tails.Level(round(graph.input.shape[0] / size[0]), tuple(maps), tuple(values[name].shape[1] for name in maps))
        for size, maps in by_size.items()
    ]
    widths = {level.channels for level in levels}
    is_yolox = graph.convention.family == "yolox"
    if (
        len(widths) != 1
        or len(first := min(widths)) != 2 + is_yolox
        or first[0] % 4
        or (is_yolox and first[:2] != (4, 1))
    ):
        raise _not_standard(graph)
    return levels


def _refitted_yolo(graph: Graph, values: Values, refit: Refit, size: tuple[int, ...]) -> Graph:
    levels = _levels(graph, values)
    spec = detector_spec(graph, Evidence(graph, values))
    assert spec is not None
    rows = values[graph.outputs[0]].shape[1] if isinstance(spec.decode, Table) and spec.decode.labels else None
    is_yolox = graph.convention.family == "yolox"

    def with_tail(editor: Editor[Graph], levels: Sequence[tails.Level], rows: int | None) -> Graph:
        if is_yolox:
            tails.yolox(editor, levels, graph.outputs[0], decoded=isinstance(spec.decode, Table))
        else:
            tails.ultralytics(editor, levels, graph.outputs[0], spec.decode, rows)
        return editor.finished(outputs=graph.outputs, logits=tails.logits_of(editor, levels))

    body = graph.replace(outputs=tuple(name for level in levels for name in level.maps), logits=()).pruned()
    _check_same_tail(graph, with_tail(Editor(body, keep_nodes=True), levels, rows), body.outputs, values)
    step = max(level.stride for level in levels)
    if any(side % step for side in (*size, *graph.input.shape[:2])):
        raise JdlError(f"train: {graph.path} needs a width and a height that are multiples of {step}")
    editor = Editor(resized(body, values, size), keep_nodes=True)
    if refit.changes(before := levels[0].channels[-1]):
        bias = _YOLOX_BIAS if is_yolox and not refit.keeps_any else RARE_OBJECT
        for level in levels:
            _take_filters(editor, graph.makers[level.maps[-1]], before, refit.kept, bias)
    levels = [level._replace(channels=(*level.channels[:-1], refit.classes)) for level in levels]
    cells = sum(size[0] * size[1] // level.stride**2 for level in levels)
    return with_tail(editor, levels, rows and min(rows, cells))


def _check_same_tail(old: Graph, new: Graph, maps: Sequence[str], values: Values) -> None:
    """Both graphs must make the same of random logits, or the file's head only looks like its family's."""
    generator = np.random.default_rng(0)
    shapes = {name: values[name].shape for name in maps}
    logits = {name: generator.normal(size=(n, h, w, c)).astype(np.float32) for name, (n, c, h, w) in shapes.items()}

    def outputs(logits: dict[str, jax.Array], x: jax.Array) -> list[jax.Array]:
        given = {name: Maps(array, len(array)) for name, array in logits.items()}
        return [joined(run_graph(graph, x, given)[graph.outputs[0]], 1) for graph in (old, new)]

    want, got = jax.device_get(jax.jit(outputs)(logits, np.zeros((1, *old.input.shape), np.float32)))
    if want.shape[-1] == 6:  # rows with nearly equal scores may change places
        want, got = np.sort(want, 1), np.sort(got, 1)
    # A file in half precision, or with 8-bit weights, holds its tables only roughly.
    if (
        want.shape != got.shape
        or np.quantile(np.abs(got - want) / (1 + np.abs(want).max(-1, keepdims=True)), 0.999) > 0.02
    ):
        raise _not_standard(old)


def _refitted_ssd(graph: Graph, values: Values, refit: Refit, size: tuple[int, ...]) -> Graph:
    codes, scores, priors = graph.outputs
    before = 4 * math.prod(values[scores].shape[1:]) // values[priors].shape[2]
    nodes = graph.behind([scores], lambda node: node.op == "Conv")
    squashes = [node for node in nodes if node.op not in (*_MOVES, "Conv")]
    convs = [node for node in nodes if node.op == "Conv"]
    flat = next((node for node in nodes if node.op == "Concat"), None)
    is_usual = [node.op for node in squashes] in (["Softmax"], ["Sigmoid"]) and flat is not None
    if not is_usual or flat is None or any(len(graph.constants[conv.inputs[1]]) % before for conv in convs):
        raise _not_standard(graph)
    if len(values[flat.outputs[0]].shape) != 2 or squashes[0] in graph.behind(
        flat.outputs, lambda node: node.op == "Conv"
    ):
        raise _not_standard(graph)
    if not graph.input.any_size and tuple(size) != graph.input.shape[:2]:
        raise JdlError(f"train: the priors of {graph.path} are fixed, so its input size cannot change")
    if squashes[0].op == "Sigmoid":
        refit.log("The scores now come from a softmax in place of a sigmoid, since the MultiBox loss needs one")
    body = graph.replace(outputs=(codes, flat.outputs[0], priors), logits=()).pruned()
    editor = Editor(resized(body, values, size), keep_nodes=True)
    if refit.changes(before - 1):
        for conv in convs:
            if refit.keeps_any:
                _take_filters(editor, conv, before, refit.entries(1), RARE_OBJECT)
            else:
                _take_filters(editor, conv, before, [None, *refit.kept], [-RARE_OBJECT, *[0] * refit.classes])
    logits = editor.add("Reshape", flat.outputs[0], [0, -1, refit.classes + 1])
    editor.add("Flatten", editor.add("Softmax", logits, axis=2), axis=1, output=scores)
    return editor.finished(outputs=graph.outputs, logits=(codes, logits, priors))
