"""Runs a detector over a data set and scores it."""

import collections
import dataclasses
import heapq
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jdl._base.detector import require_spec
from jdl._base.errors import DataError, JdlError
from jdl._base.files import PathLike
from jdl.data import (
    Alphabetical,
    Dataset,
    Example,
    Labels,
    Unnamed,
    are_numbers,
    describe,
    match_classes,
    objects_per_class,
    pixels_of,
    refuse_guessed_order,
    report_overlap,
    split_name,
)
from jdl.evaluation import _coco, _darknet
from jdl.evaluation._errors import Outcome
from jdl.evaluation._folder import check_folder, write_report
from jdl.evaluation._report import Evaluation, Report
from jdl.evaluation._thresholds import Curve
from jdl.inference import (
    SCORE_THRESHOLD,
    Candidates,
    Detections,
    Predictor,
    compiled_detector,
    for_inference,
    or_raise,
    scan,
)

_WORST = 6  # images


def evaluate(
    model: Callable[..., Any],
    data: PathLike | Dataset,
    *,
    split: str | None = None,
    names: Sequence[str] | None = None,
    coco: bool = False,
    out: PathLike | None = None,
    skip_bad: bool = False,
    skip_unknown: bool = False,
    on_picture: Callable[[int, int], None] | None = None,
    stretch_contrast: bool = False,
    log: Callable[[str], None] | None = None,
) -> Evaluation:
    """Measures a detector's mean average precision, and its precision and recall at the threshold with the best F1.

    Args:
        model: a model with a `detector_spec`, or a `Predictor`.
        data: a `Dataset`, or a path as in `jdl.data.load`.
        split: by default the only one, or else "val", or else "test". A training split must be asked for.
        names: the model's classes, without an SSD's background; by default its `class_names`. Without any, the data
            set's classes are taken to be the model's, in the same order.
        coco: also score by COCO's protocol, as Darknet does for its published figures. This needs the `train` extra.
        out: a folder for report.json and three figures: the precision-recall curves, the confusion matrix, and the
            images with the most errors. An earlier report there is replaced. This needs the `train` extra.
        skip_bad: leave out the images that have a fault, with a warning, instead of raising.
        skip_unknown: leave out the objects of classes that the model lacks, with a warning, and keep their images.
        on_picture: is called with the number of images done and their total.
        stretch_contrast: spread a 16-bit image's values, from its lowest to its highest, over the whole range.
            A model that was trained so does it unasked.
        log: takes the lines that say which folders, images and objects were found.

    Example:
        >>> jdl.demo.write_scenes(tmp_path / "scenes", 10)
        >>> jdl.evaluate(jdl.load("demo"), tmp_path / "scenes", split="train").map50 > 0.95
        True
    """
    if coco:
        _coco.library()
    log = log or (lambda _: None)
    if out is not None:
        check_folder(Path(out), log)
    predictor = model if isinstance(model, Predictor) else for_inference(model)
    spec = require_spec("evaluate", predictor)
    background = spec.background
    classes = compiled_detector(predictor).classes - background
    stretch_contrast = stretch_contrast or spec.stretch_contrast
    if isinstance(data, Dataset) and (split is not None or names is not None or skip_unknown):
        raise JdlError("evaluate: split, names and skip_unknown go to jdl.data.load; a Dataset has been read already")
    if names is None and predictor.names is not None:
        names = predictor.names[background:]
    if names is not None and len(names) != classes:
        raise DataError(f"evaluate: there are {len(names)} names, but the model has {classes} classes")
    if isinstance(data, Dataset):
        dataset = dataclasses.replace(data, stretch_contrast=data.stretch_contrast or stretch_contrast)
        others = {}
    else:
        labels = Labels(data, split, preferred=("val", "test"))
        if split is None and labels.split in ("train", "trainval") and not _is_one_split(Path(data), labels.split):
            raise DataError(
                f"{data}: has no validation or test split. To score the training images, which flatters a model, "
                f'give --split {labels.split} (split="{labels.split}")'
            )
        dataset = labels.dataset(_classes_to_read(labels, names, classes), skip_bad, skip_unknown, stretch_contrast)
        others = labels.other_images()
    if len(dataset.names) != classes:
        raise DataError(
            f"{dataset.source}: has {len(dataset.names)} classes, but the model has {classes}. "
            "Give the model's names (--names), so that they can be matched"
        )
    # Numbers stand in for no names, unless the other side has them too.
    if names and (set(names) & set(dataset.names) or not (are_numbers(names) or are_numbers(dataset.names))):
        _require_same_classes(dataset, names)
    elif isinstance(dataset.names, Alphabetical):
        refuse_guessed_order(dataset.names, dataset.source)
    require_objects(dataset)
    for line in describe(dataset, "Scoring"):
        log(line)
    report_overlap(dataset, others, log)

    detections = []
    for_coco = []
    for selected, found in detect_all(predictor, dataset, dataset.examples):
        detections.append(selected)
        for_coco += [_coco.select(found)] if coco else []
        if on_picture:
            on_picture(len(detections), len(dataset))
    report = report_on(dataset, detections, _coco.coco_scores(dataset, for_coco) if coco else None)
    if out is not None:
        write_report(report, Path(out))
    return report.evaluation


def _classes_to_read(labels: Labels, names: Sequence[str] | None, count: int) -> Sequence[str] | None:
    """The model's names. If it has none, the data set's own, which None stands for, or else numbers."""
    # A model that was trained on unnamed classes has their numbers for names.
    if names is not None and (not are_numbers(names) or set(names) & set(labels.classes)):
        return names
    if len(labels.classes) != count == len(labels.with_parents):
        return labels.with_parents  # The model's trainer counted Roboflow's parent category as a class.
    return Unnamed(count) if are_numbers(labels.classes) else None


def _is_one_split(path: Path, split: str) -> bool:
    """Whether the user has named the split itself, as in train.txt, train/ or instances_train2017.json."""
    return path.suffix.lower() in (".txt", ".json") or split_name(path.stem) == split


def _require_same_classes(dataset: Dataset, names: Sequence[str]) -> None:
    for index, (name, place) in enumerate(zip(dataset.names, match_classes(dataset.names, names), strict=True)):
        if place != index and name != names[index]:
            theirs = "the model has no such class" if place is None else f"the model's class {place}"
            raise DataError(
                f"{dataset.source}: {name!r} is its class {index}, but {theirs}. "
                "Pass the model's names to jdl.data.load"
            )


def require_objects(dataset: Dataset) -> None:
    if not any(len(example.labels) for example in dataset.examples):
        raise DataError(f"{dataset.source}: none of its images has an object")


def detect_all(
    predictor: Predictor, dataset: Dataset, examples: Sequence[Example]
) -> Iterator[tuple[Detections, Candidates]]:
    """Yields each image's detections by Darknet's protocol, and its candidates. Classes are the data set's.

    The network runs in the caller's thread, and so under the caller's JAX settings.
    """
    detector = compiled_detector(predictor)
    detector = detector._replace(decoders=detector.decoders[-1:])  # At so low a threshold, every box must be decoded.
    first = int(detector.spec.background)
    for result in scan(detector, examples, lambda example: pixels_of(example, dataset), _coco.MIN_SCORE):
        found = or_raise(result).found
        found = found._replace(class_id=found.class_id - first, names=None).where(found.class_id >= first)
        yield _darknet.select(found), found


def report_on(dataset: Dataset, found: Sequence[Detections], coco: _coco.CocoScores | None = None) -> Report:
    """Takes each image's detections, in fractions and best first."""
    images = list(zip(dataset.examples, found, strict=True))
    rows = np.concatenate([_darknet.judge(each, example) for example, each in images])
    scores = summarise(dataset, rows)
    threshold = scores.overall.threshold or SCORE_THRESHOLD
    outcomes = [Outcome.of(index, example, each, threshold) for index, (example, each) in enumerate(images)]
    counts = collections.Counter(pair for outcome in outcomes for pair in outcome.pairs())
    order = sorted(counts, key=lambda pair: [len(dataset.names) if each is None else each for each in pair])
    evaluation = dataclasses.replace(scores, confusion={pair: counts[pair] for pair in order}, coco=coco)
    worst = heapq.nlargest(_WORST, (each for each in outcomes if each.errors), lambda each: each.errors)
    return Report(evaluation, dataset, rows, threshold, worst)


def summarise(dataset: Dataset, rows: np.ndarray) -> Evaluation:
    """The scores that follow from the judged rows of all images."""
    objects = tuple(objects_per_class(dataset))
    classes = list(zip(_darknet.by_class(rows, len(objects)), objects, strict=True))
    return Evaluation(
        source=dataset.source,
        pictures=len(dataset),
        overall=Curve.of(rows, sum(objects)).best(),
        names=tuple(dataset.names),
        objects=objects,
        ap50=tuple(_darknet.average_precision(*each) for each in classes),
        per_class=tuple(Curve.of(*each).best() for each in classes),
    )
