"""Registers Darknet's networks with the interfaces through which the rest of jdl uses a model."""

import warnings
from typing import Any

from jdl._base.errors import JdlWarning
from jdl._base.files import PathLike
from jdl._modules.submodules import layers_of
from jdl._modules.tensors import architecture_of, same_structure
from jdl._modules.trainable import Trainable, trainable
from jdl.darknet._config import read_config
from jdl.darknet._editing import cfg_text
from jdl.darknet._layers import Sections
from jdl.darknet._loading import abstract_network, from_config
from jdl.darknet._network import Network
from jdl.darknet.sections import BUILT_IN

layers_of.register(Network, Sections)


@trainable.register
def _trainable(model: Network) -> Trainable:
    from jdl.darknet.training import TrainableNetwork  # late, since inference needs no optax

    return TrainableNetwork(model)


@architecture_of.register
def _architecture(model: Network) -> dict[str, Any] | None:
    config = model._config
    is_built_in = all(type(layer.section) is BUILT_IN.get(layer.name) for layer in config.layers)
    if not is_built_in or not same_structure(model, abstract_network(config)):
        return None
    return {"kind": "Darknet", "cfg": cfg_text(config), "dialect": config.dialect}


def rebuilt(path: PathLike, cfg: str, dialect: str) -> Network:
    """The network of an architecture that the file holds, with weights that are still to be filled."""
    with warnings.catch_warnings(action="ignore", category=JdlWarning):  # they were given when the cfg was read
        model = from_config(read_config(path, dialect, text=cfg))
    model.fresh_layers = ()
    return model
