"""Registers Darknet's networks with the interfaces through which the rest of jdl uses a model."""

import warnings
from collections.abc import Mapping
from typing import Any

from jdl._base.errors import JdlWarning, WeightsError
from jdl._base.files import PathLike
from jdl._modules.submodules import layers_of
from jdl._modules.tensors import architecture_of, check_architecture, same_structure
from jdl._modules.trainable import Trainable, trainable
from jdl.darknet._config import Config, read_config
from jdl.darknet._editing import cfg_text
from jdl.darknet._layers import Sections
from jdl.darknet._loading import abstract_network
from jdl.darknet._network import Network
from jdl.darknet.sections import BUILT_IN
from jdl.darknet.sections.heads import Head

layers_of.register(Network, Sections)


@trainable.register
def _trainable(model: Network) -> Trainable:
    from jdl.darknet.training import TrainableNetwork  # late, since inference needs no optax

    return TrainableNetwork(model)


@architecture_of.register
def _architecture(model: Network) -> dict[str, object] | None:
    config = model._config
    is_built_in = all(type(layer.section) is BUILT_IN.get(layer.name) for layer in config.layers)
    if not is_built_in or not same_structure(model, abstract_network(config)):
        return None
    return {"kind": "Darknet", "cfg": cfg_text(config), "dialect": config.dialect}


@check_architecture.register
def _check_architecture(model: Network, stored: Mapping[str, Any], path: PathLike) -> None:
    if isinstance(cfg := stored.get("cfg"), str):
        ours, theirs = (
            [layer.section for layer in config.layers if isinstance(layer.section, Head)]
            for config in (model._config, _config(path, cfg, model._config.dialect))
        )
        if ours != theirs or stored.get("dialect") != model._config.dialect:
            raise WeightsError(f"{path}: was saved with other heads, anchors or dialect; open it with jdl.load")


def _config(path: PathLike, cfg: str, dialect: str) -> Config:
    with warnings.catch_warnings(action="ignore", category=JdlWarning):  # they were given when the cfg was read
        return read_config(path, dialect, text=cfg)


def rebuilt(path: PathLike, cfg: str, dialect: str) -> Network:
    """The network of an architecture that the file holds, with weights that are still to be filled."""
    model = abstract_network(_config(path, cfg, dialect))
    model.fresh_layers = ()
    return model
