"""A model as named layers with sources. Summaries, dumps, comparisons and freezing use nothing else of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from flax.typing import PathParts

from jdl._base.errors import JdlError
from jdl._modules.protocols import HasActivation

INPUT = -1  # the source that stands for the model's input

Shape = tuple[int, ...]


class Layer(NamedTuple):
    number: int
    name: int | str  # Darknet's index, or a submodule's path
    kind: str
    path: PathParts  # of its module in the model
    sources: tuple[int, ...]
    module: Any  # None if the layer only joins what its submodules returned
    call: Callable[..., Any]  # `call(module, *sources)` gives its output, also with a changed module
    is_compared: bool = True
    reordered: Callable[[np.ndarray], np.ndarray] | None = None  # undoes another runtime's order of values


class Cost(NamedTuple):
    shape: Shape  # of the output, without the batch
    weights_floats: int
    flops: int


# Returns the module to try in place of a layer's own, or None if the layer cannot have that mistake.
Change = Callable[[Layer], Any]


class Layers:
    """A model's layers in eval mode and in the order in which they run. A file format subclasses this."""

    layers: Sequence[Layer]

    def costs(self) -> Sequence[Cost]:
        raise NotImplementedError

    def number_of(self, key: str, where: str) -> int | None:
        """The layer that a dump's array stands for. None if it is no layer's."""
        raise NotImplementedError

    def key_of(self, layer: Layer, in_folder: bool) -> str:
        """The name of the layer's array in a dump."""
        return str(layer.name)

    def reference(self) -> Mapping[str, np.ndarray]:
        """An NHWC dump of a random image, from the format's own runtime."""
        raise JdlError("compare: only a model from an ONNX file can be compared without a dump")

    def mistakes(self) -> Iterator[tuple[str, Change]]:
        """Yields this format's own porting mistakes, each as a description and the change that reproduces it."""
        return iter(())

    def without_activation(self, layer: Layer) -> tuple[str, Any] | None:
        """The name of the layer's activation, and its module with none."""
        if isinstance(layer.module, HasActivation) and isinstance(layer.module.activation, str):
            return layer.module.activation, with_attributes(layer.module, activation="linear")
        return None

    def run(self, layer: Layer, arrays: Mapping[int, Any], module: Any = None) -> np.ndarray:
        """The layer's output at full precision, from its sources in `arrays`."""
        with jax.default_matmul_precision("highest"):
            inputs = (arrays[source] for source in layer.sources)
            return np.asarray(layer.call(layer.module if module is None else module, *inputs))


def with_attributes(module: Any, **attributes: object) -> Any:
    """Returns a copy of the module with these attributes changed."""
    module = nnx.clone(module)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module
