"""Scores a detector, or its detections, on a data set."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jdl._base import checks
from jdl._base.detector import require_spec
from jdl._base.errors import DataError, JdlError
from jdl._base.files import PathLike
from jdl._images.resizing import Size
from jdl._tasks import Instances, Task, task_named
from jdl.data import (
    Alphabetical,
    Dataset,
    Example,
    Labels,
    Unnamed,
    are_numbers,
    describe,
    match_classes,
    pixels_of,
    refuse_guessed_order,
    report_overlap,
    split_name,
    task_of,
)
from jdl.evaluation import _coco, _darknet
from jdl.evaluation._folder import check_folder, write_report
from jdl.evaluation._judging import as_scored, candidates, finder, report_on
from jdl.evaluation._report import Evaluation
from jdl.inference import Detections, Predictor, compiled_detector, for_inference, instances_of


def evaluate(
    model: Callable[..., Any],
    data: PathLike | Dataset,
    *,
    split: str | None = None,
    names: Sequence[str] | None = None,
    task: str | None = None,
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
        task: by default the model's, which is scored by mask IoU, OKS or exact rotated IoU. "detect" scores the upright
            boxes of any model.
        coco: also score by COCO's protocol, as Darknet does for its published figures. This needs the `train` extra.
        out: a folder for report.json and three figures: the precision-recall curves, the confusion matrix, and the
            images with the most errors. An earlier report there is replaced.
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
    log = log or (lambda _: None)
    if out is not None:
        check_folder(Path(out), log)
    predictor = model if isinstance(model, Predictor) else for_inference(model)
    spec = require_spec("evaluate", predictor)
    task = task or spec.task
    checks.choice("evaluate", "task", task, list(dict.fromkeys([spec.task, "detect"])))
    if coco:
        _coco.CocoScorer(task_named(task), ())  # refuses before the data is read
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
        labels = Labels(data, split, preferred=("val", "test"), task=task)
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
    if names and _are_matched_by_name(names, dataset.names):
        _require_same_classes(dataset, names)
    elif isinstance(dataset.names, Alphabetical):
        refuse_guessed_order(dataset.names, dataset.source)
    require_objects(dataset)
    for line in describe(dataset, "Scoring"):
        log(line)
    report_overlap(dataset, others, log)

    rules = task_of(dataset, task)
    scorer = _coco.CocoScorer(rules, dataset.names) if coco else None
    images = []
    for position, example, found in candidates(predictor, dataset, range(len(dataset)), task):
        size = found.view.image
        images.append(_darknet.judge(position, as_scored(found), example, rules, size))
        if scorer:
            found = found.select(_coco.MIN_SCORE, _coco.NMS_OVERLAP)
            scorer.add(example, found.where(_coco.counted_by_coco(found.class_id, rules)).in_pixels(), size)
        if on_picture:
            on_picture(len(images), len(dataset))
    report = report_on(dataset, images, finder(predictor, dataset, task), task, scorer.scores() if scorer else None)
    if out is not None:
        write_report(report, Path(out))
    return report.evaluation


def score(
    detections: Iterable[Detections], dataset: Dataset, *, coco: bool = False, out: PathLike | None = None
) -> Evaluation:
    """Scores detections from anywhere, by the data set's task, as `evaluate` scores a model's.

    `evaluate` takes what `jdl.detect` gives with `score_threshold=0.005`, `iou_threshold=0.45` (if the model needs
    NMS), `best_class=False` and the model's own `size`. A higher threshold lowers the mAP.

    Args:
        detections: one `Detections` for each example, in its image's pixels. With `names`, their classes are matched
            to the data set's by name, and otherwise by number.
        dataset: a `jdl.data.Dataset`.
        coco: also score by COCO's protocol. This needs the `train` extra.
        out: a folder for the report, as in `evaluate`.

    Example:
        >>> example = jdl.data.Example(np.zeros((40, 80), np.uint8), [[0.25, 0.5, 0.75, 1.0]], [0])
        >>> found = jdl.Detections(np.array([[0, 0, 9, 9], [21, 20, 60, 39]]), np.array([0.9, 0.6]), np.array([0, 0]))
        >>> jdl.score([found], jdl.data.Dataset([example], ["cat"])).map50
        0.5
    """
    if not isinstance(dataset, Dataset):
        raise JdlError(f"score: takes detections and then what jdl.data.load gave, not a {type(dataset).__name__}")
    if out is not None:
        check_folder(Path(out), lambda _: None)
    task = task_of(dataset, dataset.task)
    scorer = _coco.CocoScorer(task, dataset.names) if coco else None
    given = [detections] if isinstance(detections, Detections) else list(detections)
    if len(given) != len(dataset):
        raise DataError(f"score: {dataset.source} has {len(dataset):,} images, but there are {len(given):,} Detections")

    def above(position: int, floor: float = _darknet.MIN_SCORE) -> Instances:
        found = _in_classes_of(dataset, given[position], task)
        order = np.argsort(-found.scores, kind="stable")
        return found.take(order[found.scores[order] > floor])

    images = []
    for position in range(len(dataset)):
        example, found = dataset.examples[position], above(position)
        size = _size_of(given[position], example, dataset, position)
        images.append(_darknet.judge(position, found, example, task, size))
        if scorer:
            scorer.add(example, above(position, _coco.MIN_SCORE), size)
    report = report_on(dataset, images, above, task.name, scorer.scores() if scorer else None)
    if out is not None:
        write_report(report, Path(out))
    return report.evaluation


def _size_of(found: Detections, example: Example, dataset: Dataset, position: int) -> Size:
    """Masks bring their own size, and other libraries give them at that of the network's input."""
    if found.image_size and found.cropped_masks is None:
        return found.image_size
    height, width = pixels_of(example, dataset).shape[:2]
    if len(found) and found.image_size and tuple(found.image_size) != (height, width):
        raise DataError(
            f"score: image {position} is {width}x{height}, but its masks are "
            f"{found.image_size[1]}x{found.image_size[0]}. They must be in the image's own pixels"
        )
    return height, width


def _in_classes_of(dataset: Dataset, given: Detections, task: Task) -> Instances:
    if not isinstance(given, Detections):
        raise JdlError(f"score: takes a jdl.Detections for each image, not a {type(given).__name__}")
    found = instances_of(given)
    if len(found) and task.name not in ("detect", found.task.name):
        raise DataError(f"score: {dataset.source} has {task.noun}, but the detections have none")
    if not np.isfinite(found.boxes).all() or not (np.abs(found.scores - 0.5) < 0.52).all():
        raise DataError("score: boxes must be finite, and scores from 0 to 1")
    if len(found) and np.abs(found.boxes).max() <= 1 and (found.boxes % 1).any() and given.image_size is None:
        raise DataError("score: these boxes look like fractions; Detections are in the image's pixels")
    places = _places(tuple(given.names or ()), tuple(dataset.names))
    for label in np.unique(found.labels).tolist():
        if label not in places:
            name = given.names[label] if given.names and label in range(len(given.names)) else label
            raise DataError(f"score: {dataset.source} has no class {name!r}. Pass the model's names to jdl.data.load")
    labels = np.array([places[label] for label in found.labels.tolist()], int)
    found = found.replace(labels=labels).take(labels >= 0)
    return found.only_boxes() if task.name == "detect" else found


@functools.lru_cache(4)
def _places(theirs: tuple[str, ...], ours: tuple[str, ...]) -> dict[int, int]:
    """Maps the detections' classes to the data set's. An SSD's background becomes -1."""
    first = int(theirs[:1] == ("background",) and "background" not in ours)
    names = theirs[first:]
    places = match_classes(names, ours) if names and _are_matched_by_name(names, ours) else range(len(ours))
    return {at: place for at, place in enumerate([*[-1] * first, *places]) if place is not None}


def _are_matched_by_name(theirs: Sequence[str], ours: Sequence[str]) -> bool:
    """Numbers stand in for no names, unless the other side has them too."""
    return bool(set(theirs) & set(ours)) or not (are_numbers(theirs) or are_numbers(ours))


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
    if not dataset.is_lazy and not any(len(example.labels) for example in dataset.examples):
        raise DataError(f"{dataset.source}: none of its images has an object")
