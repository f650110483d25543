"""Random views of images, with their objects."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jdl._base.detector import InputSpec
from jdl._base.errors import JdlError
from jdl._images.inputs import rendered
from jdl._images.resizing import Framing, Place, Size, placement
from jdl._tasks import Instances, Task
from jdl.data._colour import shift_hsv
from jdl.data._example import objects_of
from jdl.data._image_cache import Decoded


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """How images are varied. The names are those of a cfg, and the defaults change nothing.

    Attributes:
        jitter: each edge of the crop moves by up to this share of the image's side.
        resize: the crop is also zoomed by up to this factor, in or out.
        flip, flip_vertical: mirror half of the images. Keypoints need a skeleton that says which of them swap.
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
            if not (isinstance(value := vars(self)[name], numbers.Real) and low <= float(value) <= high):
                raise JdlError(f"Augmentation: {name} must be from {low} to {high}, not {value!r}")
        for name in ("flip", "flip_vertical", "mosaic", "mixup"):
            if (value := vars(self)[name]) not in (0, 1):  # a share, such as 0.5, would be taken for 1
                raise JdlError(f"Augmentation: {name} must be 0 or 1, not {value!r}")
            object.__setattr__(self, name, bool(value))


class Sample(NamedTuple):
    pixels: np.ndarray  # [H, W, C] in [0, 1]
    objects: Instances


@dataclasses.dataclass(frozen=True)
class Sampler:
    augmentation: Augmentation
    spec: InputSpec  # with no normalisation
    task: Task
    capacity: float  # of objects

    def __call__(self, source: Decoded, another: Callable[[], Decoded], random: np.random.Generator) -> Sample:
        size = self.spec.input_shape[:2]
        if self.augmentation.mosaic and random.random() < 0.5:
            sample = self._mosaic([source, another(), another(), another()], random)
            if len(sample.objects) <= self.capacity:  # else a plain view, since no object may go unlabelled
                return sample
        sample = self._view(source, size, random)
        if self.augmentation.mixup and random.random() < 0.5:
            other = self._view(another(), size, random)
            return Sample((sample.pixels + other.pixels) / 2, Instances.concatenate([sample.objects, other.objects]))
        return sample

    def _mosaic(self, sources: list[Decoded], random: np.random.Generator) -> Sample:
        height, width, _ = self.spec.input_shape
        x, y = (math.ceil(side * random.uniform(0.2, 0.8)) for side in (width, height))
        tiles = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        pixels = np.empty(self.spec.input_shape, np.float32)
        parts = []
        for source, (left, top, right, bottom) in zip(sources, tiles, strict=True):
            pixels[top:bottom, left:right], objects = self._view(source, (bottom - top, right - left), random)
            parts.append(objects.transform(offset=(left, top)))
        return Sample(pixels, Instances.concatenate(parts))

    def _view(self, source: Decoded, size: Size, random: np.random.Generator) -> Sample:
        """Returns a random part of this size of a random view."""
        change = self.augmentation
        top, left, height, width = self._place(source.size, random)
        down, across = random.integers(np.subtract(self.spec.input_shape[:2], size) + 1).tolist()
        view = Framing(source.size, size, (top - down, left - across, height, width), self.spec.letterbox)
        pixels = rendered(source.pixels, view, self.spec, fill=None if self.spec.letterbox else source.mean)
        mirrored = (random.random(2) < 0.5) & (change.flip, change.flip_vertical)
        sign = np.where(mirrored, -1, 1)
        pixels = pixels[:: sign[1], :: sign[0]]
        factors = [_factor(limit, random) for limit in (change.saturation, change.exposure)]
        if change.hue or factors != [1, 1]:  # NumPy is slow along an axis as short as three channels.
            planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
            pixels = shift_hsv(planes, random.uniform(-change.hue, change.hue), *factors).transpose(1, 2, 0)

        scale = sign * np.divide((width, height), source.size[::-1])
        offset = sign * (left - across, top - down) + mirrored * size[::-1]
        objects = objects_of(source.example, self.task, source.size).transform(scale, offset)
        inside = self.task.in_view(objects, size)
        full, seen = (each.boxes[:, 2:] - each.boxes[:, :2] for each in (objects, inside))
        kept = (seen >= 1).all(1) & (seen.prod(1) >= change.least_visible * full.prod(1) - 1e-6)
        return Sample(pixels, inside.take(random.permutation(np.flatnonzero(kept))))

    def _place(self, image: Size, random: np.random.Generator) -> Place:
        """Says where the whole image lands on the canvas, if a random crop of it is to fill that."""
        change, letterbox = self.augmentation, self.spec.letterbox
        canvas = np.array(self.spec.input_shape[:2])
        if (change.jitter, change.resize) == (0, 1):
            return placement(image, self.spec.input_shape[:2], letterbox)
        near, far = random.uniform(-change.jitter, change.jitter, (2, 2))
        span = jittered = np.maximum(1 - near - far, 0.1)  # in fractions of the image
        if letterbox:
            shrinking = span * image / canvas
            span = span * shrinking.max() / shrinking
        zoomed = span * _factor(change.resize, random)
        margin = 0 if letterbox == "top_left" else (span - jittered) / 2
        start = near - margin + (span - zoomed) * random.uniform(0, 1, 2)
        top, left, height, width = np.r_[-start * canvas / zoomed, canvas / zoomed].round().astype(int).tolist()
        return top, left, max(height, 1), max(width, 1)


def _factor(limit: float, random: np.random.Generator) -> float:
    return float(random.uniform(min(1, limit), max(1, limit)) ** (1 if random.random() < 0.5 else -1))
