"""Runs a network's layers one at a time, each on the dump's version of its inputs where there is one."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jdl._modules.layers import INPUT, Layer, Layers
from jdl.comparison._dump import Stored
from jdl.comparison._layouts import arranged


def error_between(got: np.ndarray, want: np.ndarray | None) -> float:
    """The largest |got - want| / (1 + |want|). Infinite for NaN, and for a `want` that has another shape."""
    if want is None:
        return np.inf
    with np.errstate(all="ignore"):
        error = float((np.abs(got - want) / (1 + np.abs(want))).max())
    return np.inf if np.isnan(error) else error


class Step(NamedTuple):
    """A layer that the dump holds. Its `span` is the layers run to reach it from the arrays in `known`."""

    layers: Layers
    layer: Layer
    span: tuple[Layer, ...]
    known: Mapping[int, np.ndarray]
    got: np.ndarray
    stored: np.ndarray
    layout: str

    def reference(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """The dump's array in jdl's layout; None if it has another shape."""
        return arranged(self.stored, shape, self.layout)

    def error(self, got: np.ndarray) -> float:
        return error_between(got, self.reference(got.shape))

    def rerun(self, modules: Mapping[int, Any], known: Mapping[int, np.ndarray]) -> np.ndarray:
        """Runs the span again, with these modules in place of the layers' own."""
        arrays = dict(known)
        for layer in self.span:
            arrays[layer.number] = self.layers.run(layer, arrays, modules.get(layer.number))
        return arrays[self.layer.number]


def steps(layers: Layers, dump: Mapping[int, Stored], x: np.ndarray, layout: str) -> Iterator[Step]:
    needed = layers.layers[: max(dump) + 1]
    last_use = {source: layer.number for layer in needed for source in layer.sources}
    arrays = {INPUT: x}
    # For each array in use, the layers and the dump's arrays that it came from.
    origins: dict[int, tuple[dict[int, Layer], dict[int, np.ndarray]]] = {INPUT: ({}, {INPUT: x})}
    for layer in needed:
        index = layer.number
        got = arrays[index] = layers.run(layer, arrays)
        span = {number: each for source in layer.sources for number, each in origins[source][0].items()}
        known = {number: each for source in layer.sources for number, each in origins[source][1].items()}
        origins[index] = span | {index: layer}, known
        if index in dump and layer.is_compared:
            stored = dump[index].read().astype(np.float32, copy=False)
            step = Step(layers, layer, (*(span[number] for number in sorted(span)), layer), known, got, stored, layout)
            yield (step := _in_nearer_order(step))
            want = step.reference(got.shape)
            if want is not None and np.isfinite(want).all():
                arrays[index] = want
                origins[index] = ({}, {index: want})
        for unused in [number for number in arrays if last_use.get(number, number) <= index]:
            del arrays[unused], origins[unused]


def _in_nearer_order(step: Step) -> Step:
    if step.layer.reordered is None or (plain := step.reference(step.got.shape)) is None:
        return step
    other = step._replace(stored=step.layer.reordered(plain), layout="NHWC")
    return other if other.error(step.got) < step.error(step.got) else step
