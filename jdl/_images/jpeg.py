"""Decodes an ordinary JPEG with Pillow's library, but without Pillow's two copies and its silence about lost pixels."""

import re
from typing import IO

import numpy as np
import simplejpeg
from PIL import Image

_END = b"\xff\xd9"
_COLOURS = {"RGB": "RGB", "L": "GRAY"}
_LOST_PIXELS = re.compile("premature end of data|bad Huffman code|instead of RST")  # among libjpeg's warnings
_MAX_BYTES = 1 << 29


def decode_jpeg(image: Image.Image, file: IO[bytes], small: bool = False) -> np.ndarray | None:
    """Returns the pixels as they are stored, at an eighth of the size if `small`. None leaves the image to Pillow."""
    if image.format not in ("JPEG", "MPO") or image.mode not in _COLOURS:
        return None
    length = min(file.seek(0, 2), _MAX_BYTES)
    file.seek(0)
    data = file.read(length)
    # Some cameras write no end marker. Only in a progressive file could it hide that something is missing.
    if not data.endswith(_END) and "progressive" not in image.info:
        data += _END
    try:
        pixels = simplejpeg.decode_jpeg(data, _COLOURS[image.mode], min_height=int(small), min_width=int(small))
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise
        return None
    return pixels[..., 0] if image.mode == "L" else pixels
