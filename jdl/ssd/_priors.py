"""Prior boxes. They depend only on sizes, so they are NumPy arrays and constants under jit."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jdl._base import checks
from jdl._base.errors import JdlError

_CLIPS = ("none", "corners", "sizes", "centres_and_sizes")
VARIANTS = ("caffe", "amdegroot", "torchvision")


@dataclasses.dataclass(frozen=True)
class PriorMap:
    """The priors of one feature map, with the options of Caffe's PriorBox.

    For each of `min_sizes` a cell has its square, the square of sqrt(min * max) if there are `max_sizes`, and
    then a box for each aspect ratio other than 1, directly followed by its reciprocal if `flip`.

    Attributes:
        shape: the map's (height, width).
        min_sizes: the sides of the smaller squares, in pixels of the input.
        max_sizes: none, or one for each of `min_sizes`.
        aspect_ratios: the other boxes' widths over their heights.
        step: pixels from one cell to the next. None spreads the cells evenly over each axis.
        flip: also add each ratio's reciprocal.

    Example:
        >>> jdl.ssd.PriorMap((38, 38), [30], [60], [2]).priors_per_cell
        4
    """

    shape: Sequence[int]
    min_sizes: Sequence[float]
    max_sizes: Sequence[float] = ()
    aspect_ratios: Sequence[float] = ()
    step: float | None = None
    flip: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", checks.per_axis("PriorMap", "shape", self.shape, 2))
        for name in ("min_sizes", "max_sizes", "aspect_ratios"):
            values = tuple(np.ravel(getattr(self, name)).tolist())
            if not all(value > 0 for value in values):
                raise JdlError(f"PriorMap: {name} must be above 0, not {values}")
            object.__setattr__(self, name, values)
        if not self.min_sizes or len(self.max_sizes) not in (0, len(self.min_sizes)):
            raise JdlError("PriorMap: needs min_sizes, and either no max_sizes or one for each of them")

    @property
    def priors_per_cell(self) -> int:
        return len(_cell_sizes(self))


def _cell_sizes(map_: PriorMap) -> list[tuple[float, float]]:
    ratios = [1.0]
    for ratio in map_.aspect_ratios:
        if not any(abs(ratio - known) < 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if map_.flip else [ratio]
    sizes = []
    for index, size in enumerate(map_.min_sizes):
        squares = [size, math.sqrt(size * map_.max_sizes[index])] if map_.max_sizes else [size]
        sizes += [(side, side) for side in squares]
        sizes += [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


def prior_boxes(
    input_size: Sequence[int], maps: Sequence[PriorMap], *, offset: float = 0.5, clip: str = "none"
) -> np.ndarray:
    """Returns priors [K, 4], ordered by map, row, column, and then as in `PriorMap`.

    Args:
        input_size: (height, width) of the network's input.
        maps: a `PriorMap` for each feature map.
        offset: where in its cell a prior is centred.
        clip: what is clamped to [0, 1]: "none", "corners" (Caffe's clip), "sizes" (torchvision's) or
            "centres_and_sizes" (amdegroot's).

    Example:
        >>> print(jdl.ssd.prior_boxes((10, 20), [jdl.ssd.PriorMap((1, 2), [5])]))
        [[0.125 0.25  0.375 0.75 ]
         [0.625 0.25  0.875 0.75 ]]
    """
    checks.choice("prior_boxes", "clip", clip, _CLIPS)
    extent = np.array(checks.per_axis("prior_boxes", "input_size", input_size, 2)[::-1])
    parts = []
    for map_ in maps:
        cells = np.indices(map_.shape)[::-1].reshape(2, -1).T
        centres = (cells + offset) * (map_.step or extent / map_.shape[::-1]) / extent
        sizes = np.array(_cell_sizes(map_)) / extent
        centres = centres.clip(0, 1) if clip == "centres_and_sizes" else centres
        halves = (sizes.clip(0, 1) if clip.endswith("sizes") else sizes) / 2
        parts.append(np.concatenate([centres[:, None] - halves, centres[:, None] + halves], -1).reshape(-1, 4))
    priors = np.concatenate(parts).astype(np.float32)
    return priors.clip(0, 1) if clip == "corners" else priors


def ssd300_maps(variant: str) -> list[PriorMap]:
    checks.choice("SSD300", "variant", variant, VARIANTS)
    sizes = [21, 45, 99, 153, 207, 261, 315] if variant == "torchvision" else [30, 60, 111, 162, 213, 264, 315]
    ratios = [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
    steps = [8, 16, 32, 64, 100, 300]
    return [
        PriorMap((side, side), [sizes[i]], [sizes[i + 1]], ratios[i], steps[i])
        for i, side in enumerate([38, 19, 10, 5, 3, 1])
    ]


def ssd300_priors(variant: str) -> np.ndarray:
    """Returns SSD300's priors, [8732, 4].

    The three sets differ, and weights work only with their own.

    Args:
        variant: "caffe", "amdegroot" or "torchvision".

    Example:
        >>> jdl.ssd.ssd300_priors("caffe").shape
        (8732, 4)
    """
    maps = ssd300_maps(variant)
    clip = {"caffe": "none", "amdegroot": "centres_and_sizes", "torchvision": "sizes"}[variant]
    return prior_boxes((300, 300), maps, clip=clip)
