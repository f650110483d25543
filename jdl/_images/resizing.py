"""Darknet's resize and letterbox. They run in NumPy, so that a new image size compiles nothing."""

from collections.abc import Sequence

import numpy as np

from jdl._base.errors import ShapeError
from jdl._images.reading import ImageLike, read_pixels, to_fractions, with_channels


def preprocess(
    image: ImageLike,
    shape: Sequence[int],
    *,
    letterbox: bool = False,
    align_corners: bool = True,
    stretch_contrast: bool = False,
) -> np.ndarray:
    """Turns an image into a network's input: float32 [height, width, channels] in [0, 1], RGB or grey.

    Resizing is Darknet's, bilinear with aligned corners and no antialiasing, except that the last row
    never comes out black.

    Args:
        image: a path, a PIL image, or an array [H, W] or [H, W, C] of uint8, uint16 or floats in [0, 1].
            EXIF rotation is applied, and alpha is dropped.
        shape: (height, width, channels).
        letterbox: keep the proportions and centre the image on grey, instead of stretching it.
        align_corners: False lines up the outer edges of the pixels instead of the centres of the corner
            pixels, as OpenCV and PyTorch do.
        stretch_contrast: spread the values of a 16-bit image, from its lowest to its highest, over [0, 1].

    Example:
        >>> print(jdl.preprocess(np.array([[0, 255]], np.uint8), (1, 3, 1)).ravel())
        [0.  0.5 1. ]
    """
    if len(shape) != 3 or min(shape) < 1 or shape[2] > 4:
        raise ShapeError(f"preprocess: shape must be (height, width, channels) with 1 to 4 channels, not {shape}")
    pixels = read_pixels(image, stretch_contrast)
    height, width = letterboxed_size(pixels.shape[:2], shape[:2]) if letterbox else shape[:2]
    resized = with_channels(to_fractions(_resize(pixels, height, width, align_corners), pixels), shape[2])
    if not letterbox:
        return resized
    canvas = np.full(shape, 0.5, np.float32)
    top = (shape[0] - height) // 2
    left = (shape[1] - width) // 2
    canvas[top : top + height, left : left + width] = resized
    return canvas


def letterboxed_size(image: Sequence[int], canvas: Sequence[int]) -> tuple[int, int]:
    height, width = image
    room_down, room_across = canvas
    if room_across * height < room_down * width:
        return max(1, height * room_across // width), room_across
    return room_down, max(1, width * room_down // height)


def _resize(pixels: np.ndarray, height: int, width: int, align_corners: bool) -> np.ndarray:
    channels = pixels.shape[2]
    above, below, down = _neighbours(pixels.shape[0], height, align_corners)
    rows = _blend(pixels[above], pixels[below], down[:, None, None]).reshape(height, -1)
    # Flat indices: NumPy is slow at arrays whose last axis is as short as three channels.
    left, right, across = (np.repeat(each, channels) for each in _neighbours(pixels.shape[1], width, align_corners))
    channel = np.tile(np.arange(channels), width)
    first, second = (rows.take(column * channels + channel, 1) for column in (left, right))
    return _blend(first, second, across).reshape(height, width, channels)


def _neighbours(source: int, target: int, align_corners: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if align_corners:
        position = np.arange(target, dtype=np.float32) * (np.float32(source - 1) / np.float32(max(target - 1, 1)))
        position[-1] = source - 1
    else:
        position = np.maximum((np.arange(target) + 0.5) * source / target - 0.5, 0)
    first = np.minimum(position.astype(np.intp), source - 1)
    return first, np.minimum(first + 1, source - 1), (position - first).astype(np.float32)


def _blend(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Overwrites `second` if it is float32 already."""
    result = second.astype(np.float32, copy=False)
    result -= first
    result *= share
    result += first
    return result
