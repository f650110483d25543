"""The protocol of Darknet's `detector map`."""

from collections.abc import Iterable

import numpy as np

from jdl._backend.overlaps import plain_iou
from jdl.data import Example
from jdl.inference import Candidates, Detections

MIN_SCORE = 0.005
NMS_OVERLAP = 0.45
MIN_OVERLAP = 0.5
PROTOCOL = (
    f"Darknet's protocol: IoU above {MIN_OVERLAP}, area under the precision envelope, "
    f"scores above {MIN_SCORE}, NMS at {NMS_OVERLAP}"
)


def select(found: Candidates) -> Detections:
    return found.select(MIN_SCORE, NMS_OVERLAP)


def judge(found: Detections, example: Example) -> np.ndarray:
    """Rows of (class, score, 1 for a hit), for detections in fractions, best first.

    Each claims the truth that it overlaps most. The first claim is a hit; a later one has no second choice.
    """
    truth, overlap = _nearest(found, example.boxes, example.labels)
    claims = np.flatnonzero(overlap > MIN_OVERLAP)
    hit = np.zeros(len(found))
    hit[claims[np.unique(truth[claims], return_index=True)[1]]] = 1
    excused = (overlap <= MIN_OVERLAP) & (_nearest(found, example.ignored, example.ignored_labels)[1] > MIN_OVERLAP)
    return np.stack([found.class_id, found.confidence, hit], 1).astype(np.float32)[~excused]


def _nearest(found: Detections, boxes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not len(labels):
        return np.zeros(len(found), int), np.zeros(len(found))
    overlaps = np.where(found.class_id[:, None] == labels, plain_iou(found.xyxy[:, None], boxes[None]), 0)
    return overlaps.argmax(1), overlaps.max(1)


def average_precisions(rows: np.ndarray, truths: Iterable[int]) -> list[float]:
    """Computes each class's AP from the rows of all images. A class without truths scores 0."""
    rows = rows[np.lexsort((rows[:, 2], -rows[:, 1], rows[:, 0]))]  # ties must not depend on the images' order
    result = []
    for label, count in enumerate(truths):
        hits = rows[slice(*np.searchsorted(rows[:, 0], [label, label + 1])), 2].astype(float)
        precision = hits.cumsum() / np.arange(1, len(hits) + 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        result.append(float(envelope @ hits / max(count, 1)))
    return result
