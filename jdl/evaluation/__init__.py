"""Mean average precision by Darknet's protocol and by COCO's, and a report of what a detector gets wrong."""

from jdl.evaluation._darknet import PROTOCOL
from jdl.evaluation._evaluate import detect_all, evaluate, report_on, require_objects
from jdl.evaluation._folder import REPORT_FILES, write_report
from jdl.evaluation._report import Evaluation, Report, as_json

__all__ = [
    "PROTOCOL",
    "REPORT_FILES",
    "Evaluation",
    "Report",
    "as_json",
    "detect_all",
    "evaluate",
    "report_on",
    "require_objects",
    "write_report",
]
