"""Darknet's resize and letterbox. They run in NumPy, so that a new image size compiles nothing."""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jdl._base.errors import JdlError
from jdl._images.reading import to_fractions

Size = tuple[int, int]  # (height, width)
Place = tuple[int, int, int, int]  # the top, left, height and width that an image takes on a canvas
Taps = tuple[np.ndarray, np.ndarray]


class Framing(NamedTuple):
    """Where an image lies in a model's input."""

    image: Size
    canvas: Size
    place: Place
    letterbox: bool | str

    @classmethod
    def of(
        cls, image: Sequence[int], canvas: Sequence[int], letterbox: bool | str, multiple: int | None = None
    ) -> "Framing":
        """With a `multiple`, the canvas shrinks to the least that holds the image, in steps of that."""
        top, left, height, width = placement(image[:2], canvas[:2], letterbox)
        if multiple and letterbox:
            canvas = [side + (room - side) % multiple for room, side in zip(canvas, (height, width), strict=False)]
            top, left = (0, 0) if letterbox == "top_left" else ((canvas[0] - height) // 2, (canvas[1] - width) // 2)
        return cls((image[0], image[1]), (canvas[0], canvas[1]), (top, left, height, width), letterbox)

    def to_fractions(self, points: np.ndarray) -> np.ndarray:
        """Takes (x, y) pairs along the last axis from fractions of the canvas to fractions of the image."""
        if not self.letterbox:
            return points
        top, left, height, width = np.divide(self.place, self.canvas * 2)
        pairs = points.shape[-1] // 2
        filled = np.array([width, height] * pairs, np.float32)
        # Darknet does not round the margin here, so an odd one shifts its boxes by half an input pixel.
        corner = np.array([left, top] * pairs, np.float32) if isinstance(self.letterbox, str) else (1 - filled) / 2
        return (points - corner) / filled


def averaged(pixels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Shrinks the sides that are longer than `size`. Each new pixel is the mean of the area that it covers."""
    result = pixels
    for axis, (source, target) in enumerate(zip(pixels.shape, size, strict=False)):
        if target < source:
            whole, rest = np.divmod(np.arange(target + 1) * source, target)  # each edge's pixel, and how far into it
            shares = (rest / target).astype(np.float32).reshape(-1, *[1] * (2 - axis))
            parts = result.take(np.minimum(whole, source - 1), axis) * shares
            sums = np.add.reduceat(result, whole[:-1], axis, np.float32)
            result = (sums + np.diff(parts, axis=axis)) * np.float32(target / source)
    return np.ascontiguousarray(result if pixels.dtype.kind == "f" else result.round(), pixels.dtype)


def resized(pixels: np.ndarray, rows: Taps, columns: Taps) -> np.ndarray:
    """Returns float32 in [0, 1]."""
    if rows[0].shape[1] == 4:  # A cubic overshoots at edges.
        return to_fractions(_cubic(_cubic(pixels, 0, rows), 1, columns), pixels).clip(0, 1)
    return to_fractions(_bilinear(pixels, rows, columns), pixels)


def placement(image: Sequence[int], canvas: Sequence[int], letterbox: bool | str) -> Place:
    if letterbox not in (False, True, None, "centred", "top_left"):
        raise JdlError(f'letterbox must be False, True, "centred" or "top_left", not {letterbox!r}')
    if not letterbox:
        return 0, 0, canvas[0], canvas[1]
    scale = min(Fraction(room, side) for room, side in zip(canvas, image, strict=True))
    height, width = (max(1, round(side * scale) if letterbox == "centred" else int(side * scale)) for side in image)
    if letterbox == "top_left":
        return 0, 0, height, width
    return (canvas[0] - height) // 2, (canvas[1] - width) // 2, height, width


def _bilinear(pixels: np.ndarray, rows: Taps, columns: Taps) -> np.ndarray:
    height, width, channels = len(rows[0]), len(columns[0]), pixels.shape[2]
    blended = _blend(pixels[rows[0][:, 0]], pixels[rows[0][:, 1]], rows[1][..., None]).reshape(height, -1)
    # Flat indices: NumPy is slow at arrays whose last axis is as short as three channels.
    left, right, across = (np.repeat(each, channels) for each in (*columns[0].T, columns[1]))
    channel = np.tile(np.arange(channels), width)
    first, second = (blended.take(column * channels + channel, 1) for column in (left, right))
    return _blend(first, second, across).reshape(height, width, channels)


def _cubic(pixels: np.ndarray, axis: int, table: Taps) -> np.ndarray:
    inputs, weights = table
    shaped = weights.T.reshape(4, -1, *[1] * (2 - axis))
    return np.asarray(sum(pixels.take(at, axis) * by for at, by in zip(inputs.T, shaped, strict=True)), np.float32)


def _cubic_taps(source: int, target: int) -> tuple[np.ndarray, np.ndarray]:
    """Keys' kernel for a = -0.75."""
    position = ((np.arange(target) + 0.5) * source / target - 0.5)[:, None]
    inputs = np.floor(position).astype(np.intp) + np.arange(-1, 3)
    gap = np.abs(inputs - position)
    weights = np.where(gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * (gap - 2) ** 2)
    return inputs.clip(0, source - 1), weights.astype(np.float32)


@functools.lru_cache(64)
def taps(source: int, target: int, align_corners: bool, cubic: bool) -> Taps:
    """For each output along an axis, two inputs and the share of the second, or four inputs and their weights."""
    if cubic:
        return _cubic_taps(source, target)
    first, second, share = _neighbours(source, target, align_corners)
    return np.stack([first, second], 1), share[:, None]


def _neighbours(source: int, target: int, align_corners: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if align_corners:
        position: np.ndarray = np.arange(target, dtype=np.float32) * (
            np.float32(source - 1) / np.float32(max(target - 1, 1))
        )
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
