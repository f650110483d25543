"""YOLOX, with or without the decoding in the graph."""

import dataclasses
import re

import jax
import jax.numpy as jnp

from jdl._imported.columns import Columns, Decoded, Levels, Outputs, corners_in_fractions, find_levels
from jdl._imported.evidence import Evidence, Size, expect
from jdl._imported.family import BYTES, GREY, Family, Reading
from jdl._imported.tables import is_from_distances, table_of


@dataclasses.dataclass(frozen=True)
class Undecoded:
    """Offsets from the cells' corners and the logarithms of sizes, in strides, then objectness and the classes."""

    rows: Levels

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        y = self.rows(outputs, size)
        cells, strides = self.rows.cells(size)
        boxes = corners_in_fractions(cells + y[..., :2] * strides, jnp.exp(y[..., 2:4]) * strides, size)
        return boxes, y[..., 4:5] * y[..., 5:]

    def score_bounds(self, outputs: Outputs) -> jax.Array:
        return self.rows.parts[0](outputs)[..., 4]


def read(evidence: Evidence) -> Reading:
    expect([*map(len, evidence.shapes)] == [3])
    [sheet] = evidence.sheets
    expect(re.fullmatch("....ss+", sheet.kinds) and {level.anchors for level in sheet.grid} == {1})
    if rows := find_levels(evidence, "llllss+"):
        return Reading(Undecoded(rows))
    table = table_of(evidence, sheet, 0, Columns.of(sheet, 5), objectness=Columns.of(sheet, 4, 5))
    expect(not is_from_distances(table, sheet), "its boxes are made of distances to their sides")
    return Reading(table)


FAMILY = Family(
    read,
    "[1, cells, 5 + classes], with objectness",
    {"letterbox": "top_left", "pad_value": GREY, "bgr": True, **BYTES, "best_class": True},
    deviation=(0.03, 40),  # Weights from before August 2021 take ImageNet's pixels, and reach hundreds.
)
