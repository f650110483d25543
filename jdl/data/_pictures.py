"""Decoded pictures, kept in memory while there is room."""

import threading
from typing import NamedTuple

import numpy as np
from PIL import Image

from jdl._images.reading import as_bytes
from jdl.data._dataset import Dataset, pixels_of

_MOST_BYTES = 2 << 30
_MOST_OVERSIZE = 3  # times the network's input; no crop zooms in further


class Picture(NamedTuple):
    image: Image.Image
    aspect: float  # width over height, before it was made smaller
    mean: tuple[int, ...]
    boxes: np.ndarray
    labels: np.ndarray


class Pictures:
    def __init__(self, dataset: Dataset, shape: tuple[int, int, int]) -> None:
        self._dataset, self._shape = dataset, shape
        self._kept: dict[int, Picture] = {}
        self._room, self._lock = _MOST_BYTES, threading.Lock()

    def __getitem__(self, index: int) -> Picture:
        if index in self._kept:
            return self._kept[index]
        picture = self._decode(index)
        with self._lock:
            if self._room > 0 and index not in self._kept:
                self._kept[index] = picture
                self._room -= 4 * picture.image.width * picture.image.height
        return picture

    def _decode(self, index: int) -> Picture:
        example, (height, width, channels) = self._dataset.examples[index], self._shape
        pixels = as_bytes(pixels_of(example, self._dataset), channels)
        image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
        aspect = image.width / image.height
        size = min(image.width, _MOST_OVERSIZE * width), min(image.height, _MOST_OVERSIZE * height)
        if size != image.size:
            scales = (image.width / size[0], 0, 0, 0, image.height / size[1], 0)
            image = image.transform(size, Image.Transform.AFFINE, scales, Image.Resampling.BILINEAR)
        mean = tuple(round(value) for value in pixels[::8, ::8].mean((0, 1)))
        return Picture(image, aspect, mean, example.boxes, example.labels)
