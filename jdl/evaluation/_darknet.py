"""The protocol of Darknet's `detector map`."""

import numpy as np

from jdl._backend.overlaps import intersection_and_union, plain_iou
from jdl.data import Example
from jdl.inference import Candidates, Detections

MIN_SCORE = 0.005
NMS_OVERLAP = 0.45
MIN_OVERLAP = 0.5
PROTOCOL = (
    f"Darknet's protocol: IoU above {MIN_OVERLAP}, area under the precision envelope, "
    f"scores above {MIN_SCORE}, NMS at {NMS_OVERLAP}"
)
FALSE = -1
EXCUSED = -2  # it found a difficult object or a member of a crowd


def select(found: Candidates) -> Detections:
    return found.select(MIN_SCORE, NMS_OVERLAP)


def match(found: Detections, example: Example) -> np.ndarray:
    """For each detection, the index of the object that it hits, or FALSE, or EXCUSED. They come best first.

    Each claims the truth that it overlaps most. The first claim is a hit; a later one has no second choice.
    """
    truth, overlap = _nearest(found, example.boxes, example.labels)
    claims = np.flatnonzero(overlap > MIN_OVERLAP)
    hits = claims[np.unique(truth[claims], return_index=True)[1]]
    excused = (overlap <= MIN_OVERLAP) & (_nearest(found, example.ignored, example.ignored_labels)[1] > MIN_OVERLAP)
    matches = np.where(excused | _is_in_a_crowd(found, example), EXCUSED, FALSE)
    matches[hits] = truth[hits]
    return matches


def judge(found: Detections, example: Example) -> np.ndarray:
    """Rows of (class, score, 1 for a hit), for detections in fractions, best first."""
    matches = match(found, example)
    return np.stack([found.class_id, found.confidence, matches >= 0], 1).astype(np.float32)[matches != EXCUSED]


def _nearest(found: Detections, boxes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not len(labels):
        return np.zeros(len(found), int), np.zeros(len(found))
    overlaps = np.where(found.class_id[:, None] == labels, plain_iou(found.xyxy[:, None], boxes[None]), 0)
    return overlaps.argmax(1), overlaps.max(1)


def _is_in_a_crowd(found: Detections, example: Example) -> np.ndarray:
    """As in COCO, the overlap with a crowd is measured against the detection's own area."""
    shared, _ = intersection_and_union(found.xyxy[:, None], example.ignored[None])
    areas = (found.xyxy[:, 2:] - found.xyxy[:, :2]).prod(1, keepdims=True)
    is_own_crowd = (found.class_id[:, None] == example.ignored_labels[None]) & example.is_crowd[None]
    return (is_own_crowd & (shared > MIN_OVERLAP * areas)).any(1)


def by_class(rows: np.ndarray, classes: int) -> list[np.ndarray]:
    """Splits the rows of all images by their class, each best first."""
    rows = rows[np.lexsort((rows[:, 2], -rows[:, 1], rows[:, 0]))]  # ties must not depend on the images' order
    return np.split(rows, np.searchsorted(rows[:, 0], range(1, classes)))


def average_precision(rows: np.ndarray, objects: int) -> float:
    """Computes one class's AP from its rows, best first. A class without objects scores 0."""
    hits = rows[:, 2].astype(float)
    precision = hits.cumsum() / np.arange(1, len(hits) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(envelope @ hits / max(objects, 1))
