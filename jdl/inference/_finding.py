"""What `detect` and its command share: the options, and the way from images to their detections."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from jdl._base.errors import DataError, JdlError, suggestion
from jdl._tasks import Instances
from jdl.inference._candidates import Candidates
from jdl.inference._detections import Detections, detections_of
from jdl.inference._scanning import CompiledDetector, Scanned, or_raise, scan
from jdl.inference._tiles import TooManyTilesError, with_tiles

Item = TypeVar("Item")

SCORE_THRESHOLD = 0.25
_IOU_THRESHOLD = 0.45
_MIN_TILE = 16
_MAX_TILE_OVERLAP = 0.9


@dataclasses.dataclass(frozen=True)
class Search:
    """The arguments of `detect` that say what to look for."""

    score_threshold: float | None
    iou_threshold: float | None
    classes: Sequence[int | str] | None
    class_agnostic: bool | None
    tile: Sequence[int] | None
    tile_overlap: float
    class_thresholds: Mapping[int | str, float] = dataclasses.field(default_factory=dict)  # in place of score_threshold
    best_class: bool | None = None

    def __post_init__(self) -> None:
        scores = [
            ("score_threshold", each, 1.0) for each in (self.score_threshold or 0, *self.class_thresholds.values())
        ]
        overlaps = (
            ("iou_threshold", self.iou_threshold or 0, 1.0),
            ("tile_overlap", self.tile_overlap, _MAX_TILE_OVERLAP),
        )
        for name, value, most in (*scores, *overlaps):
            if not 0 <= value <= most:
                raise JdlError(f"detect: {name} must be from 0 to {most:g}, not {value}")
        if self.tile is not None and min(self.tile) < _MIN_TILE:
            raise JdlError(f"detect: a tile's sides are in pixels, and at least {_MIN_TILE}, not {min(self.tile)}")

    def floors(self, detector: CompiledDetector) -> np.ndarray:
        """Each class's threshold. It is infinite for one that is not looked for."""
        usual = _first(self.score_threshold, detector.spec.score_threshold, SCORE_THRESHOLD)
        floors = np.full(detector.classes, usual, np.float32)
        for name, threshold in self.class_thresholds.items():
            floors[_ids_of(name, detector)] = threshold
        if self.classes is None:
            return floors
        wanted = [self.classes] if isinstance(self.classes, str | numbers.Integral) else self.classes
        if not (ids := [each for name in wanted for each in _ids_of(name, detector)]):
            raise JdlError("detect: classes is empty, so nothing could be found; None stands for all")
        floors[np.isin(np.arange(len(floors)), ids, invert=True)] = np.inf
        return floors


def _first(*choices: Item | None) -> Item:
    return next(each for each in choices if each is not None)


def _ids_of(wanted: object, detector: CompiledDetector) -> list[int]:
    if isinstance(wanted, str):
        if detector.names is None:
            raise JdlError(f"detect: the model has no class names, so give the number of {wanted!r}")
        if wanted not in detector.names:
            raise JdlError(f"detect: the model has no class {wanted!r}; {suggestion(wanted, detector.names)}")
        return [at for at, name in enumerate(detector.names) if name == wanted]
    if isinstance(wanted, bool) or not isinstance(wanted, int | np.integer) or not 0 <= wanted < detector.classes:
        raise JdlError(f"detect: a class is a name or a number from 0 to {detector.classes - 1}, not {wanted!r}")
    return [int(wanted)]


def find(
    detector: CompiledDetector, items: Iterable[Item], read: Callable[[Item], np.ndarray], search: Search
) -> Iterator[tuple[np.ndarray, Detections] | DataError]:
    """Yields each item's pixels and its detections, or else the reason why it could not be searched."""
    floors = search.floors(detector)
    iou_threshold = _first(search.iou_threshold, detector.spec.iou_threshold, _IOU_THRESHOLD)
    best_class = _first(search.best_class, detector.spec.best_class)
    class_agnostic = _first(search.class_agnostic, detector.spec.class_agnostic)
    if search.iou_threshold is not None and not detector.spec.nms:
        detector = detector._replace(spec=dataclasses.replace(detector.spec, nms=True))

    def select(found: Candidates, across_classes: bool = False) -> Instances:
        return (found.best_classes() if best_class else found).select(floors, iou_threshold, across_classes).in_pixels()

    def in_tiles(crops: Sequence[np.ndarray]) -> Iterator[Instances]:
        return (select(or_raise(each).found) for each in scan(detector, crops, np.asarray, floors.min()))

    def finish(result: Scanned | DataError) -> tuple[np.ndarray, Detections] | DataError:
        if isinstance(result, DataError):
            return result
        pixels, candidates = result
        size = candidates.view.image
        if search.tile and (np.array(size) > search.tile).any():
            try:
                found = with_tiles(pixels, select(candidates), in_tiles, search.tile, search.tile_overlap)
            except TooManyTilesError as error:
                return error
            # Neighbouring tiles find the same objects, even with a detector that needs no NMS.
            group = np.zeros_like(found.labels) if class_agnostic else found.labels
            rule = iou_threshold, detector.spec.distance_exponent
            boxes = found.boxes / (size[::-1] * 2)
            found = found.take(found.task.suppress(boxes, found.shapes, np.arange(len(found)), group, *rule))
        else:
            found = select(candidates, class_agnostic)
        return pixels, detections_of(found, detector.names, size)

    return map(finish, scan(detector, items, read, floors.min()))
