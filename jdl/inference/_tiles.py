"""Finds small objects in a large image by running the network on overlapping tiles of it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jdl._backend.overlaps import intersection_and_union
from jdl._base.errors import DataError
from jdl._tasks import Instances

MAX_TILES = 10_000
_EDGE = 0.02  # of a tile's side: a box that comes this near to a seam may be cut off by it
_SAME = 0.5  # two pieces of one object overlap by more than this, where their tiles do
_INSIDE = 0.7  # a piece with more than this share inside a whole box is part of that object


class TooManyTilesError(DataError):
    """The message does not name the image."""


def with_tiles(
    pixels: np.ndarray,
    whole: Instances,
    search: Callable[[Sequence[np.ndarray]], Iterable[Instances]],
    tile: Sequence[int],
    overlap: float,
) -> Instances:
    """Returns the objects that `search` finds in the tiles, with the large ones of the whole image, best first.

    An object smaller than the overlap is whole in some tile, so what other tiles see of it is dropped. A larger one
    comes from the whole image, or else from its pieces, which are joined.
    """
    size = np.array(pixels.shape[1::-1])
    side = np.minimum(tile[::-1], size)
    lefts, tops = (_starts(*axis, overlap) for axis in zip(size, side, strict=True))
    if len(lefts) * len(tops) > MAX_TILES:
        raise TooManyTilesError(f"an image of {size[0]}x{size[1]} takes over {MAX_TILES:,} such tiles; use larger ones")
    places = list(itertools.product(range(len(lefts)), range(len(tops))))
    crops = [pixels[tops[j] : tops[j] + side[1], lefts[i] : lefts[i] + side[0]] for i, j in places]

    parts = [whole.take((whole.boxes[:, 2:] - whole.boxes[:, :2] > overlap * side).any(1))]
    pieces, tiles = [], []
    for (i, j), found in zip(places, search(crops), strict=True):
        corner = np.array([lefts[i], tops[j]])
        found = found.transform(offset=corner)
        boxes = found.boxes
        is_cut, is_spare = _at_seams(boxes[:, ::2], lefts, i, side[0]) | _at_seams(boxes[:, 1::2], tops, j, side[1])
        parts.append(found.take(~is_cut))
        pieces.append(found.take(is_cut & ~is_spare))
        tiles += [np.r_[corner, corner + side]] * len(pieces[-1])

    uncut = Instances.concatenate(parts)
    joined = _joined(Instances.concatenate(pieces), np.array(tiles))
    new = [each for each in joined if not _is_inside(each, uncut.take(uncut.labels == each.labels[0]))]
    found = Instances.concatenate([uncut, *new])
    found = found.replace(boxes=found.boxes.astype(np.float32), shapes=found.shapes.astype(whole.shapes.dtype))
    return found.take(np.lexsort((found.labels, -found.scores)))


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


def _joined(pieces: Instances, tiles: np.ndarray) -> Iterator[Instances]:
    """Joins the pieces of one class that agree where their tiles overlap."""
    groups = np.arange(len(pieces))
    for at, tile in enumerate(tiles):
        touches = intersection_and_union(pieces.boxes[at], pieces.boxes)[0] > 0
        for other in at + np.flatnonzero((touches & (pieces.labels == pieces.labels[at]))[at:]):
            window = tile.clip(tiles[other, [0, 1, 0, 1]], tiles[other, [2, 3, 2, 3]])
            if groups[other] != groups[at] and _agree(pieces.take(np.array([at, other])), window):
                groups[groups == groups[other]] = groups[at]
    for members in (np.flatnonzero(groups == each) for each in np.unique(groups)):
        yield pieces.task.joined(pieces.take(members[np.argsort(-pieces.scores[members], kind="stable")]))


def _agree(pair: Instances, window: np.ndarray) -> bool:
    """Compares the parts of two pieces inside a window. Cutting their boxes would not do for a slanted object."""
    width, height = (window[2:] - window[:2]).tolist()
    pair = pair.task.in_view(pair.transform(offset=-window[:2]), (height, width))
    shared, united = pair.task.shared_and_united(pair.take(slice(1)), pair)
    return bool(shared[1] > _SAME * united[1])


def _is_inside(one: Instances, others: Instances) -> bool:
    (shared, _), (own, _) = (one.task.shared_and_united(one, each) for each in (others, one))
    return bool((shared > _INSIDE * own).any())
