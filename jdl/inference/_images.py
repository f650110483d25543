"""Reads a picture of any common kind as upright pixels."""

import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jdl._errors import DataError
from jdl._files import PathLike, reading

ImageLike = PathLike | Image.Image | Any

MOST_PIXELS = 175_000_000
# Pillow knows many more, some of which start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "TGA")
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .pnm .jp2 .tga".split()
)


def read_pixels(image: ImageLike) -> np.ndarray:
    """Returns [H, W, C] with 1 to 4 channels: uint8, uint16, or floats in [0, 1]."""
    if isinstance(image, str | os.PathLike):
        with reading(image, DataError) as file:
            return _decode(file, str(image))
    if isinstance(image, Image.Image):
        return _decode(image, getattr(image, "filename", "") or "the picture")
    if not hasattr(image, "__array__"):
        raise DataError(f"a picture must be a path, a PIL image or an array, not {type(image).__name__}")
    return _checked(np.asarray(image), "the picture")


def _decode(source: Any, name: str) -> np.ndarray:
    try:
        picture = source if isinstance(source, Image.Image) else _open(source)
        if picture.width * picture.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        pixels = _pixels(ImageOps.exif_transpose(picture))
    except UnidentifiedImageError:
        raise DataError(f"{name}: not a picture in a format that jdl reads ({', '.join(_FORMATS)})") from None
    except Image.DecompressionBombError:
        raise DataError(f"{name}: over the limit of {MOST_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        raise DataError(f"{name}: the picture is damaged: {error}") from None
    return _checked(pixels, name)


def _open(file: Any) -> Image.Image:
    Image.preinit()
    try:
        return Image.open(file, formats=_FORMATS[:4])
    except UnidentifiedImageError:
        Image.init()  # loads every plugin, which is slow
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


def _pixels(picture: Image.Image) -> np.ndarray:
    if picture.mode.startswith("I"):
        pixels = np.asarray(picture)
        # Pillow widens some 16-bit files to 32 bits.
        return pixels.astype(np.uint16) if pixels.min() >= 0 and pixels.max() < 1 << 16 else pixels
    if picture.mode not in ("L", "LA", "RGB", "RGBA", "F"):
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    return np.asarray(picture)


def _checked(pixels: np.ndarray, name: str) -> np.ndarray:
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
        raise DataError(f"{name}: must have shape [H, W] or [H, W, C] with 1 to 4 channels, not {list(pixels.shape)}")
    if pixels.dtype.kind == "u" and pixels.dtype.itemsize <= 2:
        return pixels
    if pixels.dtype.kind in "iubOSUc":
        raise DataError(f"{name}: pixels must be uint8, uint16 or floats in [0, 1], not {pixels.dtype}")
    pixels = pixels.astype(np.float32, copy=False)
    # A little overshoot is what smooth resampling leaves.
    if not (pixels.min() >= -0.25 and pixels.max() <= 1.25):
        raise DataError(f"{name}: float pixels must lie in [0, 1], but span {pixels.min():g} to {pixels.max():g}")
    return pixels


def to_fractions(pixels: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Scales values in the range of `like`'s dtype to [0, 1]."""
    return pixels if like.dtype.kind == "f" else pixels / np.float32(np.iinfo(like.dtype).max)


def with_channels(fractions: np.ndarray, channels: int) -> np.ndarray:
    """Grey, grey and alpha, RGB or RGBA. Alpha is dropped and not blended, as in Darknet and OpenCV."""
    have = fractions.shape[2]
    if have == channels:
        return fractions
    colour = fractions[..., : 1 if have < 3 else 3]
    if channels < 3 <= have:
        colour = (colour * np.array([0.299, 0.587, 0.114], np.float32)).sum(2, keepdims=True)
    elif have < 3 <= channels:
        colour = np.repeat(colour, 3, 2)
    if channels % 2:
        return colour
    return np.concatenate([colour, np.ones_like(colour[..., :1]) if have % 2 else fractions[..., -1:]], 2)


def as_bytes(pixels: np.ndarray, channels: int) -> np.ndarray:
    """What `read_pixels` returned, as uint8 with that many channels."""
    if pixels.dtype == np.uint8 and pixels.shape[2] == channels:
        return pixels
    return (with_channels(to_fractions(pixels, pixels), channels).clip(0, 1) * 255).round().astype(np.uint8)
