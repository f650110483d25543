"""Decoded images, kept in memory while there is room."""

import threading
from typing import NamedTuple

import numpy as np
from PIL import Image

from jdl._images.reading import as_bytes
from jdl.data._dataset import Dataset, pixels_of

_MAX_BYTES = 2 << 30
_MAX_OVERSIZE = 3  # times the network's input; no crop zooms in further


class Decoded(NamedTuple):
    image: Image.Image
    aspect: float  # width over height, before it was made smaller
    mean: tuple[int, ...]
    boxes: np.ndarray
    labels: np.ndarray


class ImageCache:
    def __init__(self, dataset: Dataset, shape: tuple[int, int, int]) -> None:
        self._dataset = dataset
        self._shape = shape
        self._kept: dict[int, Decoded] = {}
        self._room = _MAX_BYTES
        self._lock = threading.Lock()

    def __getitem__(self, index: int) -> Decoded:
        if index in self._kept:
            return self._kept[index]
        decoded = self._decode(index)
        with self._lock:
            if self._room > 0 and index not in self._kept:
                self._kept[index] = decoded
                self._room -= 4 * decoded.image.width * decoded.image.height
        return decoded

    def _decode(self, index: int) -> Decoded:
        example = self._dataset.examples[index]
        height, width, channels = self._shape
        pixels = as_bytes(pixels_of(example, self._dataset), channels)
        image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
        aspect = image.width / image.height
        size = min(image.width, _MAX_OVERSIZE * width), min(image.height, _MAX_OVERSIZE * height)
        if size != image.size:
            scales = (image.width / size[0], 0, 0, 0, image.height / size[1], 0)
            image = image.transform(size, Image.Transform.AFFINE, scales, Image.Resampling.BILINEAR)
        mean = tuple(round(value) for value in pixels[::8, ::8].mean((0, 1)))
        return Decoded(image, aspect, mean, example.boxes, example.labels)
