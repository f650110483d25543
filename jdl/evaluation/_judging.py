"""From a predictor to a record of each image, and from those to a report. Training shares the images among hosts."""

import collections
import dataclasses
import heapq
from collections.abc import Iterator, Sequence

import numpy as np

from jdl._base.errors import DataError
from jdl._tasks import Instances, no_shapes
from jdl.data import Dataset, Example, objects_of, pixels_of, task_of
from jdl.evaluation import _coco, _darknet
from jdl.evaluation._darknet import Judged
from jdl.evaluation._errors import Outcome
from jdl.evaluation._report import Evaluation, Finder, Report
from jdl.evaluation._thresholds import Curve
from jdl.inference import SCORE_THRESHOLD, Candidates, Predictor, compiled_detector, or_raise, scan

_WORST = 6  # images


def candidates(
    predictor: Predictor, dataset: Dataset, positions: Sequence[int], task: str
) -> Iterator[tuple[int, Example, Candidates]]:
    """Yields each image's candidates, in the data set's classes. The network runs under the caller's JAX settings."""
    detector = compiled_detector(predictor)
    # At so low a threshold every box must be decoded, and the protocols have one input size.
    detector = detector._replace(decoders=detector.decoders[-1:], resized=None)
    first = int(detector.spec.background)
    examples: dict[int, Example] = {}

    def read(position: int) -> np.ndarray:
        examples[position] = dataset.examples[position]
        return pixels_of(examples[position], dataset)

    for position, result in zip(positions, scan(detector, positions, read, _coco.MIN_SCORE), strict=True):
        found = or_raise(result).found
        found = found._replace(class_id=found.class_id - first).where(found.class_id >= first)
        if task != found.spec.task:
            spec = dataclasses.replace(found.spec, task=task)
            found = found._replace(spec=spec, shapes=no_shapes(len(found.boxes)), shared=())
        yield position, examples.pop(position), found


def as_scored(found: Candidates) -> Instances:
    return found.select(_darknet.MIN_SCORE, _darknet.NMS_OVERLAP).in_pixels()


def judged(predictor: Predictor | None, dataset: Dataset, positions: Sequence[int], task: str) -> Iterator[Judged]:
    """With no predictor, nothing is found."""
    rules = task_of(dataset, task)
    if predictor is None:
        for position in positions:
            example = dataset.examples[position]
            yield _darknet.judge(position, objects_of(example, rules, (1, 1)).take(slice(0)), example, rules, (1, 1))
    else:
        for position, example, found in candidates(predictor, dataset, positions, task):
            yield _darknet.judge(position, as_scored(found), example, rules, found.view.image)


def finder(predictor: Predictor, dataset: Dataset, task: str) -> Finder:
    return lambda position: as_scored(next(candidates(predictor, dataset, [position], task))[2])


def report_on(
    dataset: Dataset, images: Sequence[Judged], find: Finder | None, task: str, coco: _coco.CocoScores | None = None
) -> Report:
    rules = task_of(dataset, task)
    count = len(dataset.names)
    objects = tuple(np.bincount(np.concatenate([each.truths for each in images]), minlength=count).tolist())
    if not any(objects):
        raise DataError(f"{dataset.source}: none of its images has an object with {rules.noun}")
    rows = np.concatenate([each.rows() for each in images])
    classes = list(zip(_darknet.by_class(rows, count), objects, strict=True))
    overall = Curve.of(rows, sum(objects)).best()
    threshold = overall.threshold or SCORE_THRESHOLD
    outcomes = [Outcome.of(each, threshold) for each in images]
    counts = collections.Counter(pair for outcome in outcomes for pair in outcome.pairs())
    order = sorted(counts, key=lambda pair: [count if each is None else each for each in pair])
    evaluation = Evaluation(
        source=dataset.source,
        pictures=len(dataset),
        overall=overall,
        names=tuple(dataset.names),
        objects=objects,
        ap50=tuple(_darknet.average_precision(*each) for each in classes),
        per_class=tuple(Curve.of(*each).best() for each in classes),
        confusion={pair: counts[pair] for pair in order},
        protocol=_darknet.protocol(rules),
        coco=coco,
    )
    worst = heapq.nlargest(_WORST, (each for each in outcomes if each.errors), lambda each: each.errors)
    return Report(evaluation, dataset, rows, threshold, worst, rules, find)
