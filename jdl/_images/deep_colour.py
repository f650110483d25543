"""Colour with 16 bits a channel, of which Pillow keeps only the high byte."""

import re
import sys
from typing import Any

from PIL import ExifTags, Image

_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep_colour(image: Any) -> bool:
    """Takes an image that is open and not yet loaded."""
    if image.mode not in ("RGB", "RGBA", "LA", "CMYK") or not getattr(image, "tile", None):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    if image.format == "PPM":  # Pillow scales by the highest value that the header allows.
        return image.tile[0][3][-1] == 65535
    if image.format == "JPEG2000":
        image.fp.seek(0)
        return bool(re.search(rb"(?s)\xff\x4f\xff\x51.{38}\x0f", image.fp.read(1 << 16)))  # SIZ's first depth
    return image.format == "PNG" and ";16" in image.tile[0][3]


def is_planar(image: Any) -> bool:
    return image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2


def reopened(image: Any) -> Any:
    again = Image.open(image.fp, formats=[image.format])
    again.seek(image.tell())
    return again


def low_bytes(image: Any) -> Image.Image | None:
    """Opens it again as if its byte order were the other one, so that Pillow keeps the low bytes. None if it cannot."""
    image = reopened(image)
    for at, tile in enumerate(image.tile):
        layout, *rest = [tile.args] if isinstance(tile.args, str) else tile.args
        if not re.fullmatch("RGB[AX]?;16[BLN]", layout):
            return None
        layout = layout[:-1] + _OTHER_ORDER[layout[-1]]
        image.tile[at] = tile._replace(args=(layout, *rest) if rest else layout)
    return image
