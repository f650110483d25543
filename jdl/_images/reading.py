"""Reads an image of any common kind as upright pixels."""

import contextlib
import io
import os
import threading
from collections.abc import Iterator
from typing import IO, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from jdl._base.errors import DataError, Remark, warn
from jdl._base.files import PathLike, reading
from jdl._images import deep_colour
from jdl._images.jpeg import decode_jpeg


class _Encoded(NamedTuple):
    name: str
    data: bytes


ImageLike = PathLike | Image.Image | ArrayLike | bytes | bytearray | memoryview | IO[bytes] | _Encoded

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
_PREVIEW_OR_MASK = 0b101  # of a TIFF page's type
_NARROW = 1 << 14  # a span of 16-bit values: 14-bit sensors stay below it
_LARGE = 1 << 24  # pixels
_MAX_COPIED_BYTES = 64 << 20
_one_large_image = threading.Lock()


def snapshot(image: ImageLike) -> ImageLike:
    """Returns what `read_pixels` can read later, even if the caller has put its next frame in that array or file."""
    if not isinstance(image, str | os.PathLike):
        return _encoded(image) or (np.asarray(image).copy() if hasattr(image, "__array__") else image)
    with reading(image, DataError) as file:
        return image if os.fstat(file.fileno()).st_size > _MAX_COPIED_BYTES else _Encoded(str(image), file.read())


def _encoded(image: ImageLike) -> _Encoded | None:
    """Returns the content of an image's file, if it was given as bytes or as a file object."""
    if isinstance(image, io.TextIOBase):
        raise DataError("an image's file must be opened in binary mode, with 'rb'")
    data = image.read() if hasattr(image, "read") else image
    if isinstance(data, bytes | bytearray | memoryview):
        return _Encoded("the image's bytes", bytes(data))
    return image if isinstance(image, _Encoded) else None


def read_pixels(image: ImageLike, stretch_contrast: bool = False, remark: Remark = warn) -> np.ndarray:
    """Returns [H, W, C] with 1 to 4 channels: uint8, or float32 in [0, 1]. Reading a result again changes nothing."""
    if isinstance(image, str | os.PathLike):
        name = str(image)
        with reading(image, DataError) as file, _decoding(name):
            pixels = _pixels_of(_open(file, name), name, stretch_contrast)
    elif encoded := _encoded(image):
        name = encoded.name
        with _decoding(name):
            pixels = _pixels_of(_open(io.BytesIO(encoded.data), name), name, stretch_contrast)
    elif isinstance(image, Image.Image):
        name = getattr(image, "filename", "") or "the image"
        with _decoding(name):
            is_deep = deep_colour.is_deep_colour(_within_limit(image))
            pixels = _deep_pixels(image, name, stretch_contrast) if is_deep else _upright_pixels(image)
    elif hasattr(image, "__array__"):
        name = "the image"
        pixels = np.asarray(image)
    else:
        raise DataError(f"an image must be a path, a PIL image, an array or a file's bytes, not {type(image).__name__}")
    return _scaled(_checked(pixels, name), name, stretch_contrast, remark)


def check_image(path: PathLike, stretch_contrast: bool, remark: Remark) -> tuple[int, int]:
    """Reports what `read_pixels` would, in little memory. Returns the upright (width, height)."""
    name = str(path)
    with reading(path, DataError) as file, _decoding(name):
        image = _open(file, name)
        if decode_jpeg(image, file, small=True) is None:
            with _one_large_image if image.width * image.height > _LARGE else contextlib.nullcontext():
                if image.mode.startswith(("I", "F")) or deep_colour.is_deep_colour(image):
                    pixels = _checked(_pixels_of(image, name, stretch_contrast), name)
                    return _scaled(pixels, name, stretch_contrast, remark).shape[1::-1]
                with contextlib.closing(image):  # frees the pixels before the next large image is read
                    image.load()
                    return _upright_size(image)
        return _upright_size(image)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    return image.size[::-1] if _orientation(image) in (5, 6, 7, 8) else image.size


@contextlib.contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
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


def _open(file: IO[bytes], name: str) -> ImageFile:
    Image.preinit()
    try:
        image = Image.open(file, formats=_FORMATS[:4])
    except UnidentifiedImageError:
        Image.init()  # loads every plugin, which is slow
        image = Image.open(file, formats=[each for each in _FORMATS if each in Image.OPEN])
    if _has_more_pages(_within_limit(image)):
        raise DataError(
            f"{name}: has several pages or frames; save each as a file, "
            "or in Python pass PIL.ImageSequence.Iterator(image) to jdl.detect"
        )
    return image


def _has_more_pages(image: Image.Image) -> bool:
    """Previews, masks and a phone's depth or gain maps are no pages."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    from PIL.TiffImagePlugin import TiffImageFile

    if not isinstance(image, TiffImageFile):
        return True
    for page in range(1, image.n_frames):
        with contextlib.suppress(SyntaxError):  # Pillow has read the tags, but has no mode for a mask.
            image.seek(page)
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK:
            return True
    image.seek(0)
    return False


def _pixels_of(image: ImageFile, name: str, stretch_contrast: bool) -> np.ndarray:
    """Decodes a file that `_open` has opened."""
    if deep_colour.is_deep_colour(image):
        return _deep_pixels(image, name, stretch_contrast)
    if (pixels := decode_jpeg(image, cast(IO[bytes], image.fp))) is None:
        return _upright_pixels(image)
    return np.asarray(_turned(Image.fromarray(pixels), image)) if _orientation(image) in _UPRIGHT else pixels


def _deep_pixels(image: Image.Image, name: str, stretch_contrast: bool) -> np.ndarray:
    """Leaves the image itself unloaded, so that it can be read again."""
    if not deep_colour.is_planar(image):
        high = _upright_pixels(deep_colour.reopened(image))
        if (low := deep_colour.low_bytes(image)) is not None:
            return high.astype(np.uint16) << 8 | _upright_pixels(low)
        if not stretch_contrast and np.ptp(high[..., : 1 if high.shape[2] < 3 else 3]) >= _NARROW >> 8:
            return high  # as good as any 8-bit image
    raise DataError(f"{name}: jdl cannot read all 16 bits of this kind of file; save it as a grey or an RGB PNG")


def _within_limit(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _orientation(image: Image.Image) -> int | None:
    try:
        return int(image.getexif()[ExifTags.Base.Orientation])
    except Exception:  # there is none, or Pillow cannot read the block; viewers then show the pixels as they lie
        return None


def _turned(picture: Image.Image, tagged: Image.Image) -> Image.Image:
    return picture.transpose(_UPRIGHT[orientation]) if (orientation := _orientation(tagged)) in _UPRIGHT else picture


def _upright_pixels(image: Image.Image) -> np.ndarray:
    image.load()  # turns a TIFF, and drops its tag
    image = _turned(image, image)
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
