"""Gives each layer its weights: those of a caffemodel, or fresh ones."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jdl._base.errors import WeightsError, some, warn
from jdl._imported.graph import MAX_CONSTANT_VALUES, check_size
from jdl.caffe._files import StoredLayer


class Wanted(NamedTuple):
    shape: tuple[int, ...]
    fresh: float | None  # the value that it starts with, or None for a random kernel


def start_value(parameters: Any, filler: str, default: float) -> float:
    return getattr(parameters, filler).value if parameters.HasField(filler) else default


class Blobs:
    def __init__(self, path: str | None, layers: Sequence[StoredLayer], seed: int) -> None:
        self._path = path
        self._layers = layers
        self._stored = {layer.name: layer.blobs for layer in layers if layer.blobs}
        self._used = set[str]()
        self._total = 0
        self._generator = np.random.default_rng(seed)

    def take(self, layer: Any, *wanted: Wanted) -> list[np.ndarray]:
        for each in wanted:
            check_size(each.shape, MAX_CONSTANT_VALUES)
            self._total += math.prod(each.shape)
        check_size([self._total], MAX_CONSTANT_VALUES)
        if self._path is None:
            return [self._fresh(each) for each in wanted]
        self._used.add(layer.name)
        stored = self._stored.get(layer.name, [])
        # Old files give every blob four axes.
        if [_squeezed(each.shape) for each in stored] != [_squeezed(each.shape) for each in wanted]:
            found = " and ".join(str(list(each.shape)) for each in stored) or "nothing"
            needed = " and ".join(str(list(each.shape)) for each in wanted)
            raise WeightsError(f"it needs weights of {needed}, and {self._path} has {found} for it")
        return [array.reshape(each.shape) for array, each in zip(stored, wanted, strict=True)]

    def _fresh(self, wanted: Wanted) -> np.ndarray:
        if wanted.fresh is not None:
            return np.full(wanted.shape, wanted.fresh, np.float32)
        bound = math.sqrt(3 / max(math.prod(wanted.shape[1:]), 1))  # Caffe's xavier filler
        return (self._generator.random(wanted.shape, np.float32) * 2 - 1) * np.float32(bound)

    def check_unused(self) -> None:
        """A deploy file may lack a branch that served only training, but no layer that the others were trained on."""
        lacking: dict[str, str | None] = {}  # for each top, a layer with unused weights that it comes from
        for layer in self._layers:
            source = next(filter(None, map(lacking.get, layer.bottoms)), None)
            if source and layer.name in self._used:
                raise WeightsError(
                    f"{self._path}: its layer {layer.name!r} was trained behind {source!r}, which the prototxt lacks, "
                    "so the two files do not belong together"
                )
            is_unused = layer.blobs and layer.name not in self._used
            lacking |= dict.fromkeys(layer.tops, source or (layer.name if is_unused else None))
        if unused := [repr(name) for name in self._stored if name not in self._used]:
            warn(self._path, f"has weights for layers that the prototxt lacks, which are left out: {some(unused, 5)}")


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]
