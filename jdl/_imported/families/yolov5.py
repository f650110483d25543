"""YOLOv5, YOLOv6 and YOLOv7, with masks or landmarks too, and their raw maps."""

import re

from jdl._imported.columns import Columns
from jdl._imported.evidence import Evidence, MisfitError, expect
from jdl._imported.family import Family, Reading
from jdl._imported.raw_maps import raw_maps
from jdl._imported.tables import table_of, with_extras
from jdl._tasks.anchor_free import ULTRALYTICS_PIXELS


def read(evidence: Evidence) -> Reading:
    if len(evidence.shapes) > 1 and all(len(shape) > 3 for shape in evidence.shapes):
        return Reading(raw_maps(evidence, new_coords=True))
    expect(len(evidence.sheets) == 1)  # Older exports also return the raw maps.
    [sheet] = evidence.sheets
    # Landmarks come before the classes, and mask coefficients and keypoints with a confidence after them.
    match = re.match("....[sc](?P<landmarks>(dd)*)(?P<classes>s+|c)", sheet.kinds)
    if not match or not sheet.grid:
        raise MisfitError
    is_yolov6 = sheet.kinds[4] == "c" and sheet.probes.zero[0, 4] == 1
    expect(is_yolov6 or (sheet.kinds[4] == "s" and sheet.grid[0].anchors > 1))
    expect(not match["landmarks"] or match.end() == sheet.width)
    scores = Columns.of(sheet, *match.span("classes"))
    table = table_of(evidence, sheet, 0, scores, objectness=None if is_yolov6 else Columns.of(sheet, 4, 5))
    table = with_extras(evidence, table, sheet, *(match.span("landmarks") if match["landmarks"] else [match.end()]))
    return Reading(table, {"task": table.task})


FAMILY = Family(
    read,
    "[1, anchors * cells, 5 + classes + extras] with decoded boxes, or raw maps",
    ULTRALYTICS_PIXELS | {"best_class": True},
    is_named_by=lambda metadata: {"names", "stride"} <= metadata.keys() and "task" not in metadata,
    deviation=(0.03, 100),
)
