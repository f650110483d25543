"""Runs a detector over a data set and scores it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jdl import data as data_sets
from jdl._detector import DetectorSpec
from jdl._errors import DataError, JdlError
from jdl._files import PathLike
from jdl.data import Dataset, Example
from jdl.data._classes import is_unnamed, numbered
from jdl.evaluation import _coco, _darknet
from jdl.inference import Detections, Predictor, detect, for_inference
from jdl.inference._images import read_pixels


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What `evaluate` returns.

    Attributes:
        map50: the mean of `ap50` over ALL classes, as in Darknet, where one without objects scores 0.
        names, objects, ap50: for each class its name, its number of objects, and its average precision.
        source, pictures: where the data came from, and how many pictures it has.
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
    model: Any,
    data: PathLike | Dataset,
    *,
    split: str | None = None,
    names: Sequence[str] | None = None,
    coco: bool = False,
    skip_bad: bool = False,
    on_picture: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Measures a detector's mean average precision.

    Args:
        model: a model with a `detector_spec`, or a `Predictor`.
        data: a `Dataset`, or a path as in `jdl.data.load`.
        split: by default the only one, or else "val", or else "test".
        names: the model's classes, without an SSD's background; by default its `class_names`. Without any, the
            data set's classes are taken to be the model's, in the same order.
        coco: also score by COCO's protocol. This needs the `train` extra.
        skip_bad: as in `jdl.data.load`.
        on_picture: is called with the number of pictures done, and of all.

    Example:
        >>> jdl.demo.write_scenes(tmp_path / "scenes", 10)
        >>> jdl.evaluate(jdl.pretrained("demo"), tmp_path / "scenes", split="train").map50 > 0.95
        True
    """
    if coco:
        _coco.library()
    predictor = model if isinstance(model, Predictor) else for_inference(model)
    if predictor.detector_spec is None:
        raise JdlError("evaluate: this model has no detection head, or no detector_spec")
    classes, background = count_classes(predictor, predictor.detector_spec), predictor.detector_spec.background
    if isinstance(data, Dataset) and (split is not None or names is not None):
        raise JdlError("evaluate: split and names go to jdl.data.load; a Dataset has been read already")
    if names is None and predictor.names is not None and not is_unnamed(own := predictor.names[background:]):
        names = own
    if names is not None and len(names) != classes:
        raise DataError(f"evaluate: there are {len(names)} names, but the model has {classes} classes")
    dataset = data if isinstance(data, Dataset) else _load(data, split, names, classes, skip_bad)
    if len(dataset.names) != classes:
        raise DataError(
            f"{dataset.source}: has {len(dataset.names)} classes, but the model has {classes}. "
            "Give the model's names (--names), so that they can be matched"
        )
    _require_same_order(dataset, names or ())
    require_objects(dataset)
    rows, kept = [], []
    for example, found in detect_all(predictor, dataset.examples):
        rows.append(_darknet.judge(found, example))
        kept += [found] if coco else []
        if on_picture:
            on_picture(len(rows), len(dataset))
    result = summarise(dataset, np.concatenate(rows))
    return dataclasses.replace(result, coco=_coco.coco_scores(dataset, kept)) if coco else result


def _load(path: PathLike, split: str | None, names: Sequence[str] | None, classes: int, skip_bad: bool) -> Dataset:
    split = split or next((name for name in ("val", "test") if name in data_sets.splits(path)), None)
    dataset = data_sets.load(path, split, names=names, skip_bad=skip_bad)
    if not is_unnamed(dataset.names):
        return dataset
    if len(dataset.names) > classes:  # again, to learn the file and the line
        return data_sets.load(path, split, names=numbered(classes), skip_bad=skip_bad)
    return dataclasses.replace(dataset, names=numbered(classes))


def _require_same_order(dataset: Dataset, names: Sequence[str]) -> None:
    for index, (name, own) in enumerate(zip(dataset.names, names, strict=False)):
        if name != own and name in names:
            raise DataError(
                f"{dataset.source}: {name!r} is its class {index}, but the model's class {names.index(name)}. "
                "Pass the model's names to jdl.data.load"
            )


def require_objects(dataset: Dataset) -> None:
    if not any(len(example.labels) for example in dataset.examples):
        raise DataError(f"{dataset.source}: none of its pictures has an object")


def count_classes(model: Any, spec: DetectorSpec) -> int:
    x = jax.ShapeDtypeStruct((1, *spec.input_shape), np.float32)
    _, scores = jax.eval_shape(lambda x: spec.decode(model(x), spec.input_shape[:2]), x)
    return scores.shape[-1] - spec.background


def detect_all(predictor: Predictor, examples: Sequence[Example]) -> Iterator[tuple[Example, Detections]]:
    """With boxes in fractions, and classes numbered as in the data set."""
    first_class = int(predictor.detector_spec is not None and predictor.detector_spec.background)

    def run(example: Example) -> tuple[Example, Detections]:
        pixels = read_pixels(example.image)
        found = detect(predictor, pixels, score_threshold=_darknet.LEAST_SCORE, iou_threshold=_darknet.NMS_OVERLAP)
        size = np.array(pixels.shape[1::-1] * 2, np.float32)
        return example, Detections(found.xyxy / size, found.confidence, found.class_id - first_class)

    yield from map(run, examples[:1])  # compiles
    pool = ThreadPoolExecutor(2)
    try:
        yield from pool.map(run, examples[1:])
    finally:
        pool.shutdown(cancel_futures=True)


def summarise(dataset: Dataset, rows: np.ndarray) -> Evaluation:
    objects = tuple(_darknet.truth_counts(dataset).tolist())
    ap50 = tuple(_darknet.average_precisions(rows, objects))
    return Evaluation(
        source=dataset.source, pictures=len(dataset), names=tuple(dataset.names), objects=objects, ap50=ap50
    )
