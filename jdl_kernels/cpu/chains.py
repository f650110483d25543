"""Picks the maps that go from layer to layer a few rows at a time, and so never leave a core's cache."""

import math
from collections.abc import Sequence

from jdl_kernels.cpu.steps import Algorithm, StepSpec

_MIN_MAP = 1 << 18  # floats
_MIN_THIN_MAP = 1 << 15
_MAX_WEIGHTS = 1 << 15
# All the windows of a chain must fit in a level 2 cache while each holds several rows.
_ROWS = 2
_MAX_WINDOWS = 80 << 10


def worth_chaining(first: StepSpec, second: StepSpec) -> bool:
    """Returns whether the map between two layers is too large for a core's cache, while their weights fit in it."""
    least = _MIN_THIN_MAP if _is_thin(first) and _is_thin(second) else _MIN_MAP
    return _is_light(first) and _is_light(second) and math.prod(first.output_shape) >= least


def _is_thin(layer: StepSpec) -> bool:
    """Whether a layer is bound by memory traffic, as those of an inverted residual are."""
    narrow, wide = sorted((layer.input_shape[3], layer.output_shape[3]))
    return layer.kind != Algorithm.DIRECT or narrow <= 16 or 3 * narrow <= wide


def _is_light(layer: StepSpec) -> bool:
    weights = math.prod(layer.window) * layer.input_shape[3] * layer.output_shape[3] / layer.geometry.groups
    weights /= layer.product.values_per_word
    is_convolution = layer.kind in (Algorithm.DIRECT, Algorithm.DEPTHWISE) and not layer.pooled
    return layer.kind == "max_pool" or (is_convolution and weights <= _MAX_WEIGHTS)


def breaks(layers: Sequence[StepSpec]) -> set[int]:
    """Splits a chain at its smallest maps until each part fits in cache. Returns the indices of the splits."""
    if len(layers) <= 3 or _window_floats(layers) <= _MAX_WINDOWS:
        return set()
    at = min(range(len(layers) - 1), key=lambda at: (math.prod(layers[at].output_shape), abs(2 * at + 2 - len(layers))))
    return {*breaks(layers[: at + 1]), at, *(at + 1 + later for later in breaks(layers[at + 1 :]))}


def _window_floats(layers: Sequence[StepSpec]) -> int:
    total = 0
    rows = _ROWS
    for layer in reversed(layers[1:]):
        _, height, width, channels = layer.input_shape
        span = (layer.window[0] - 1) * layer.geometry.dilation[0] + 1
        rows = min(height, (rows - 1) * layer.geometry.strides[0] + span)
        total += rows * width * channels
    return total
