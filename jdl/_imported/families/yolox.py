"""YOLOX, with or without the decoding in the graph."""

import dataclasses
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jdl._imported import heads
from jdl._imported.columns import Columns, Decoded, Levels, Outputs, find_levels
from jdl._imported.evidence import Evidence, Size, expect
from jdl._imported.family import Family, Reading, Refitting
from jdl._imported.graph import Graph
from jdl._imported.tables import is_from_distances, table_of
from jdl._imported.tails import CellGrid, by_cell, with_tail
from jdl._modules.trainable import RARE_OBJECT, Refit
from jdl._tasks.anchor_free import YOLOX_PIXELS, AnchorFree

_NEW_CLASS = -2.0  # the bias if all classes are new. The objectness, which is kept, already makes most scores small.


@dataclasses.dataclass(frozen=True)
class Undecoded:
    """Offsets from the cells' corners and the logarithms of sizes, in strides, then objectness and the classes."""

    rows: Levels

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        y = self.rows(outputs, size)
        head = AnchorFree(strides=tuple(level.stride for level in self.rows.grid), yolox=True)
        return head.boxes(y[..., :4], size), y[..., 4:5] * y[..., 5:]

    def score_bounds(self, outputs: Outputs) -> jax.Array:
        return self.rows.parts[0](outputs)[..., 4]


def read(evidence: Evidence) -> Reading:
    expect([*map(len, evidence.shapes)] == [3] and evidence.sheets)
    [sheet] = evidence.sheets
    expect(re.fullmatch("....ss+", sheet.kinds) and {level.anchors for level in sheet.grid} == {1})
    if rows := find_levels(evidence, "llllss+"):
        return Reading(Undecoded(rows))
    table = table_of(evidence, sheet, 0, Columns.of(sheet, 5), objectness=Columns.of(sheet, 4, 5))
    expect(not is_from_distances(table, sheet), "its boxes are made of distances to their sides")
    return Reading(table)


@dataclasses.dataclass(frozen=True)
class _Tail:
    """Takes the logits in the order of the file's columns."""

    is_decoded: bool
    rows = 0

    def __call__(self, logits: Sequence[jax.Array], grid: CellGrid) -> jax.Array:
        boxes, objectness, classes = logits
        if self.is_decoded:
            head = AnchorFree(strides=(1,), yolox=True)
            [corners] = by_cell(lambda logits, size: [head.boxes(logits[0], size)], [boxes])
            near, far = grid.in_pixels(corners[..., :2]), grid.in_pixels(corners[..., 2:])
            boxes = jnp.concatenate([(near + far) / 2, far - near], 2)
        return jnp.concatenate([boxes, jax.nn.sigmoid(objectness), jax.nn.sigmoid(classes)], 2)


@dataclasses.dataclass(frozen=True)
class _Loss:
    head: AnchorFree

    def __call__(self, logits: Outputs, boxes: jax.Array, labels: jax.Array, size: Size) -> dict[str, jax.Array]:
        codes, objectness, classes = logits
        return self.head.loss((codes, classes, objectness), boxes, labels, size)


def loss(evidence: Evidence, decode: object) -> _Loss:
    return _Loss(AnchorFree(strides=tuple(map(evidence.stride_of, evidence.maps(0))), yolox=True))


def refitted(evidence: Evidence, decode: object, refit: Refit, size: Size) -> Graph:
    tail = _Tail(is_decoded=not isinstance(decode, Undecoded))
    levels = heads.proven_levels(evidence, lambda widths: len(widths) == 3 and widths[:2] == (4, 1), tail)
    editor = heads.resized_body(evidence, levels, size)
    levels = heads.with_filters(editor, levels, 2, refit.kept, RARE_OBJECT if refit.keeps_any else _NEW_CLASS)
    return with_tail(editor.finished().replace(outputs=()), levels, tail, evidence.graph.outputs[0])


FAMILY = Family(
    read,
    "[1, cells, 5 + classes], with objectness",
    YOLOX_PIXELS | {"best_class": True},
    deviation=(0.03, 40),  # Weights from before August 2021 take ImageNet's pixels, and reach hundreds.
    refitting=Refitting(refitted, loss),
)
