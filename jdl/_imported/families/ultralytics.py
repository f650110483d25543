"""Ultralytics' exports from YOLOv5u to YOLO26, for every task, and others with their head, such as YOLOv9's."""

import re

from jdl._imported.columns import Columns
from jdl._imported.evidence import Evidence, MisfitError, expect
from jdl._imported.family import GREY, Family, Reading
from jdl._imported.tables import is_from_distances, table_of, with_extras, with_labels


def read(evidence: Evidence) -> Reading:
    expect(len(evidence.sheets) == 1)
    [sheet] = evidence.sheets
    maps = evidence.maps(sheet.output)
    # An end-to-end head has chosen its best rows, and gives each one score and its class.
    match = re.match("....(s+)" if sheet.grid else "....(s)[ic]", sheet.kinds)
    if not match or not maps or any(level.anchors > 1 for level in sheet.grid):
        raise MisfitError
    table = table_of(evidence, sheet, 0, Columns.of(sheet, *match.span(1)))
    expect(is_from_distances(table, sheet), "its boxes are not made of distances to their sides")
    table = with_extras(evidence, table if sheet.grid else with_labels(table, sheet, 5), sheet, match.end())
    said = table.task if evidence.graph.logits else evidence.graph.metadata.get("task", table.task)
    expect(said == table.task, f"its metadata has the task {said!r}, but its outputs are those of {table.task!r}")
    spec = {"task": table.task, "nms": bool(sheet.grid)}
    if evidence.is_dynamic:
        return Reading(table, spec | {"pad_to_multiple": max(map(evidence.stride_of, maps))})
    return Reading(table, spec)


FAMILY = Family(
    read,
    "[1, 4 + classes + extras, cells] or [1, rows, 6 + extras], with decoded boxes",
    {"letterbox": "centred", "pad_value": GREY, "best_class": True},
    is_named_by=lambda metadata: {"names", "stride"} <= metadata.keys(),
    deviation=(0.03, 100),
)
