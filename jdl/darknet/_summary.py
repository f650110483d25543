"""What a cfg amounts to, without drawing or keeping any weights."""

from collections.abc import Mapping
from typing import NamedTuple

from jdl._base.errors import WeightsError
from jdl._base.files import PathLike
from jdl.darknet._config import read_config
from jdl.darknet._loading import abstract_network
from jdl.darknet._section import Section
from jdl.darknet._weights import check_weights, floats_by_layer


class LayerSummary(NamedTuple):
    type: str
    line: int
    sources: tuple[int, ...]
    inputs: tuple[tuple[int, ...], ...]
    shape: tuple[int, ...]
    weights_floats: int
    flops: int
    refusal: str | None


class Summary(NamedTuple):
    input_shape: tuple[int, int, int]
    layers: tuple[LayerSummary, ...]
    weights_floats: int
    flops: int
    weights_fault: str | None


def summarize(
    cfg_path: PathLike,
    weights_path: PathLike | None = None,
    *,
    dialect: str = "alexeyab",
    layers: Mapping[str, type[Section]] | None = None,
) -> Summary:
    """Measures each layer of a cfg, including those that jdl refuses to run.

    Args:
        cfg_path: the cfg file.
        weights_path: a weights file to check against it.
        dialect: the fork of Darknet to follow, "alexeyab" or "pjreddie".
        layers: your own kinds of section, by their names in the cfg.

    Returns:
        A named tuple of `input_shape`, `layers`, the totals `weights_floats` and `flops`, and `weights_fault`:
        what `load` would say against the weights file, or None. Each layer has its `type`, its `line`, its
        `sources` (-1 is the input), their shapes as `inputs`, its own `shape` as (height, width, channels),
        `weights_floats`, `flops` and `refusal`: why it cannot run, or None. FLOPs are for one image: two for
        each multiply-add of a convolution or a matrix product.

    Example:
        >>> first = jdl.darknet.summarize(jdl.fetch("demo")[0]).layers[0]
        >>> first.type, first.inputs
        ('convolutional', ((192, 256, 3),))
    """
    config = read_config(cfg_path, dialect, layers)
    model = abstract_network(config)
    floats = floats_by_layer(model)
    shapes = (*model._shapes, model.input_shape)
    rows = tuple(
        LayerSummary(
            layer.name,
            layer.block.line.number,
            layer.sources,
            tuple(shapes[source] for source in layer.sources),
            shapes[layer.number],
            floats[layer.number],
            model._flops[layer.number],
            layer.section.refusal(),
        )
        for layer in config.layers
    )
    fault = None
    if weights_path is not None:
        try:
            check_weights(model, weights_path)
        except WeightsError as error:
            fault = str(error)
    return Summary(model.input_shape, rows, sum(floats), sum(model._flops), fault)
