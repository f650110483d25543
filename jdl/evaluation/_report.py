"""The results of an evaluation, and their JSON."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jdl._tasks import Instances, Task
from jdl.data import Dataset
from jdl.evaluation import _coco, _darknet
from jdl.evaluation._errors import Outcome, Pair
from jdl.evaluation._thresholds import OperatingPoint

_FORMAT = 1

Finder = Callable[[int], Instances]  # gives the detections in an image again, as a report keeps none


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What `evaluate` and `score` return.

    Attributes:
        map50: the mean of `ap50` over ALL classes, as in Darknet, where one without objects scores 0.
        names, objects, ap50: for each class its name, its number of objects, and its average precision.
        overall: the one `threshold` that gives the best F1 over all detections, as a named tuple with its `precision`,
            `recall` and `f1`, and the counts `hits`, `false` and `missed`. Pass it to `jdl.detect` as
            `score_threshold`. It is None if no detection is a hit.
        per_class: the same for each class, at that class's own best threshold.
        confusion: at the overall threshold, or at 0.25 without one, the count of each pair (true class, detected
            class) that occurs. (None, c) counts detections of c on no object, and (c, None) objects with no detection.
        source, pictures: where the data came from, and how many images it has.
        protocol: how `map50` was measured, in words.
        coco: if asked for, a named tuple of `map` (over IoU 0.50 to 0.95), `map50`, `map75`, `ap` for each
            class (None where it has no objects) and `protocol`.

    Example:
        >>> result = jdl.evaluate(jdl.load("demo"), jdl.data.Dataset([jdl.demo.scene(3)], jdl.demo.NAMES))
        >>> result.objects, round(result.map50, 2), result.map50_present
        ((0, 1, 2), 0.67, 1.0)
        >>> result.overall.f1, result.confusion
        (1.0, {(1, 1): 1, (2, 2): 2})
    """

    map50: float = dataclasses.field(init=False)
    source: str
    pictures: int
    overall: OperatingPoint
    names: tuple[str, ...] = dataclasses.field(repr=False)
    objects: tuple[int, ...] = dataclasses.field(repr=False)
    ap50: tuple[float, ...] = dataclasses.field(repr=False)
    per_class: tuple[OperatingPoint, ...] = dataclasses.field(repr=False)
    confusion: Mapping[Pair, int] = dataclasses.field(default_factory=dict, repr=False, hash=False)
    protocol: str = _darknet.protocol(Task())
    coco: _coco.CocoScores | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "map50", sum(self.ap50) / len(self.ap50))

    @property
    def map50_present(self) -> float:
        """The mean over the classes that have objects."""
        return sum(self.ap50) / sum(count > 0 for count in self.objects)


class Report(NamedTuple):
    """An evaluation, and what its figures need. The confusion and the worst images are those at `threshold`."""

    evaluation: Evaluation
    dataset: Dataset
    rows: np.ndarray
    threshold: float
    worst: Sequence[Outcome]
    task: Task
    find: Finder | None


def as_json(result: Evaluation) -> str:
    def name(label: int | None) -> str | None:
        return None if label is None else result.names[label]

    content: dict[str, Any] = {"format": _FORMAT}
    content |= {"map50": result.map50, "map50_present": result.map50_present}
    content |= {"protocol": result.protocol, "pictures": result.pictures}
    content["overall"] = result.overall._asdict()
    content["classes"] = [
        {"name": name, "objects": objects, "ap50": ap, **point._asdict()}
        for name, objects, ap, point in zip(result.names, result.objects, result.ap50, result.per_class, strict=True)
    ]
    content["confusion"] = [
        {"truth": name(truth), "detected": name(detected), "count": count}
        for (truth, detected), count in result.confusion.items()
    ]
    return json.dumps(content | ({"coco": result.coco._asdict()} if result.coco else {}))
