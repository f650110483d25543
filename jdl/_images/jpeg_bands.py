"""Decodes a JPEG on several cores, if it has restart markers, as those of many cameras and editors do.

For a small detector, decoding takes longer than the network. The decoder starts afresh at each marker, so a band of
rows between two markers is a JPEG of its own once it is given the header. The pixels are exactly those of the whole.
"""

import math
import struct
from typing import NamedTuple

import numpy as np
from simplejpeg import decode_jpeg

from jdl._base.ahead import in_parts

_BASELINE_FRAME = 0xC0
_RESTART = 0xD0  # the first of eight, which take turns
_END = 0xD9
_SCAN = 0xDA
_RESTART_INTERVAL = 0xDD
_MIN_ROWS = 128  # in a band


class _Layout(NamedTuple):
    height_at: int  # where the header gives the height
    cuts: np.ndarray  # where each marker lies, after one place two bytes before the coded data
    rows: int  # between two markers that lie at the start of a row
    intervals: int  # between those two
    context: int  # 1 if a row's colour depends on the rows around it


def in_bands(data: bytes, size: tuple[int, int], threads: int) -> np.ndarray | None:
    """Returns the RGB pixels of a JPEG of this (width, height), or None if it cannot be cut into bands.

    A damaged file raises ValueError.
    """
    width, height = size
    layout = _layout(data, width, height) if threads > 1 else None
    if layout is None or (count := min(threads, height // max(4 * layout.rows, _MIN_ROWS))) < 2:
        return None
    steps = math.ceil(height / layout.rows)
    pixels = np.empty((height, width, 3), np.uint8)

    def decode(first: int, end: int) -> None:
        start = max(first - layout.context, 0)
        stop = end + layout.context
        rows = min(stop * layout.rows, height) - start * layout.rows
        cuts = layout.cuts[start * layout.intervals : stop * layout.intervals + 1]
        header = bytearray(data[: layout.cuts[0] + 2])
        struct.pack_into(">H", header, layout.height_at, rows)
        coded = np.frombuffer(data, np.uint8)[cuts[0] + 2 : cuts[-1] + 2].copy()
        coded[cuts[1:] - cuts[0] - 1] = _RESTART + np.arange(len(cuts) - 1) % 8
        coded[-1] = _END
        band = decode_jpeg(b"".join([header, coded.data]))
        target = pixels[first * layout.rows : end * layout.rows]
        target[:] = band[(first - start) * layout.rows :][: len(target)]

    # A pixel costs about as much as a byte.
    work = layout.cuts[: -1 : layout.intervals] + np.arange(steps) * layout.rows * width
    ends = np.interp(np.linspace(work[0], layout.cuts[-1] + height * width, count + 1)[1:-1], work, np.arange(steps))
    in_parts(decode, sorted({0, *ends.round().astype(int).tolist(), steps}))
    return pixels


def _layout(data: bytes, width: int, height: int) -> _Layout | None:
    """Returns None unless the file has one baseline scan of three components, with every restart marker in place."""
    segments = {}
    at = 2
    while _SCAN not in segments:
        if len(data) < at + 4 or data[at] != 0xFF or not 0xC0 <= data[at + 1] < 0xFF or 0xD0 <= data[at + 1] <= _END:
            return None
        segments[data[at + 1]] = at + 4
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    if not {_BASELINE_FRAME, _RESTART_INTERVAL} <= segments.keys() or at >= len(data) or data[segments[_SCAN]] != 3:
        return None
    factors = data[segments[_BASELINE_FRAME] + 7 : segments[_BASELINE_FRAME] + 16 : 3]
    across, down = (8 * max(each >> shift & 15 for each in factors) for shift in (4, 0))
    interval = int.from_bytes(data[segments[_RESTART_INTERVAL] : segments[_RESTART_INTERVAL] + 2])
    if not interval * across * down:
        return None
    per_row = math.ceil(width / across)
    count = math.ceil(per_row * math.ceil(height / down) / interval)
    array = np.frombuffer(data, np.uint8)
    escapes = at + np.flatnonzero(array[at:-1] == 0xFF)
    markers = escapes[array[escapes + 1] != 0][:count]
    if not np.array_equal(array[markers + 1], [*(_RESTART + np.arange(count - 1) % 8), _END]):
        return None
    blocks = math.lcm(interval, per_row)
    cuts = np.r_[at - 2, markers]
    return _Layout(segments[_BASELINE_FRAME] + 1, cuts, blocks // per_row * down, blocks // interval, int(down > 8))
