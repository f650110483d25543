"""What `detect` and its command share: the options, and the way from images to their detections."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from jdl._base.errors import DataError, JdlError, suggestion
from jdl.inference._detections import Detections
from jdl.inference._scanning import CompiledDetector, Scanned, scan
from jdl.inference._tiles import TooManyTilesError, with_tiles

Item = TypeVar("Item")

SCORE_THRESHOLD = 0.25
_IOU_THRESHOLD = 0.45
_MIN_TILE = 16
_MAX_TILE_OVERLAP = 0.9


@dataclasses.dataclass(frozen=True)
class Search:
    """The arguments of `detect` that say what to look for."""

    score_threshold: float
    iou_threshold: float | None
    classes: Sequence[int | str] | None
    class_agnostic: bool
    tile: Sequence[int] | None
    tile_overlap: float
    class_thresholds: Mapping[int | str, float] = dataclasses.field(default_factory=dict)  # in place of score_threshold

    def __post_init__(self) -> None:
        scores = [("score_threshold", each, 1.0) for each in (self.score_threshold, *self.class_thresholds.values())]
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
        floors = np.full(detector.classes, self.score_threshold, np.float32)
        for name, threshold in self.class_thresholds.items():
            floors[_ids_of(name, detector)] = threshold
        if self.classes is None:
            return floors
        wanted = [self.classes] if isinstance(self.classes, str | numbers.Integral) else self.classes
        if not (ids := [each for name in wanted for each in _ids_of(name, detector)]):
            raise JdlError("detect: classes is empty, so nothing could be found; None stands for all")
        floors[np.isin(np.arange(len(floors)), ids, invert=True)] = np.inf
        return floors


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
    iou_threshold = _IOU_THRESHOLD if search.iou_threshold is None else search.iou_threshold
    if search.iou_threshold is not None and not detector.spec.nms:
        detector = detector._replace(spec=dataclasses.replace(detector.spec, nms=True))

    def finish(result: Scanned | DataError) -> tuple[np.ndarray, Detections] | DataError:
        if isinstance(result, DataError):
            return result
        pixels, candidates = result
        if search.tile:
            try:
                candidates = with_tiles(detector, result, search.tile, search.tile_overlap, floors, iou_threshold)
            except TooManyTilesError as error:
                return error
        found = candidates.select(floors, iou_threshold, search.class_agnostic)
        return pixels, dataclasses.replace(found, xyxy=found.xyxy * np.array(pixels.shape[1::-1] * 2, np.float32))

    return map(finish, scan(detector, items, read, floors.min()))
