"""Random views of images, with their boxes."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from jdl._base.errors import JdlError
from jdl.data._colour import shift_hsv
from jdl.data._image_cache import Decoded


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """How images are varied. The names are those of a cfg, and the defaults change nothing.

    Attributes:
        jitter: each edge of the crop moves by up to this share of the image's side.
        resize: the crop is also zoomed by up to this factor, in or out.
        flip, flip_vertical: mirror half of the images.
        hue: shift by up to this share of a turn.
        saturation, exposure: multiply or divide HSV's S and V by up to this.
        mosaic: half of the time, join parts of four images.
        mixup: half of the time, blend two images.
        least_visible: drop a box of which a smaller share is in view. One under a pixel wide is always dropped.

    Example:
        >>> jdl.data.Augmentation(jitter=0.2, flip=True, hue=0.1).mosaic
        False
    """

    jitter: float = 0.0
    resize: float = 1.0
    flip: bool = False
    flip_vertical: bool = False
    hue: float = 0.0
    saturation: float = 1.0
    exposure: float = 1.0
    mosaic: bool = False
    mixup: bool = False
    least_visible: float = 0.0

    def __post_init__(self) -> None:
        limits = dict.fromkeys(["resize", "saturation", "exposure"], (0.01, 100))
        for name, (low, high) in (limits | dict.fromkeys(["jitter", "hue", "least_visible"], (0, 1))).items():
            if not (isinstance(value := getattr(self, name), numbers.Real) and low <= float(value) <= high):
                raise JdlError(f"Augmentation: {name} must be from {low} to {high}, not {value!r}")
        for name in ("flip", "flip_vertical", "mosaic", "mixup"):
            if (value := getattr(self, name)) not in (0, 1):  # a share, such as 0.5, would be taken for 1
                raise JdlError(f"Augmentation: {name} must be 0 or 1, not {value!r}")
            object.__setattr__(self, name, bool(value))


class Sample(NamedTuple):
    pixels: np.ndarray  # [C, H, W] in [0, 1]: NumPy is slow along an axis as short as three channels
    boxes: np.ndarray  # [T, 4] in pixels
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class Sampler:
    augmentation: Augmentation
    size: tuple[int, int]  # (width, height)
    letterbox: bool | str
    capacity: int  # of boxes
    grey: int  # of the letterbox, from 0 to 255

    def __call__(self, source: Decoded, another: Callable[[], Decoded], random: np.random.Generator) -> Sample:
        whole = (0, 0, *self.size)
        if self.augmentation.mosaic and random.random() < 0.5:
            sample = self._mosaic([source, another(), another(), another()], random)
            if len(sample.labels) <= self.capacity:  # else a plain view, since no box may go unlabelled
                return sample
        sample = self._view(source, whole, random)
        if self.augmentation.mixup and random.random() < 0.5:
            other = self._view(another(), whole, random)
            return _joined((sample.pixels + other.pixels) / 2, [sample, other])
        return sample

    def _mosaic(self, sources: list[Decoded], random: np.random.Generator) -> Sample:
        width, height = self.size
        x, y = (math.ceil(side * random.uniform(0.2, 0.8)) for side in self.size)
        tiles = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        views = [self._view(source, tile, random) for source, tile in zip(sources, tiles, strict=True)]
        return _joined(np.block([[view.pixels for view in views[:2]], [view.pixels for view in views[2:]]]), views)

    def _view(self, source: Decoded, tile: tuple[int, ...], random: np.random.Generator) -> Sample:
        """A part of a random view, of the tile's size, with boxes moved to where the tile lies."""
        change = self.augmentation
        canvas = np.array(self.size)
        corner = np.array(tile[:2])
        extent = np.array(tile[2:]) - corner
        start, span = self._crop(source, random)
        mirrored = (random.random(2) < 0.5) & (change.flip, change.flip_vertical)
        start = np.where(mirrored, start + span, start)
        span = np.where(mirrored, -span, span)
        step = span / canvas  # fractions of the image for each pixel of the tile
        start = start + step * random.uniform(0, 1, 2) * (canvas - extent)

        across, down = step * source.image.size
        left, top = start * source.image.size
        fill = (self.grey,) * len(source.mean) if self.letterbox else source.mean
        # Not antialiased, like the resize that the model will meet in `detect`.
        affine = Image.Transform.AFFINE
        bilinear = Image.Resampling.BILINEAR
        image = source.image.transform(tuple(extent), affine, (across, 0, left, 0, down, top), bilinear, fillcolor=fill)
        pixels = np.stack([np.asarray(band) for band in image.split()]) / np.float32(255)
        factors = (_factor(limit, random) for limit in (change.saturation, change.exposure))
        pixels = shift_hsv(pixels, random.uniform(-change.hue, change.hue), *factors)

        boxes = np.sort((source.boxes.reshape(-1, 2, 2) - start) / step, 1)
        inside = boxes.clip(0, extent)
        full = boxes[:, 1] - boxes[:, 0]
        seen = inside[:, 1] - inside[:, 0]
        kept = (seen >= 1).all(1) & (seen.prod(1) >= change.least_visible * full.prod(1) - 1e-6)
        order = random.permutation(np.flatnonzero(kept))
        return Sample(pixels, (inside + corner).reshape(-1, 4)[order], source.labels[order])

    def _crop(self, source: Decoded, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Its top left and its size, in fractions of the image. It may reach beyond it."""
        near, far = random.uniform(-self.augmentation.jitter, self.augmentation.jitter, (2, 2))
        span = jittered = np.maximum(1 - near - far, 0.1)
        if self.letterbox:
            excess = source.aspect * span[0] / span[1] / (self.size[0] / self.size[1])
            span = span * (max(1 / excess, 1), max(excess, 1))
        zoomed = span * _factor(self.augmentation.resize, random)
        margin = 0 if self.letterbox == "top_left" else (span - jittered) / 2
        return near - margin + (span - zoomed) * random.uniform(0, 1, 2), zoomed


def _factor(limit: float, random: np.random.Generator) -> float:
    return float(random.uniform(min(1, limit), max(1, limit)) ** (1 if random.random() < 0.5 else -1))


def _joined(pixels: np.ndarray, views: list[Sample]) -> Sample:
    return Sample(pixels, np.concatenate([v.boxes for v in views]), np.concatenate([v.labels for v in views]))
