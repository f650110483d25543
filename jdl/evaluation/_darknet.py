"""The protocol of Darknet's `detector map`, with any task's measure of overlap."""

from typing import NamedTuple

import numpy as np

from jdl._backend.overlaps import intersection_and_union
from jdl._images.resizing import Size
from jdl._tasks import Instances, Task
from jdl.data import Example, ignored_of, objects_of

MIN_SCORE = 0.005
NMS_OVERLAP = 0.45
MIN_OVERLAP = 0.5
FALSE = -1
EXCUSED = -2  # it found a difficult object or a member of a crowd


def protocol(task: Task) -> str:
    return (
        f"Darknet's protocol: {task.overlap_name} above {MIN_OVERLAP}, area under the precision envelope, "
        f"scores above {MIN_SCORE}, NMS at {NMS_OVERLAP}"
    )


class Judged(NamedTuple):
    """All that the scores need of one image."""

    position: int
    truths: np.ndarray  # their classes
    labels: np.ndarray  # of the detections, best first
    scores: np.ndarray
    matches: np.ndarray  # the index of the truth that each hits, or FALSE, or EXCUSED
    confusions: np.ndarray  # rows of a false detection, a truth of another class that it covers, and their overlap

    def rows(self) -> np.ndarray:
        """Returns (class, score, 1 for a hit) for each detection that counts."""
        return np.stack([self.labels, self.scores, self.matches >= 0], 1).astype(np.float32)[self.matches != EXCUSED]


def truths_of(example: Example, task: Task, size: Size) -> tuple[Instances, list[Instances]]:
    """Returns the objects that are scored, and groups of those that are not."""
    objects = objects_of(example, task, size)
    is_scored = task.is_scored(objects)
    return objects.take(is_scored), [ignored_of(example, task, size), objects.take(~is_scored).only_boxes()]


def judge(position: int, found: Instances, example: Example, task: Task, size: Size) -> Judged:
    """Each detection claims the truth that it overlaps most. The first claim is a hit, and a later one is false."""
    truths, unscored = truths_of(example, task, size)
    overlaps = _overlaps(found, truths, size)
    is_own = found.labels[:, None] == truths.labels
    own = np.c_[np.where(is_own, overlaps, 0), np.zeros(len(found))]
    truth, is_claim = own.argmax(1), own.max(1) > MIN_OVERLAP
    hits = np.flatnonzero(is_claim)[np.unique(truth[is_claim], return_index=True)[1]]
    is_excused = _is_in_a_crowd(found, unscored[0].take(example.is_crowd))
    for others in unscored:
        is_near = (_overlaps(found, others, size) > MIN_OVERLAP) & (found.labels[:, None] == others.labels)
        is_excused |= is_near.any(1) & ~is_claim
    matches = np.where(is_excused, EXCUSED, FALSE)
    matches[hits] = truth[hits]
    pairs = np.nonzero((overlaps > MIN_OVERLAP) & ~is_own & (matches == FALSE)[:, None])
    confusions = np.column_stack([*pairs, overlaps[pairs]]).astype(np.float32)
    return Judged(position, truths.labels, found.labels, found.scores.astype(np.float32), matches, confusions)


def _overlaps(found: Instances, truths: Instances, size: Size) -> np.ndarray:
    return (
        truths.task.overlaps(found, truths, size) if len(found) and len(truths) else np.zeros((len(found), len(truths)))
    )


def _is_in_a_crowd(found: Instances, crowds: Instances) -> np.ndarray:
    """As in COCO, the overlap with a crowd is measured against the detection's own area."""
    shared, _ = intersection_and_union(found.boxes[:, None], crowds.boxes[None])
    areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(1, keepdims=True)
    return ((found.labels[:, None] == crowds.labels) & (shared > MIN_OVERLAP * areas)).any(1)


def to_rows(images: list[Judged]) -> np.ndarray:
    """Packs records into one array, which hosts can exchange. A row is a position, a kind, and three values."""
    rows = [np.zeros((0, 5))]
    for each in images:
        parts = np.zeros((1, 3)), each.truths[:, None].repeat(3, 1), np.c_[each.labels, each.scores, each.matches]
        rows += [
            np.c_[[(each.position, kind)] * len(part), part]
            for kind, part in enumerate((*parts, each.confusions))
            if len(part)
        ]
    return np.concatenate(rows).astype(np.float32)


def from_rows(rows: np.ndarray) -> list[Judged]:
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    images = []
    for own in np.split(rows, np.flatnonzero(rows[:, 1] == 0))[1:]:
        truths, found, confusions = (own[own[:, 1] == kind, 2:] for kind in (1, 2, 3))
        labels, matches = found[:, ::2].T.astype(int)
        images.append(Judged(int(own[0, 0]), truths[:, 0].astype(int), labels, found[:, 1], matches, confusions))
    return images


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
