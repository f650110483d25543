"""The form in which a predictor keeps a quantised model: with int8 kernels, in a quarter of the memory."""

import functools
from typing import Any

import jax
import numpy as np
from flax import nnx

from jdl._backend.rounding import widened_kernel
from jdl._graph.tracing import compact
from jdl.quantization._model import Quantized, call_rounded
from jdl.quantization._rounding import Calibration
from jdl.quantization._tracing import along, kernels_of


class Compact(nnx.Module):
    """Computes what its `Quantized` does in eval mode."""

    def __init__(self, quantized: Quantized) -> None:
        copy = nnx.clone(quantized)
        self.model, self.roundings, self.exact = copy.model, copy.roundings, copy.exact
        kernels = kernels_of(self.model)
        for name, rounding in self.roundings.items():
            values, (steps, *_) = rounding.integers(np.asarray(kernels[name][...]))
            kernels[name].set_value(values)
            rounding.steps = Calibration(steps.ravel())

    def __call__(self, x: jax.Array) -> Any:
        model = nnx.clone(self.model)
        kernels = kernels_of(model)
        integers = {name: kernels[name][...] for name in self.roundings}
        for name, rounding in self.roundings.items():  # The model is traced with floats, which then go unused.
            *_, inputs, filters = rounding.kernel_axes
            factors = along(rounding.steps[...], filters), along(rounding.gains[...], inputs)
            kernels[name].set_value(widened_kernel(integers[name]) * factors[0] * factors[1])
        roundings = {name: functools.partial(each, integers=integers[name]) for name, each in self.roundings.items()}
        return call_rounded(roundings, self.exact, lambda model, x: model(x), model, x)


@compact.register
def _compact(model: Quantized) -> nnx.Module:
    kernels = kernels_of(model.model)
    arrays = [kernels[name].get_value() for name in model.roundings]
    is_plain = all(each.dtype == np.float32 and not isinstance(each, jax.core.Tracer) for each in arrays)
    return Compact(model) if is_plain else model
