"""Reads an image of any common kind as upright pixels."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from simplejpeg import decode_jpeg

from jdl._base.errors import DataError, Remark, warn
from jdl._base.files import PathLike, reading
from jdl._images.jpeg import without_end_marker
from jdl._images.jpeg_bands import in_bands

ImageLike = PathLike | Image.Image | Any

MAX_PIXELS = 175_000_000
# Pillow knows many more, some of which start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "TGA")
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .pnm .jp2 .tga".split()
)

_TURN = Image.Transpose
_UPRIGHT = {  # by EXIF's orientation
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}
_NARROW = 1 << 14  # a span of 16-bit values: 14-bit sensors stay below it
_LARGE = 1 << 24  # pixels
_one_large_image = threading.Lock()


def read_pixels(
    image: ImageLike, stretch_contrast: bool = False, remark: Remark = warn, threads: int = 1
) -> np.ndarray:
    """Returns [H, W, C] with 1 to 4 channels: uint8, or float32 in [0, 1]. Reading a result again changes nothing."""
    if isinstance(image, str | os.PathLike):
        name = str(image)
        with reading(image, DataError) as file, _decoding(name):
            pixels = _of_file(file, threads)
    elif isinstance(image, Image.Image):
        name = getattr(image, "filename", "") or "the image"
        with _decoding(name):
            pixels = _upright_pixels(_within_limit(image))
    elif hasattr(image, "__array__"):
        name = "the image"
        pixels = np.asarray(image)
    else:
        raise DataError(f"an image must be a path, a PIL image or an array, not {type(image).__name__}")
    return _scaled(_checked(pixels, name), name, stretch_contrast, remark)


def check_image(path: PathLike, stretch_contrast: bool, remark: Remark) -> tuple[int, int]:
    """Reports what `read_pixels` would, in little memory. Returns the upright (width, height)."""
    with reading(path, DataError) as file, _decoding(str(path)):
        image = _open(file)
        size = image.size
        image.draft(None, (1, 1))  # a JPEG is then read to its end, but kept at an eighth of its size
        shrunk = image.size != size
        with _one_large_image if image.width * image.height > _LARGE else contextlib.nullcontext():
            image = _loaded(image, file)
            size = size if shrunk else image.size
            if image.mode.startswith(("I", "F")):
                _scaled(_checked(_upright_pixels(image), str(path)), str(path), stretch_contrast, remark)
            sideways = _orientation(image) in (5, 6, 7, 8)
            del image
    return size[::-1] if sideways else size


class _PillowsLimit:
    """Pillow warns at half of jdl's limit. Its own is a global, so it is raised only while jdl reads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._before = Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                self._before = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = self._before and max(self._before, 2 * MAX_PIXELS)
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                Image.MAX_IMAGE_PIXELS = self._before


_raised_limit = _PillowsLimit()


@contextlib.contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        with _raised_limit:
            yield
    except UnidentifiedImageError:
        raise DataError(f"{name}: not an image in a format that jdl reads ({', '.join(_FORMATS)})") from None
    except Image.DecompressionBombError:
        raise DataError(f"{name}: over the limit of {MAX_PIXELS:,} pixels") from None
    except MemoryError:  # no fault of the image, so it must not be skipped as one
        raise MemoryError(f"{name}: there is not enough memory to decode it") from None
    except (DataError, Warning):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        raise DataError(f"{name}: the image is damaged: {error}") from None


def _open(file: BinaryIO) -> Image.Image:
    Image.preinit()
    try:
        return _within_limit(Image.open(file, formats=_FORMATS[:4]))
    except UnidentifiedImageError:
        Image.init()  # loads every plugin, which is slow
        return _within_limit(Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]))


def _of_file(file: BinaryIO, threads: int) -> np.ndarray:
    image = _open(file)
    if image.format in ("JPEG", "MPO") and image.mode == "RGB" and file.seekable():
        length = min(file.seek(0, os.SEEK_END), MAX_PIXELS)
        file.seek(0)
        data = file.read(length)
        # This is Pillow's decoder without its two copies. It refuses any flaw, and Pillow then judges the file.
        with contextlib.suppress(ValueError):
            pixels = in_bands(data, image.size, threads)
            pixels = decode_jpeg(data) if pixels is None else pixels
            turn = _UPRIGHT.get(_orientation(image) or 1)
            return pixels if turn is None else np.asarray(Image.fromarray(pixels).transpose(turn))
    return _upright_pixels(_loaded(image, file))


def _within_limit(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _loaded(image: Image.Image, file: BinaryIO) -> Image.Image:
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO") or (whole := without_end_marker(file)) is None:
            raise
        return whole
    return image


def _orientation(image: Image.Image) -> int | None:
    try:
        return int(image.getexif()[ExifTags.Base.Orientation])
    except Exception:  # there is none, or Pillow cannot read the block; viewers then show the pixels as they lie
        return None


def _upright_pixels(image: Image.Image) -> np.ndarray:
    image.load()  # turns a TIFF, and drops its tag
    if (orientation := _orientation(image)) in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    if image.mode.startswith("I"):
        pixels = np.asarray(image)
        # Pillow widens some 16-bit files to 32 bits.
        return pixels.astype(np.uint16) if pixels.min() >= 0 and pixels.max() < 1 << 16 else pixels
    if image.mode not in ("L", "LA", "RGB", "RGBA", "F"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def _scaled(pixels: np.ndarray, name: str, stretch_contrast: bool, remark: Remark) -> np.ndarray:
    """Turns 16-bit values into fractions. Sensors of 12 or 14 bits and thermal cameras use few of them."""
    if pixels.dtype.itemsize != 2:
        return pixels
    colour = pixels[..., : 1 if pixels.shape[2] < 3 else 3]
    low = int(colour.min())
    high = int(colour.max())
    if stretch_contrast and low < high:
        return ((pixels - np.float32(low)) / np.float32(high - low)).clip(0, 1)
    if 0 < high - low < _NARROW:
        remark(
            name,
            "its 16-bit values span under a quarter of their range, so the network sees little contrast; "
            "--stretch-contrast (stretch_contrast=True) spreads them over all of it",
        )
    return pixels / np.float32(65535)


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
    """Converts between grey, grey with alpha, RGB and RGBA. Alpha is dropped, as in Darknet and OpenCV."""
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
    """Converts the result of `read_pixels` to uint8 with this many channels."""
    if pixels.dtype == np.uint8 and pixels.shape[2] == channels:
        return pixels
    return (with_channels(to_fractions(pixels, pixels), channels).clip(0, 1) * 255).round().astype(np.uint8)
