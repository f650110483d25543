"""Mean average precision by Darknet's protocol and by COCO's, and a report of what a detector gets wrong."""

from jdl.evaluation._darknet import from_rows, protocol, to_rows
from jdl.evaluation._evaluate import evaluate, require_objects, score
from jdl.evaluation._folder import REPORT_FILES, write_report
from jdl.evaluation._judging import finder, judged, report_on
from jdl.evaluation._report import Evaluation, Report, as_json

__all__ = [
    "REPORT_FILES",
    "Evaluation",
    "Report",
    "as_json",
    "evaluate",
    "finder",
    "from_rows",
    "judged",
    "protocol",
    "report_on",
    "require_objects",
    "score",
    "to_rows",
    "write_report",
]
