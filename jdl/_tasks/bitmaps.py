"""The forms of a mask: outlines, a cropped bitmap, and COCO's run lengths."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from jdl._base.errors import DataError
from jdl._images.resizing import Size

_GROUPS = 7  # of five bits, in which COCO's string holds any count


@dataclasses.dataclass(frozen=True, eq=False)
class Bitmap:
    """The part of a mask that may have pixels set. Moving it is free, and `rendered` then resamples it once."""

    pixels: np.ndarray  # bool [h, w]
    left: float = 0
    top: float = 0
    step: tuple[float, float] = (1, 1)  # the width and height of one of its pixels

    @property
    def window(self) -> tuple[slice, slice]:
        """Where a rendered bitmap lies in its image."""
        top, left = int(self.top), int(self.left)
        return slice(top, top + self.pixels.shape[0]), slice(left, left + self.pixels.shape[1])

    def moved(self, scale: np.ndarray, offset: np.ndarray) -> "Bitmap":
        left, top = (self.left, self.top) * scale + offset
        return Bitmap(self.pixels, left, top, (self.step[0] * scale[0], self.step[1] * scale[1]))

    def rendered(self, size: Size) -> "Bitmap":
        """Returns it on the pixels of an image of this size. Each takes the value at its centre."""
        rows, columns = self.window
        is_inside = 0 <= rows.start <= rows.stop <= size[0] and 0 <= columns.start <= columns.stop <= size[1]
        if is_inside and (self.top, self.left, self.step) == (rows.start, columns.start, (1, 1)):
            return self
        starts, sources = [], []
        for start, step, length, side in zip(
            (self.top, self.left), self.step[::-1], self.pixels.shape, size, strict=True
        ):
            first, end = np.ceil(np.sort([start, start + step * length]) - 0.5).clip(0, side).astype(int).tolist()
            starts.append(first)
            sources.append(((np.arange(first, end) + 0.5 - start) / step).astype(int).clip(0, length - 1))
        return Bitmap(self.pixels[sources[0]][:, sources[1]], starts[1], starts[0])

    def trimmed(self) -> "Bitmap":
        rows, columns = (np.flatnonzero(self.pixels.any(axis)).tolist() or [0, -1] for axis in (1, 0))
        pixels = self.pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy()
        return Bitmap(pixels, self.left + columns[0] * self.step[0], self.top + rows[0] * self.step[1], self.step)

    def within(self, rows: slice, columns: slice) -> np.ndarray:
        """The pixels of a rendered bitmap in a window that lies inside its own."""
        top, left = int(self.top), int(self.left)
        return self.pixels[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]


@dataclasses.dataclass(frozen=True, eq=False)
class Outlines:
    """The union of polygons, each [V, 2]."""

    parts: Sequence[np.ndarray]

    def moved(self, scale: np.ndarray, offset: np.ndarray) -> "Outlines":
        return Outlines([part * scale + offset for part in self.parts])

    def rendered(self, size: Size) -> Bitmap:
        """Sets the pixels whose centres are inside."""
        return union([_filled(part, size) for part in self.parts])


def _filled(polygon: np.ndarray, size: Size) -> Bitmap:
    """Each edge toggles the pixels to its right, in the rows that it crosses."""
    cells = np.ceil(polygon - 0.5).clip(0, size[::-1]).astype(int)
    (left, top), (right, bottom) = cells.min(0).tolist(), cells.max(0).tolist()
    following = np.r_[1 : len(polygon), 0]
    first = np.minimum(cells[:, 1], cells[following, 1])
    counts = np.abs(cells[following, 1] - cells[:, 1])
    edge = np.repeat(np.arange(len(polygon)), counts)
    row = np.arange(len(edge)) - (counts.cumsum() - counts - first)[edge]
    (x1, y1), (x2, y2) = polygon[edge].T, polygon[following[edge]].T
    column = np.ceil(x1 + (row + 0.5 - y1) * (x2 - x1) / (y2 - y1) - 0.5).clip(left, right).astype(int)
    toggles = np.zeros((bottom - top, right - left + 1), bool)
    np.logical_xor.at(toggles, (row - top, column - left), True)
    return Bitmap(np.logical_xor.accumulate(toggles, 1)[:, :-1], left, top)


def union(bitmaps: Sequence[Bitmap]) -> Bitmap:
    """Takes rendered bitmaps."""
    if len(bitmaps) == 1:
        return bitmaps[0]
    rows, columns = zip(*(each.window for each in bitmaps), strict=True)
    top, left = (min(span.start for span in spans) for spans in (rows, columns))
    bottom, right = (max(span.stop for span in spans) for spans in (rows, columns))
    whole = Bitmap(np.zeros((bottom - top, right - left), bool), left, top)
    for each in bitmaps:
        whole.within(*each.window)[...] |= each.pixels
    return whole


def outline_of(bitmap: Bitmap) -> np.ndarray:
    """Returns one polygon along the edges of a rendered bitmap's pixels. Thin bridges join its parts and holes."""
    padded = np.pad(bitmap.pixels, 1)
    exits: dict[tuple[int, int], list[tuple[int, int]]] = {}
    corners = [(0, 0), (1, 0), (1, 1), (0, 1)]
    neighbours = padded[:-2, 1:-1], padded[1:-1, 2:], padded[2:, 1:-1], padded[1:-1, :-2]
    for side, neighbour in enumerate(neighbours):
        (x1, y1), (x2, y2) = corners[side], corners[(side + 1) % 4]
        for y, x in np.argwhere(bitmap.pixels & ~neighbour).tolist():
            exits.setdefault((x + x1, y + y1), []).append((x + x2, y + y2))
    polygon = np.zeros((0, 2), int)
    for start in exits:
        path = [start]
        while exits[path[-1]]:
            path.append(exits[path[-1]].pop())
        if len(path) > 1:
            loop = np.array(path[:-1])
            turns = (np.roll(loop, 1, 0) + np.roll(loop, -1, 0) != 2 * loop).any(1)
            polygon = _bridged(polygon, loop[turns])
    return polygon + np.array([bitmap.left, bitmap.top])


def _bridged(polygon: np.ndarray, loop: np.ndarray) -> np.ndarray:
    """A bridge runs along a row and then a column, so it passes through no pixel's centre."""
    if not len(polygon):
        return loop
    at = np.abs(polygon - loop[0]).sum(1).argmin()
    bend = [[loop[0, 0], polygon[at, 1]]]
    return np.concatenate([polygon[: at + 1], bend, loop, loop[:1], bend, polygon[at:]])


@dataclasses.dataclass(frozen=True, eq=False)
class RunLengths:
    """COCO's RLE: the lengths of alternate runs of unset and set pixels, down the columns."""

    counts: np.ndarray
    size: Size

    @classmethod
    def of(cls, bitmap: Bitmap, size: Size) -> "RunLengths":
        """Takes a rendered bitmap, and never builds the whole image."""
        padded = np.pad(bitmap.pixels.T, ((0, 0), (1, 1)))
        column, row = np.nonzero(padded[:, 1:] != padded[:, :-1])
        changes, times = np.unique((column + int(bitmap.left)) * size[0] + row + int(bitmap.top), return_counts=True)
        total = size[0] * size[1]
        changes = changes[(times == 1) & (changes < total)]  # A run may go on in the next column.
        return cls(np.diff(changes, prepend=0, append=total), size)

    @classmethod
    def parsed(cls, counts: object, size: object) -> "RunLengths":
        if not (isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)):
            raise DataError("a run-length mask needs a size [height, width]")
        numbers = _from_text(counts) if isinstance(counts, str) else counts
        if not isinstance(numbers, list) or not all(type(each) is int and each >= 0 for each in numbers):
            raise DataError("the counts of a run-length mask must be whole numbers, or COCO's text")
        if not sum(numbers) == size[0] * size[1] < 1 << 31:
            raise DataError(f"the counts of a run-length mask do not add up to its size, {size}")
        return cls(np.array(numbers, np.int32), (size[0], size[1]))

    def pixels(self, size: Size) -> np.ndarray:
        """Returns the mask at an image's size. Its own is never built, since a file may state any."""
        if size == self.size:
            return np.repeat(np.arange(len(self.counts)) % 2 == 1, self.counts).reshape(size[::-1]).T
        rows, columns = ((2 * np.arange(new) + 1) * own // (2 * new) for own, new in zip(self.size, size, strict=True))
        return np.searchsorted(self.counts.cumsum(), columns[:, None] * self.size[0] + rows, "right").T % 2 == 1

    def text(self) -> str:
        """From the fourth on, a count is stored less the one two before it, in signed groups of five bits."""
        values = self.counts.astype(np.int64)
        values[3:] -= self.counts[1:-2]
        groups = values[:, None] >> 5 * np.arange(_GROUPS)
        has_more = groups >> 5 != -(groups >> 4 & 1)
        is_used = np.c_[np.ones(len(values), bool), has_more[:, :-1]]
        return (48 + (groups & 31) + 32 * has_more)[is_used].astype(np.uint8).tobytes().decode()


def _from_text(text: str) -> list[int] | None:
    values = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        if not 0 <= code < 64 or shift >= 5 * _GROUPS:
            return None
        value |= (code & 31) << shift
        shift += 5
        if code < 32:
            values.append(value - (code >> 4 << shift))
            value = shift = 0
    for first in (1, 2):
        values[first::2] = itertools.accumulate(values[first::2])
    return None if shift else values
