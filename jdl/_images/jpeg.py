"""Tells a JPEG that lacks only its end marker, as some cameras write them, from one that was cut short."""

import io
import re
from typing import BinaryIO

from PIL import Image

_END = b"\xff\xd9"
_PROGRESSIVE_FRAME = b"\xff\xc2"
_SCAN = b"\xff\xda"


def without_end_marker(file: BinaryIO) -> Image.Image | None:
    """Returns the image if its pixels do not depend on any bytes after the file's end, and None otherwise."""
    file.seek(0)
    data = file.read().removesuffix(_END[:1])
    header = Image.open(io.BytesIO(data), formats=["JPEG"])
    progressive = "progressive" in header.info
    if progressive and _finished_coefficients(data) < 64 * len(header.getbands()):
        return None
    # The decoder reads a few bytes ahead. It gives no row of a progressive file before it has seen the marker.
    endings = (filler * 16 + _END * progressive for filler in (b"\x00", b"\xaa"))
    first, second = (Image.open(io.BytesIO(data + ending), formats=["JPEG"]) for ending in endings)
    try:
        return first if first.tobytes() == second.tobytes() else None
    except OSError:
        return None


def _finished_coefficients(data: bytes) -> int:
    """How many coefficients of a block, over all components, have had the scan that brings their lowest bit."""
    scans = data[data.rfind(_PROGRESSIVE_FRAME) :]
    total = 0
    for marker in re.finditer(_SCAN, scans):
        components = sum(scans[marker.end() + 2 : marker.end() + 3])
        after_components = marker.end() + 3 + 2 * components
        first, last, bits = scans[after_components : after_components + 3].ljust(3, b"\xff")
        total += components * (last - first + 1) if bits % 16 == 0 else 0
    return total
