"""RTMDet, and any export that ends in decoded boxes and their scores, or is cut there before its NMS."""

from jdl._imported.columns import Columns
from jdl._imported.evidence import Evidence, expect
from jdl._imported.family import IMAGENET_BGR, Family, Reading
from jdl._imported.tables import table_of


def read(evidence: Evidence) -> Reading:
    expect(len(evidence.shapes) == len(evidence.sheets) == 2)
    boxes, scores = sorted(evidence.sheets, key=lambda sheet: set(sheet.kinds) == {"s"})
    expect(set(scores.kinds) == {"s"} and (boxes.rows, boxes.width) == (scores.rows, 4))
    # An NMS may be given only the best cells. Otherwise rows with no cells are a DETR's.
    expect(boxes.grid == scores.grid and (boxes.grid or evidence.graph.convention.is_cut))
    is_reduced = scores.width == 1 and any(node.op == "ReduceMax" for node in evidence.tail(scores.output))
    expect(not is_reduced, "it has each box's best score, but not its class")
    return Reading(table_of(evidence, boxes, 0, Columns.of(scores)))


FAMILY = Family(
    read,
    "decoded boxes [1, cells, 4] and scores [1, cells, classes] from a sigmoid",
    {"letterbox": "top_left", "pad_value": 114 / 255, **IMAGENET_BGR},
    deviation=(0.2, 100),
)
