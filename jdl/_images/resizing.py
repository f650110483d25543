"""Darknet's resize and letterbox. They run in NumPy, so that a new image size compiles nothing."""

import functools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from jdl._base.errors import JdlError
from jdl._images.reading import to_fractions


def resized(pixels: np.ndarray, height: int, width: int, align_corners: bool, cubic: bool = False) -> np.ndarray:
    """Returns float32 in [0, 1]."""
    if cubic:  # It overshoots at edges.
        return to_fractions(_cubic(_cubic(pixels, 0, height), 1, width), pixels).clip(0, 1)
    return to_fractions(_resize(pixels, height, width, align_corners), pixels)


def placement(image: Sequence[int], canvas: Sequence[int], letterbox: bool | str) -> tuple[int, int, int, int]:
    """Returns the (top, left, height, width) that an image of this (height, width) takes on the canvas."""
    if letterbox not in (False, True, None, "centred", "top_left"):
        raise JdlError(f'letterbox must be False, True, "centred" or "top_left", not {letterbox!r}')
    if not letterbox:
        return 0, 0, canvas[0], canvas[1]
    scale = min(Fraction(room, side) for room, side in zip(canvas, image, strict=True))
    height, width = (max(1, round(side * scale) if letterbox == "centred" else int(side * scale)) for side in image)
    if letterbox == "top_left":
        return 0, 0, height, width
    return (canvas[0] - height) // 2, (canvas[1] - width) // 2, height, width


def to_image_fractions(
    boxes: np.ndarray, image: Sequence[int], canvas: Sequence[int], letterbox: bool | str
) -> np.ndarray:
    """Takes boxes [K, 4] from fractions of the canvas to fractions of the image on it."""
    if not letterbox:
        return boxes
    top, left, height, width = np.divide(placement(image, canvas, letterbox), [*canvas, *canvas])
    filled = np.array([width, height] * 2, np.float32)
    # Darknet does not round the margin here, so an odd one shifts its boxes by half an input pixel.
    corner = np.array([left, top] * 2, np.float32) if isinstance(letterbox, str) else (1 - filled) / 2
    return (boxes - corner) / filled


def _resize(pixels: np.ndarray, height: int, width: int, align_corners: bool) -> np.ndarray:
    channels = pixels.shape[2]
    above, below, down = _neighbours(pixels.shape[0], height, align_corners)
    rows = _blend(pixels[above], pixels[below], down[:, None, None]).reshape(height, -1)
    # Flat indices: NumPy is slow at arrays whose last axis is as short as three channels.
    left, right, across = (np.repeat(each, channels) for each in _neighbours(pixels.shape[1], width, align_corners))
    channel = np.tile(np.arange(channels), width)
    first, second = (rows.take(column * channels + channel, 1) for column in (left, right))
    return _blend(first, second, across).reshape(height, width, channels)


def _cubic(pixels: np.ndarray, axis: int, target: int) -> np.ndarray:
    inputs, weights = _cubic_taps(pixels.shape[axis], target)
    shaped = weights.T.reshape(4, target, *[1] * (2 - axis))
    return np.asarray(sum(pixels.take(at, axis) * by for at, by in zip(inputs.T, shaped, strict=True)), np.float32)


def _cubic_taps(source: int, target: int) -> tuple[np.ndarray, np.ndarray]:
    """Keys' kernel for a = -0.75."""
    position = ((np.arange(target) + 0.5) * source / target - 0.5)[:, None]
    inputs = np.floor(position).astype(np.intp) + np.arange(-1, 3)
    gap = np.abs(inputs - position)
    weights = np.where(gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * (gap - 2) ** 2)
    return inputs.clip(0, source - 1), weights.astype(np.float32)


@functools.lru_cache(64)
def taps(source: int, target: int, align_corners: bool, cubic: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each output along an axis, two inputs and the share of the second, or four inputs and their weights."""
    if cubic:
        return _cubic_taps(source, target)
    first, second, share = _neighbours(source, target, align_corners)
    return np.stack([first, second], 1), share[:, None]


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
