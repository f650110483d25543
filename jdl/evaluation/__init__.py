"""Mean average precision, by Darknet's protocol and by COCO's."""

from jdl.evaluation._darknet import PROTOCOL
from jdl.evaluation._evaluate import Evaluation, evaluate, judge_all, require_objects, summarise

__all__ = ["PROTOCOL", "Evaluation", "evaluate", "judge_all", "require_objects", "summarise"]
