"""A Darknet network as named layers, and the mistakes that ports of Darknet make."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator

import jax
import numpy as np
from flax import nnx

from jdl import nn
from jdl._base.errors import DataError, ShapeError
from jdl._modules.layers import Change, Cost, Layer, Layers, Shape, with_attributes
from jdl._modules.mistakes import SAME_PADDING, with_epsilon, with_padding
from jdl.darknet._building import size_advice
from jdl.darknet._config import CfgLayer, edited
from jdl.darknet._loading import abstract_network
from jdl.darknet._network import Network
from jdl.darknet._weights import floats_by_layer
from jdl.darknet.sections import ALIASES, BUILT_IN
from jdl.darknet.sections.merging import ShortcutSum
from jdl.darknet.sections.pooling import LocalAvgPool, MaxPoolSection
from jdl.darknet.sections.reshaping import Reorg3d, ReorgSection
from jdl.darknet.sections.stateless import StatelessLayer

_KINDS = "|".join(["out", "output", *BUILT_IN, *ALIASES])
# tkDNN keeps weights in files like c0.bin beside its input.bin, so not every number will do.
_DUMP_KEY = re.compile(rf"(?:layer|l|out|output)?[_-]?(\d{{1,6}})(?:[_-](?:{_KINDS}))*", re.IGNORECASE | re.ASCII)
_EPSILONS = {
    (1e-6, True): "sqrt(variance) + 1e-6, as pjreddie's Darknet does on a CPU (--dialect pjreddie)",
    (1e-5, False): "sqrt(variance + 1e-5), as AlexeyAB's Darknet does (--dialect alexeyab)",
}


@nnx.jit
def _call(module: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
    return module(*inputs)


class Sections(Layers):
    def __init__(self, model: Network, input_shape: Shape) -> None:
        self._model = nnx.clone(model)
        self._config = model._config
        self._size = input_shape[1:3]
        self._model.eval()
        self.layers = [
            Layer(
                number=each.number,
                name=each.number,
                kind=each.name,
                path=("layers", each.number),
                sources=each.sources,
                module=module,
                call=functools.partial(self._output, each),
                is_compared=each.name != "cost",  # Darknet's holds a loss, or nothing
                reordered=_unflattened if (each.name, self._config.dialect) == ("region", "alexeyab") else None,
            )
            for each, module in zip(self._config.layers, self._model.layers, strict=True)
        ]

    def _output(self, layer: CfgLayer, module: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
        try:
            return _call(module, *inputs)
        except ShapeError as error:
            advice = size_advice(self._config, self._size) if module is self._model.layers[layer.number] else ""
            raise ShapeError(f"{layer}: {error}{advice}") from None

    def costs(self) -> list[Cost]:
        model = self._model
        if self._size != model.input_shape[:2]:
            model = abstract_network(
                edited(self._config, {-1: {"height": str(self._size[0]), "width": str(self._size[1])}})
            )
        return list(map(Cost, model._shapes, floats_by_layer(model), model._flops))

    def number_of(self, key: str, where: str) -> int | None:
        if (match := _DUMP_KEY.fullmatch(key)) is None:
            return None
        if int(match[1]) >= len(self.layers):
            extent = f"has only layers 0 to {len(self.layers) - 1}; they count from 0, after [net]"
            raise DataError(f"{where}: {self._config.path} {extent}")
        return int(match[1])

    def key_of(self, layer: Layer, in_folder: bool) -> str:
        return f"layer{layer.number}_out" if in_folder else f"layer_{layer.number}"

    def mistakes(self) -> Iterator[tuple[str, Change]]:
        layouts = {"reorg": ReorgSection, "reorg3d": Reorg3d}
        for own, other in (layouts, reversed(layouts)):
            cause = f"the other layout matches: the dump was made with [{other}], and the cfg has [{own}]"
            yield cause, functools.partial(_other_reorg, layouts[own], layouts[other])
        for form, text in _EPSILONS.items():
            yield (
                f"another batch norm epsilon matches: the dump divides by {text}",
                functools.partial(with_epsilon, *form),
            )
        yield SAME_PADDING, _same_padding

    def without_activation(self, layer: Layer) -> tuple[str, nnx.Module] | None:
        section = self._config.layers[layer.number].section
        if isinstance(layer.module, StatelessLayer | ShortcutSum) and (activation := vars(section).get("activation")):
            return activation, with_attributes(layer.module, section=dataclasses.replace(section, activation="linear"))  # type: ignore[call-arg]
        return super().without_activation(layer)


def _unflattened(stored: np.ndarray) -> np.ndarray:
    """AlexeyAB's [region] fills its C, H, W buffer in the order H, W, C. Ports of it may or may not."""
    return stored.transpose(0, 3, 1, 2).reshape(stored.shape)


def _other_reorg(
    own: type[ReorgSection | Reorg3d], other: type[ReorgSection | Reorg3d], layer: Layer
) -> StatelessLayer | None:
    section = layer.module.section if isinstance(layer.module, StatelessLayer) else None
    if not isinstance(section, ReorgSection | Reorg3d) or type(section) is not own:
        return None
    return StatelessLayer(other(section.stride, section.reverse), layer.module.dialect)


def _same_padding(layer: Layer) -> nnx.Module | None:
    section = layer.module.section if isinstance(layer.module, StatelessLayer) else None
    if isinstance(section, MaxPoolSection | LocalAvgPool):
        kind = nn.MaxPool if isinstance(section, MaxPoolSection) else nn.AvgPool
        return kind(section.window, strides=section.strides, padding="SAME")
    return with_padding("SAME", layer)
