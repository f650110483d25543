"""Writes the nodes that lead from a head's last convolutions to the outputs of its family, for any size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jdl._graph.onnx_builder import Editor


class Level(NamedTuple):
    stride: int
    maps: tuple[str, ...]  # the outputs of its convolutions: the boxes' first, and the classes' last
    channels: tuple[int, ...]


def _joined(editor: Editor, levels: Sequence[Level], part: int) -> str:
    """Returns [N, channels, cells]."""
    rows = [editor.add("Reshape", level.maps[part], [0, level.channels[part], -1]) for level in levels]
    return editor.add("Concat", *rows, axis=2)


def logits_of(editor: Editor, levels: Sequence[Level]) -> tuple[str, ...]:
    """Returns [N, cells, channels] for each part of the head."""
    logits = []
    for part, channels in enumerate(levels[0].channels):
        maps = [editor.add("Transpose", level.maps[part], perm=[0, 2, 3, 1]) for level in levels]
        logits.append(editor.add("Concat", *(editor.add("Reshape", x, [0, -1, channels]) for x in maps), axis=1))
    return tuple(logits)


def _grid(editor: Editor, levels: Sequence[Level]) -> tuple[str, str]:
    """Returns each cell's column and row [1, 2, cells], and its stride [1, 1, cells]."""
    cells = []
    strides = []
    for level in levels:
        shape = editor.add("Shape", level.maps[0])
        height, width = (editor.add("Gather", shape, np.int64(axis)) for axis in (2, 3))
        index = editor.add("Range", np.int64(0), editor.add("Mul", height, width), np.int64(1))
        index = editor.add("Reshape", index, [1, 1, -1])
        cells.append(editor.add("Concat", editor.add("Mod", index, width), editor.add("Div", index, width), axis=1))
        strides.append(editor.add("Add", editor.add("Mul", index, np.int64(0)), np.int64(level.stride)))
    points, steps = (editor.add("Cast", editor.add("Concat", *each, axis=2), to=1) for each in (cells, strides))
    return points, steps


def _halves(editor: Editor, x: str) -> tuple[str, str]:
    """Splits [N, 4, cells] into two of [N, 2, cells], in a way that every opset has."""
    pairs = editor.add("Reshape", x, [0, 2, 2, -1])
    return editor.add("Gather", pairs, np.int64(0), axis=1), editor.add("Gather", pairs, np.int64(1), axis=1)


def ultralytics(editor: Editor, levels: Sequence[Level], output: str, decode: Any, rows: int | None) -> None:
    """`decode` says which form the boxes have, and `rows` is the length of an end-to-end output."""
    distances = _joined(editor, levels, 0)
    if (bins := levels[0].channels[0] // 4) > 1:
        logits = editor.add("Transpose", editor.add("Reshape", distances, [0, 4, bins, -1]), perm=[0, 1, 3, 2])
        terms = editor.add("Mul", editor.add("Softmax", logits, axis=3), np.arange(bins, dtype=np.float32))
        if editor.graph.opset < 13:
            distances = editor.add("ReduceSum", terms, axes=[3], keepdims=0)
        else:
            distances = editor.add("ReduceSum", terms, [3], keepdims=0)
    cells, strides = _grid(editor, levels)
    points = editor.add("Add", cells, np.float32(0.5))
    before, after = _halves(editor, distances)
    parts = editor.add("Sub", points, before), editor.add("Add", points, after)
    if not decode.form.corners and rows is None:
        parts = editor.add("Div", editor.add("Add", *parts), np.float32(2)), editor.add("Add", before, after)
    boxes = editor.add("Mul", editor.add("Concat", *parts, axis=1), strides)
    if decode.form.unit == "fractions":
        sides = editor.add("Gather", editor.add("Shape", levels[0].maps[0]), [[3], [2], [3], [2]])
        boxes = editor.add("Div", boxes, editor.add("Cast", editor.add("Mul", sides, np.int64(levels[0].stride)), to=1))
    scores = editor.add("Sigmoid", _joined(editor, levels, 1))
    if rows is None:
        editor.add("Concat", boxes, scores, axis=1, output=output)
    else:
        _best_rows(editor, boxes, scores, levels[0].channels[1], rows, output)


def _best_rows(editor: Editor, boxes: str, scores: str, classes: int, rows: int, output: str) -> None:
    boxes, scores = (editor.add("Transpose", each, perm=[0, 2, 1]) for each in (boxes, scores))
    best = editor.add("TopK", editor.add("Reshape", scores, [0, -1]), [rows], axis=1)
    places = editor.names.new(f"{best}/places")
    editor.nodes[-1] = editor.nodes[-1]._replace(outputs=(best, places))
    best, places = (editor.add("Reshape", each, [0, -1, 1]) for each in (best, places))
    cells = editor.add("Tile", editor.add("Div", places, np.int64(classes)), [1, 1, 4])
    labels = editor.add("Cast", editor.add("Mod", places, np.int64(classes)), to=1)
    editor.add("Concat", editor.add("GatherElements", boxes, cells, axis=1), best, labels, axis=2, output=output)


def yolox(editor: Editor, levels: Sequence[Level], output: str, decoded: bool) -> None:
    boxes = _joined(editor, levels, 0)
    if decoded:
        cells, strides = _grid(editor, levels)
        offsets, sizes = _halves(editor, boxes)
        boxes = editor.add("Concat", editor.add("Add", offsets, cells), editor.add("Exp", sizes), axis=1)
        boxes = editor.add("Mul", boxes, strides)
    scores = [editor.add("Sigmoid", _joined(editor, levels, part)) for part in (1, 2)]
    editor.add("Transpose", editor.add("Concat", boxes, *scores, axis=1), perm=[0, 2, 1], output=output)
