"""The table of a model's layers."""

from typing import NamedTuple

from jdl._modules.layers import Layers, Shape


class LayerSummary(NamedTuple):
    name: int | str
    type: str
    sources: tuple[int, ...]
    inputs: tuple[Shape, ...]
    shape: Shape
    weights_floats: int
    flops: int
    line: int | None = None  # Only `jdl.darknet.summarize` fills in these two.
    refusal: str | None = None


class Summary(NamedTuple):
    input_shape: Shape
    layers: tuple[LayerSummary, ...]
    weights_floats: int
    flops: int


def summary_of(layers: Layers, shape: Shape) -> Summary:
    costs = layers.costs()
    shapes = (*(cost.shape for cost in costs), shape)  # the input's index is -1
    rows = tuple(
        LayerSummary(layer.name, layer.kind, layer.sources, tuple(shapes[source] for source in layer.sources), *cost)
        for layer, cost in zip(layers.layers, costs, strict=True)
    )
    return Summary(shape, rows, sum(row.weights_floats for row in rows), sum(row.flops for row in rows))
