"""What a cfg amounts to, without drawing or keeping any weights."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from jdl._base.errors import WeightsError
from jdl._base.files import PathLike
from jdl._modules.summary import LayerSummary, summary_of
from jdl.darknet._config import read_config
from jdl.darknet._layers import Sections
from jdl.darknet._loading import abstract_network
from jdl.darknet._section import Section
from jdl.darknet._weights import checked_arrays


class CfgSummary(NamedTuple):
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
) -> CfgSummary:
    """Measures each layer of a cfg, including those that jdl refuses to run.

    Args:
        cfg_path: the cfg file.
        weights_path: a weights file to check against it.
        dialect: the fork of Darknet to follow, "alexeyab" or "pjreddie".
        layers: your own kinds of section, by their names in the cfg.

    Returns:
        What `jdl.summarize` returns, and `weights_fault`: what `load` would say against the weights file, or None.
        Each layer also has its `line`, and `refusal`: why it cannot run, or None.

    Example:
        >>> first = jdl.darknet.summarize(jdl.fetch("demo")[0]).layers[0]
        >>> first.type, first.inputs
        ('convolutional', ((192, 256, 3),))
    """
    config = read_config(cfg_path, dialect, layers)
    model = abstract_network(config)
    summary = summary_of(Sections(model, (1, *model.input_shape)), model.input_shape)
    rows = tuple(
        row._replace(line=layer.block.line.number, refusal=layer.section.refusal())
        for row, layer in zip(summary.layers, config.layers, strict=True)
    )
    fault = None
    if weights_path is not None:
        try:
            collections.deque(checked_arrays(model, weights_path, partial=False), maxlen=0)
        except WeightsError as error:
            fault = str(error)
    return CfgSummary(model.input_shape, rows, summary.weights_floats, summary.flops, fault)
