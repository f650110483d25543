"""Runs a detector over a data set and scores it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jdl._base.ahead import ahead
from jdl._base.detector import count_classes
from jdl._base.errors import DataError, JdlError, warn
from jdl._base.files import PathLike
from jdl.data import (
    Alphabetical,
    Dataset,
    Example,
    Labels,
    Unnamed,
    are_numbers,
    describe,
    objects_per_class,
    pixels_of,
    report_overlap,
    split_name,
    warn_of_guessed_order,
)
from jdl.evaluation import _coco, _darknet
from jdl.inference import Candidates, Predictor, candidates, for_inference, network_input, spec_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What `evaluate` returns.

    Attributes:
        map50: the mean of `ap50` over ALL classes, as in Darknet, where one without objects scores 0.
        names, objects, ap50: for each class its name, its number of objects, and its average precision.
        source, pictures: where the data came from, and how many images it has.
        protocol: how `map50` was measured, in words.
        coco: if asked for, a named tuple of `map` (over IoU 0.50 to 0.95), `map50`, `map75`, `ap` for each
            class (None where it has no objects) and `protocol`.

    Example:
        >>> result = jdl.evaluate(jdl.pretrained("demo"), jdl.data.Dataset([jdl.demo.scene(3)], jdl.demo.NAMES))
        >>> result.objects, round(result.map50, 2), result.map50_present
        ((0, 1, 2), 0.67, 1.0)
    """

    map50: float = dataclasses.field(init=False)
    source: str
    pictures: int
    names: tuple[str, ...] = dataclasses.field(repr=False)
    objects: tuple[int, ...] = dataclasses.field(repr=False)
    ap50: tuple[float, ...] = dataclasses.field(repr=False)
    protocol: str = _darknet.PROTOCOL
    coco: _coco.CocoScores | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "map50", sum(self.ap50) / len(self.ap50))

    @property
    def map50_present(self) -> float:
        """The mean over the classes that have objects."""
        return sum(self.ap50) / sum(count > 0 for count in self.objects)


def evaluate(
    model: Callable[..., Any],
    data: PathLike | Dataset,
    *,
    split: str | None = None,
    names: Sequence[str] | None = None,
    coco: bool = False,
    skip_bad: bool = False,
    on_picture: Callable[[int, int], None] | None = None,
    stretch_contrast: bool = False,
    log: Callable[[str], None] | None = None,
) -> Evaluation:
    """Measures a detector's mean average precision.

    Args:
        model: a model with a `detector_spec`, or a `Predictor`.
        data: a `Dataset`, or a path as in `jdl.data.load`.
        split: by default the only one, or else "val", or else "test".
        names: the model's classes, without an SSD's background; by default its `class_names`. Without any, the data
            set's classes are taken to be the model's, in the same order.
        coco: also score by COCO's protocol, as Darknet does for its published figures. This needs the `train` extra.
        skip_bad: leave out the images that have a fault, with a warning, instead of raising.
        on_picture: is called with the number of images done and their total.
        stretch_contrast: spread a 16-bit image's values, from its lowest to its highest, over the whole range.
        log: takes the lines that say which folders, images and objects were found.

    Example:
        >>> jdl.demo.write_scenes(tmp_path / "scenes", 10)
        >>> jdl.evaluate(jdl.pretrained("demo"), tmp_path / "scenes", split="train").map50 > 0.95
        True
    """
    if coco:
        _coco.library()
    predictor = model if isinstance(model, Predictor) else for_inference(model)
    if predictor.detector_spec is None:
        raise JdlError(predictor.why_no_detector or "evaluate: this model has no detection head, or no detector_spec")
    classes = count_classes(predictor, predictor.detector_spec)
    background = predictor.detector_spec.background
    if isinstance(data, Dataset) and (split is not None or names is not None):
        raise JdlError("evaluate: split and names go to jdl.data.load; a Dataset has been read already")
    if names is None and predictor.names is not None:
        names = predictor.names[background:]
    if names is not None and len(names) != classes:
        raise DataError(f"evaluate: there are {len(names)} names, but the model has {classes} classes")
    if isinstance(data, Dataset):
        dataset = dataclasses.replace(data, stretch_contrast=data.stretch_contrast or stretch_contrast)
        others = {}
    else:
        labels = Labels(data, split, preferred=("val", "test"))
        if split is None and labels.split == "train" != split_name(Path(data).stem):
            warn(data, "has no validation or test split, so its training images are scored")
        dataset = labels.dataset(_classes_to_read(labels, names, classes), skip_bad, stretch_contrast)
        others = labels.other_images()
    if len(dataset.names) != classes:
        raise DataError(
            f"{dataset.source}: has {len(dataset.names)} classes, but the model has {classes}. "
            "Give the model's names (--names), so that they can be matched"
        )
    if isinstance(dataset.names, Alphabetical) and not set(dataset.names) & set(names or ()):
        warn_of_guessed_order(dataset.names, dataset.source)
    _require_same_order(dataset, names or ())
    require_objects(dataset)
    log = log or (lambda _: None)
    for line in describe(dataset, "Scoring"):
        log(line)
    report_overlap(dataset, others, log)

    rows = []
    for_coco = []
    for judged, found in judge_all(predictor, dataset, dataset.examples):
        rows.append(judged)
        for_coco += [_coco.select(found)] if coco else []
        if on_picture:
            on_picture(len(rows), len(dataset))
    result = summarise(dataset, np.concatenate(rows))
    return dataclasses.replace(result, coco=_coco.coco_scores(dataset, for_coco)) if coco else result


def _classes_to_read(labels: Labels, names: Sequence[str] | None, count: int) -> Sequence[str] | None:
    """The model's names. If it has none, the data set's own, which None stands for, or else numbers."""
    # A model that was trained on unnamed classes has their numbers for names.
    if names is not None and (not are_numbers(names) or set(names) & set(labels.classes)):
        return names
    if len(labels.classes) != count == len(labels.with_parents):
        return labels.with_parents  # The model's trainer counted Roboflow's parent category as a class.
    return Unnamed(count) if are_numbers(labels.classes) else None


def _require_same_order(dataset: Dataset, names: Sequence[str]) -> None:
    for index, (name, own) in enumerate(zip(dataset.names, names, strict=False)):
        if name != own and name in names:
            raise DataError(
                f"{dataset.source}: {name!r} is its class {index}, but the model's class {names.index(name)}. "
                "Pass the model's names to jdl.data.load"
            )


def require_objects(dataset: Dataset) -> None:
    if not any(len(example.labels) for example in dataset.examples):
        raise DataError(f"{dataset.source}: none of its images has an object")


def judge_all(
    predictor: Predictor, dataset: Dataset, examples: Sequence[Example]
) -> Iterator[tuple[np.ndarray, Candidates]]:
    """Yields each image's rows for `summarise`, and its candidates with classes numbered as in the data set.

    The network runs in the caller's thread, and so under the caller's JAX settings.
    """
    spec = spec_of(predictor)

    def prepare(example: Example) -> tuple[np.ndarray, tuple[int, ...]]:
        pixels = pixels_of(example, dataset)
        return network_input(pixels, spec), pixels.shape[:2]

    with contextlib.closing(ahead(prepare, examples, threads=2)) as inputs:
        for example, prepared in zip(examples, inputs, strict=True):
            found = candidates(predictor, *prepared.result())
            found = found._replace(scores=found.scores[:, int(spec.background) :], names=None)
            yield _darknet.judge(_darknet.select(found), example), found


def summarise(dataset: Dataset, rows: np.ndarray) -> Evaluation:
    objects = tuple(objects_per_class(dataset))
    ap50 = tuple(_darknet.average_precisions(rows, objects))
    return Evaluation(
        source=dataset.source, pictures=len(dataset), names=tuple(dataset.names), objects=objects, ap50=ap50
    )
