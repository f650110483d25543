"""What `detect` and its command share: the options, and the way from images to their detections."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from jdl._base.errors import DataError, JdlError, suggestion
from jdl.inference._detections import Detections
from jdl.inference._scanning import CompiledDetector, scan
from jdl.inference._tiles import with_tiles

Item = TypeVar("Item")

_MIN_TILE = 16
_MAX_TILE_OVERLAP = 0.9


@dataclasses.dataclass(frozen=True)
class Search:
    """The arguments of `detect` that say what to look for."""

    score_threshold: float
    iou_threshold: float
    classes: Sequence[int | str] | None
    class_agnostic: bool
    tile: Sequence[int] | None
    tile_overlap: float

    def __post_init__(self) -> None:
        for name, most in (("score_threshold", 1), ("iou_threshold", 1), ("tile_overlap", _MAX_TILE_OVERLAP)):
            if not 0 <= getattr(self, name) <= most:
                raise JdlError(f"detect: {name} must be from 0 to {most}, not {getattr(self, name)}")
        if self.tile is not None and min(self.tile) < _MIN_TILE:
            raise JdlError(f"detect: a tile's sides are in pixels, and at least {_MIN_TILE}, not {min(self.tile)}")

    def class_ids(self, detector: CompiledDetector) -> list[int] | None:
        if self.classes is None:
            return None
        wanted = [self.classes] if isinstance(self.classes, str | numbers.Integral) else self.classes
        if not (ids := [each for name in wanted for each in _ids_of(name, detector)]):
            raise JdlError("detect: classes is empty, so nothing could be found; None stands for all")
        return ids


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
    """Yields each item's pixels and its detections, or else the error from reading it."""
    class_ids = search.class_ids(detector)
    thresholds = search.score_threshold, search.iou_threshold

    def results() -> Iterator[tuple[np.ndarray, Detections] | DataError]:
        for result in scan(detector, items, read, search.score_threshold):
            if isinstance(result, DataError):
                yield result
                continue
            pixels, candidates = result
            if search.tile:
                candidates = with_tiles(detector, result, search.tile, search.tile_overlap, *thresholds)
            if class_ids is not None:
                candidates = candidates.where(np.isin(candidates.class_id, class_ids))
            found = candidates.select(*thresholds, search.class_agnostic)
            yield pixels, dataclasses.replace(found, xyxy=found.xyxy * np.array(pixels.shape[1::-1] * 2, np.float32))

    return results()  # The classes are checked now, and not at the first result.
