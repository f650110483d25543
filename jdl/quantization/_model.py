"""The module that `quantize` returns."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jdl._base import checks
from jdl._base.detector import DetectorSpec, ModelInfo, info_of
from jdl._modules.model import Model
from jdl._modules.wrapping import as_module
from jdl.quantization._tracing import Trace, TracedConvolution


class Quantized(Model):
    """A model whose chosen convolutions round their inputs and kernels to 8 bits, as `quantize` returns it.

    Called directly it computes in floats, and has a straight-through gradient. `for_inference` runs it in integers.
    Build one yourself only to fill it from a file with `jdl.training.restore`, if `jdl.load` cannot build its model.

    Args:
        model: the model in floats. Nothing of it is rounded yet.

    Attributes:
        model: the model inside, which holds the weights.
        roundings: the grids of each rounded convolution, by the path of its kernel in `model`.
        exact: the paths of those too fragile even for 16 bits, in which a predictor may run the remaining ones.

    Example:
        >>> len(jdl.Quantized(jdl.load("demo")).roundings)
        0
    """

    def __init__(self, model: Callable[[jax.Array], Any]) -> None:
        checks.model("Quantized", model)
        self.model = as_module(model)
        self.roundings: nnx.Dict = nnx.Dict()
        self.exact: tuple[str, ...] = ()
        if self.model is not model:
            self.detector_spec, self.class_names = info_of(model)[:2]

    @property
    def detector_spec(self) -> DetectorSpec | None:
        """That of the model inside."""
        return info_of(self.model).spec

    @detector_spec.setter
    def detector_spec(self, spec: DetectorSpec | None) -> None:
        self.model.detector_spec = spec

    @property
    def class_names(self) -> Sequence[str] | None:
        """Those of the model inside."""
        return info_of(self.model).names

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        self.model.class_names = names

    def model_info(self) -> ModelInfo:
        """Returns what the model inside does."""
        return info_of(self.model)

    def __call__(self, x: jax.Array) -> Any:
        """Returns what the model inside does.

        Args:
            x: the model's input, [N, H, W, C].
        """
        return call_rounded(self.roundings, self.exact, lambda model, x: model(x), self.model, x)


def call_rounded(
    roundings: Mapping[str, Callable[[TracedConvolution], jax.Array]],
    exact: Collection[str],
    function: Callable[..., Any],
    module: nnx.Module,
    *inputs: Any,
) -> Any:
    """Computes `function(module, *inputs)`, with these roundings by their kernels' paths in the module."""

    def visit(convolution: TracedConvolution) -> jax.Array:
        rounding = roundings.get(convolution.name)
        in_floats = convolution.exact if convolution.name in exact else convolution.linear
        return rounding(convolution) if rounding else in_floats(convolution.x, convolution.kernel)

    trace = Trace(function, module, inputs)
    result, changed = trace.run(trace.state, inputs, visit)
    nnx.update(module, changed)
    return result
