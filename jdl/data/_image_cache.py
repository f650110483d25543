"""Decoded images, kept in memory while there is room."""

import threading
from typing import NamedTuple

import numpy as np

from jdl._base.detector import InputSpec
from jdl._images.reading import as_bytes, to_fractions, with_channels
from jdl._images.resizing import Size, averaged, placement, resized, taps
from jdl.data._dataset import Dataset, pixels_of
from jdl.data._example import Example

_MAX_BYTES = 2 << 30
_MAX_OVERSIZE = 3  # times the network's input; no crop zooms in further


class Decoded(NamedTuple):
    example: Example
    pixels: np.ndarray
    size: Size  # before it was made smaller
    mean: np.ndarray  # of each of the network's channels, from 0 to 1


class ImageCache:
    def __init__(self, dataset: Dataset, spec: InputSpec, is_cropped: bool) -> None:
        self._dataset = dataset
        self._spec = spec
        self._is_cropped = is_cropped
        self._kept: dict[int, Decoded] = {}
        self._room = 0 if dataset.is_lazy else _MAX_BYTES  # A lazy source may vary its items.
        self._lock = threading.Lock()

    def __getitem__(self, index: int) -> Decoded:
        if index in self._kept:
            return self._kept[index]
        result = decoded(self._dataset.examples[index], self._dataset, self._spec)
        if not self._dataset.is_lazy:  # whether it is kept or not, so that the stream does not depend on the room
            result = self._smaller(result)
        with self._lock:
            if self._room > 0 and index not in self._kept:
                self._kept[index] = result
                self._room -= result.pixels.nbytes
        return result

    def _smaller(self, image: Decoded) -> Decoded:
        spec = self._spec
        size = tuple(min(side, _MAX_OVERSIZE * room) for side, room in zip(image.size, spec.input_shape, strict=False))
        if size == image.size:
            return image
        if not self._is_cropped:  # This is then the only resize, as in `detect`.
            size = placement(image.size, spec.input_shape[:2], spec.letterbox)[2:]
        tables = (taps(*sides, spec.align_corners, spec.cubic) for sides in zip(image.size, size, strict=True))
        pixels = averaged(image.pixels, size) if spec.area else resized(image.pixels, *tables)
        is_bytes = self._is_cropped and image.pixels.dtype == np.uint8
        return image._replace(pixels=as_bytes(pixels, pixels.shape[2]) if is_bytes else pixels)


def decoded(example: Example, dataset: Dataset, spec: InputSpec) -> Decoded:
    pixels = pixels_of(example, dataset)
    mean = with_channels(to_fractions(pixels[::8, ::8], pixels), spec.input_shape[2]).mean((0, 1))
    return Decoded(example, pixels, (pixels.shape[0], pixels.shape[1]), mean)
