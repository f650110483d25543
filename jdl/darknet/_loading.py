"""From files to a model that is ready to run."""

from collections.abc import Mapping

import jax
from flax import nnx

from jdl._base.checks import MAX_VALUES
from jdl._base.errors import CfgError
from jdl._base.files import PathLike
from jdl._modules.building import check_rngs
from jdl._modules.wrapping import variables_of
from jdl.darknet._building import build_layer, rngs_for_shapes
from jdl.darknet._config import Config, read_config
from jdl.darknet._network import Network
from jdl.darknet._section import Section
from jdl.darknet._weights import count_floats, read_weights, stored_weights


def load(
    cfg_path: PathLike,
    weights_path: PathLike | None = None,
    *,
    dialect: str = "alexeyab",
    layers: Mapping[str, type[Section]] | None = None,
    partial: bool = False,
    rngs: nnx.Rngs | None = None,
) -> Network:
    """Builds a Darknet network, in eval mode.

    Args:
        cfg_path: the cfg file.
        weights_path: the weights file, whose length must fit the cfg to the byte. None gives fresh weights.
        dialect: the fork to follow, "alexeyab" or "pjreddie". They differ in batch norm's epsilon, in resizing and
            NMS, and in some keys.
        layers: your own kinds of section, by their names in the cfg. See `Section`.
        partial: accept a backbone file, such as yolov4.conv.137, which ends after some layer. The rest get fresh
            weights, and the model's `fresh_layers` lists them.
        rngs: the source of any fresh weights.

    Raises:
        CfgError, WeightsError: with the file, the line or layer, and the cause.

    Example:
        >>> cfg, weights, names = jdl.fetch("demo")
        >>> model = jdl.darknet.load(cfg, weights)
        >>> model.input_shape, len(model.layers)
        ((192, 256, 3), 17)
    """
    if rngs is not None:
        check_rngs("darknet.load", rngs)
    return from_config(read_config(cfg_path, dialect, layers), weights_path, partial=partial, rngs=rngs)


def from_config(
    config: Config, weights_path: PathLike | None = None, *, partial: bool = False, rngs: nnx.Rngs | None = None
) -> Network:
    for layer in config.layers:
        if reason := layer.section.refusal():
            raise CfgError(f"{layer}: {reason}")
    model = abstract_network(config)
    if weights_path is not None:
        read_weights(model, weights_path, partial)
    model.fresh_layers = tuple(
        dict.fromkeys(layer.number for layer, weight in stored_weights(model) if _is_empty(weight.variable))
    )
    _initialise_the_rest(model, rngs)
    return model


def abstract_network(config: Config) -> Network:
    """A network whose variables have shapes but no values: drawing them is slow, and mostly wasted."""
    model = nnx.eval_shape(lambda: Network(config, rngs=rngs_for_shapes()))
    if count_floats(model) > MAX_VALUES:
        raise CfgError(f"{config.path}: has {count_floats(model):,} weights, over the limit of {MAX_VALUES:,}")
    stored = {id(weight.variable) for _, weight in stored_weights(model)}
    for layer, module in zip(config.layers, model.layers, strict=True):
        for path, variable in variables_of(module).items():
            if isinstance(variable, nnx.Param | nnx.BatchStat) and id(variable) not in stored:
                name = ".".join(map(str, path))
                raise CfgError(f"{layer}: {name} would be neither loaded nor saved; list it in weights()")
    return model


def _is_empty(variable: nnx.Variable) -> bool:
    return isinstance(variable.get_value(), jax.ShapeDtypeStruct)


def _initialise_the_rest(model: Network, rngs: nnx.Rngs | None) -> None:
    shapes = {-1: model.input_shape, **dict(enumerate(model._shapes))}
    modules = list(model.layers)
    for layer, module in zip(model._config.layers, modules, strict=True):
        variables = variables_of(module)
        empty = [path for path in variables if _is_empty(variables[path])]
        if empty:
            rngs = nnx.Rngs(0) if rngs is None else rngs
            fresh = variables_of(build_layer(model._config, layer, shapes, modules[: layer.number], rngs))
            for path in empty:
                variables[path].set_value(fresh[path].get_value())
