"""Runs a network's layers one at a time, each on the dump's version of its inputs where there is one."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jdl._base.errors import ShapeError
from jdl.comparison._dump import INPUT, Dump
from jdl.comparison._layouts import arranged, read_as
from jdl.darknet._building import size_advice
from jdl.darknet._config import Config, Layer


@nnx.jit
def _call(module: Any, *inputs: Any) -> jax.Array:
    return module(*inputs)


def run(module: Any, *inputs: np.ndarray) -> np.ndarray:
    with jax.default_matmul_precision("highest"):
        return np.asarray(_call(module, *inputs))


def error_between(got: np.ndarray, want: np.ndarray | None) -> float:
    """The largest |got - want| / (1 + |want|). Infinite for NaN, and for a `want` that has another shape."""
    if want is None:
        return np.inf
    with np.errstate(all="ignore"):
        error = float((np.abs(got - want) / (1 + np.abs(want))).max())
    return np.inf if np.isnan(error) else error


class Step(NamedTuple):
    """A layer that the dump holds. Its `span` is the layers run to reach it from the arrays in `known`."""

    layer: Layer
    span: tuple[Layer, ...]
    known: Mapping[int, np.ndarray]
    got: np.ndarray
    stored: np.ndarray
    layout: str

    def reference(self, shape: tuple[int, ...]) -> np.ndarray | None:
        return arranged(self.stored, shape, self.layout)

    def rerun(self, modules: Mapping[int, Any], known: Mapping[int, np.ndarray]) -> np.ndarray:
        arrays = dict(known)
        for layer in self.span:
            arrays[layer.number] = run(modules[layer.number], *(arrays[source] for source in layer.sources))
        return arrays[self.layer.number]


def steps(config: Config, modules: Mapping[int, Any], dump: Dump, x: np.ndarray, layout: str) -> Iterator[Step]:
    layers = config.layers[: max(dump.arrays) + 1]
    last_use = {source: layer.number for layer in layers for source in layer.sources}
    arrays = {INPUT: x}
    # For each array in use, the layers and the dump's arrays that it came from.
    origins: dict[int, tuple[dict[int, Layer], dict[int, np.ndarray]]] = {INPUT: ({}, {INPUT: x})}
    for layer in layers:
        index = layer.number
        try:
            got = arrays[index] = run(modules[index], *(arrays[source] for source in layer.sources))
        except ShapeError as error:
            raise ShapeError(f"{layer}: {error}{size_advice(config, x.shape[1:3])}") from None
        span = {number: each for source in layer.sources for number, each in origins[source][0].items()}
        known = {number: each for source in layer.sources for number, each in origins[source][1].items()}
        origins[index] = span | {index: layer}, known
        if index in dump.arrays and layer.name != "cost":  # Darknet's [cost] holds a loss, or nothing
            stored = dump.arrays[index].read().astype(np.float32, copy=False)
            if layer.name == "region" and config.dialect == "alexeyab":
                stored = _unflattened_if_nearer(stored, got, layout)
            step = Step(layer, (*(span[number] for number in sorted(span)), layer), known, got, stored, layout)
            yield step
            want = step.reference(got.shape)
            if want is not None and np.isfinite(want).all():
                arrays[index], origins[index] = want, ({}, {index: want})
        for unused in [number for number in arrays if last_use.get(number, number) <= index]:
            del arrays[unused], origins[unused]


def _unflattened_if_nearer(stored: np.ndarray, got: np.ndarray, layout: str) -> np.ndarray:
    """AlexeyAB's [region] fills its C, H, W buffer in the order H, W, C. Ports of it may or may not."""
    plain = arranged(stored, got.shape, layout)
    if plain is None:
        return stored
    proper = read_as(plain.transpose(0, 3, 1, 2), got.shape, "NHWC")
    if error_between(got, proper) >= error_between(got, plain):
        return stored
    return proper if layout == "NHWC" else proper.transpose(0, 3, 1, 2)
