"""Finds small objects in a large image by running the network on overlapping tiles of it."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jdl._backend.overlaps import intersection_and_union, plain_iou
from jdl._base.errors import DataError
from jdl.inference._candidates import Candidates
from jdl.inference._scanning import CompiledDetector, Scanned, or_raise, scan

MAX_TILES = 10_000
_EDGE = 0.02  # of a tile's side: a box that comes this near to a seam may be cut off by it
_SAME = 0.5  # two pieces of one object overlap by more than this, where their tiles do
_INSIDE = 0.7  # a piece with more than this share inside a whole box is part of that object


class TooManyTilesError(DataError):
    """The message does not name the image."""


class _Piece(NamedTuple):
    box: np.ndarray  # in pixels of the image, as are all boxes here
    class_id: int
    score: float
    tile: np.ndarray


def with_tiles(
    detector: CompiledDetector,
    whole: Scanned,
    tile: Sequence[int],
    overlap: float,
    floors: np.ndarray,
    iou_threshold: float,
) -> Candidates:
    """Returns the candidates of the tiles, with the large ones of the whole image.

    An object smaller than the overlap is whole in some tile, so what other tiles see of it is dropped. A larger one
    comes from the whole image, or else from its pieces, which are joined. `floors` holds each class's threshold.
    """
    size = np.array(whole.pixels.shape[1::-1])
    side = np.minimum(tile[::-1], size)
    lefts, tops = (_starts(*axis, overlap) for axis in zip(size, side, strict=True))
    if len(lefts) * len(tops) == 1:
        return whole.found
    if len(lefts) * len(tops) > MAX_TILES:
        raise TooManyTilesError(f"an image of {size[0]}x{size[1]} takes over {MAX_TILES:,} such tiles; use larger ones")
    places = list(itertools.product(range(len(lefts)), range(len(tops))))
    crops = [whole.pixels[tops[j] : tops[j] + side[1], lefts[i] : lefts[i] + side[0]] for i, j in places]

    large = whole.found.select(floors, iou_threshold)
    boxes = large.xyxy * np.tile(size, 2)
    is_large = (boxes[:, 2:] - boxes[:, :2] > overlap * side).any(1)
    parts = [(boxes[is_large], large.class_id[is_large], large.confidence[is_large])]
    pieces: list[_Piece] = []
    for (i, j), result in zip(places, scan(detector, crops, np.asarray, floors.min()), strict=True):
        found = or_raise(result).found.select(floors, iou_threshold)
        corner = np.array([lefts[i], tops[j]])
        boxes = found.xyxy * np.tile(side, 2) + np.tile(corner, 2)
        is_cut, is_spare = _at_seams(boxes[:, ::2], lefts, i, side[0]) | _at_seams(boxes[:, 1::2], tops, j, side[1])
        parts.append((boxes[~is_cut], found.class_id[~is_cut], found.confidence[~is_cut]))
        for at in np.flatnonzero(is_cut & ~is_spare):
            pieces.append(_Piece(boxes[at], found.class_id[at], found.confidence[at], np.r_[corner, corner + side]))

    boxes, class_id, score = map(np.concatenate, zip(*parts, strict=True))
    joined = [piece for piece in _joined(pieces) if not _is_inside(piece.box, boxes[class_id == piece.class_id])]
    boxes = np.vstack([boxes, *(piece.box for piece in joined)]) / np.tile(size, 2)
    return Candidates(
        boxes.astype(np.float32),
        np.arange(len(boxes)),
        np.array([*class_id, *(piece.class_id for piece in joined)], np.intp),
        np.array([*score, *(piece.score for piece in joined)], np.float32),
        dataclasses.replace(detector.spec, nms=True),  # Neighbouring tiles find the same objects, with any detector.
        detector.names,
    )


def _starts(length: int, side: int, overlap: float) -> np.ndarray:
    """Spreads the fewest tiles evenly along an axis, so that neighbours share at least this part of a side."""
    count = 1 + math.ceil((length - side) / max(math.floor(side * (1 - overlap)), 1))
    return np.linspace(0, length - side, count).round().astype(int)


def _at_seams(spans: np.ndarray, starts: np.ndarray, at: int, side: int) -> np.ndarray:
    """Says which spans [K, 2] of one tile are cut by a seam, and which of those the next tile sees more of."""
    low, high = spans.T
    margin = _EDGE * side
    before = (at > 0) & (low < starts[at] + margin)
    after = (at + 1 < len(starts)) & (high > starts[at] + side - margin)
    previous_end = starts[max(at - 1, 0)] + side
    next_start = starts[min(at + 1, len(starts) - 1)]
    return np.array([before | after, (before & (high < previous_end - margin)) | (after & (low > next_start + margin))])


def _joined(pieces: Sequence[_Piece]) -> list[_Piece]:
    """Joins the pieces of one class that agree where their tiles overlap."""
    if not pieces:
        return []
    boxes, class_id, score, tiles = map(np.array, zip(*pieces, strict=True))
    label = np.arange(len(pieces))
    for at, piece in enumerate(pieces):
        seen_by_both = _clipped(piece.box, tiles), _clipped(boxes, piece.tile)
        is_same = (plain_iou(_clipped(seen_by_both[0], piece.tile), _clipped(seen_by_both[1], tiles)) > _SAME) & (
            class_id == piece.class_id
        )
        label[np.isin(label, label[is_same])] = label[at]
    groups = (np.flatnonzero(label == each) for each in np.unique(label))
    return [
        pieces[group[score[group].argmax()]]._replace(box=np.r_[boxes[group, :2].min(0), boxes[group, 2:].max(0)])
        for group in groups
    ]


def _clipped(boxes: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    return np.clip(boxes, tiles[..., [0, 1, 0, 1]], tiles[..., [2, 3, 2, 3]])


def _is_inside(box: np.ndarray, others: np.ndarray) -> bool:
    shared, _ = intersection_and_union(box, others)
    return bool((shared > _INSIDE * np.prod(box[2:] - box[:2])).any())
