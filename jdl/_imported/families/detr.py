"""The real-time DETRs: RT-DETR, D-FINE, DEIM and RF-DETR. They predict each object once, so they need no NMS."""

import re
from collections.abc import Mapping

from jdl._imported.columns import Columns
from jdl._imported.evidence import Evidence, MisfitError, expect
from jdl._imported.family import IMAGENET_RGB, Family, Reading
from jdl._imported.tables import Table, table_of, with_labels

# The orders in which exporters put the columns of one output.
_ROWS = (
    "(?P<box>....)(?P<scores>s)(?P<label>[ic])",
    "(?P<label>[ic])(?P<scores>s)(?P<box>....)",
    "(?P<label>[ic])(?P<box>....)(?P<scores>s)",
    "(?P<box>....)(?P<scores>s+)",
)


def _table(evidence: Evidence) -> Table:
    if len(evidence.sheets) == 1:
        [sheet] = evidence.sheets
        for match in filter(None, (re.fullmatch(pattern, sheet.kinds) for pattern in _ROWS)):
            table = table_of(evidence, sheet, match.start("box"), Columns.of(sheet, *match.span("scores")))
            return with_labels(table, sheet, match.start("label")) if "label" in match.groupdict() else table
    expect(len({sheet.rows for sheet in evidence.sheets}) == 1)
    # Boxes from a sigmoid look like scores, so those of four classes are told by their place.
    boxes = next((sheet for sheet in evidence.sheets if sheet.width == 4 and sheet.kinds != "llll"), None)
    others = {"".join(set(sheet.kinds)): sheet for sheet in evidence.sheets if sheet is not boxes}
    if boxes is None or len(others) != len(evidence.sheets) - 1:
        raise MisfitError
    if others.keys() in ({"s", "i"}, {"s", "c"}):
        table = table_of(evidence, boxes, 0, Columns.of(others.pop("s")))
        return with_labels(table, others.popitem()[1], 0)
    expect(others.keys() in ({"s"}, {"l"}))
    expect(
        "s" in others or evidence.has("GridSample"), "the first DETRs' logits need a softmax, which jdl does not add"
    )
    return table_of(evidence, boxes, 0, Columns.of(others.get("s") or others["l"]), has_logits="l" in others)


def _is_of_ultralytics(metadata: Mapping[str, str]) -> bool:
    return {"names", "task"} <= metadata.keys()


def read(evidence: Evidence) -> Reading:
    expect(len(evidence.sheets) == len([shape for shape in evidence.shapes if len(shape) > 1]))
    expect(not evidence.maps())
    # Those with a vision transformer as their backbone keep its pixels.
    has_patches = any(
        node.op == "Conv" and min(node.attributes.get("strides", [1])) >= 14 for node in evidence.graph.nodes
    )
    rules = {"best_class": True} if _is_of_ultralytics(evidence.graph.metadata) else {}
    return Reading(_table(evidence), (IMAGENET_RGB if has_patches else {}) | rules)


FAMILY = Family(
    read,
    "boxes [1, queries, 4] with their scores and labels, or with their logits",
    {"nms": False},
    is_named_by=_is_of_ultralytics,
)
