"""Registers quantised models with the interfaces through which the rest of jdl uses a model."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jdl._base.detector import require_spec
from jdl._base.errors import WeightsError
from jdl._base.files import PathLike
from jdl._modules import tensors
from jdl._modules.factored import Factored
from jdl._modules.layers import Layers, Shape
from jdl._modules.submodules import layers_of
from jdl._modules.trainable import OwnRecipe, Refit, T, Trainable, trainable
from jdl.quantization._model import Quantized, call_rounded
from jdl.quantization._rounding import Rounding
from jdl.quantization._tracing import kernels_of, name_of


@layers_of.register
def _layers(model: Quantized, input_shape: Shape) -> Layers:
    """They are the layers of the model inside, and round as the whole does."""
    layers = layers_of(model.model, input_shape)
    model = nnx.clone(model)
    model.eval()
    kernels = [kernels_of(each.module) if isinstance(each.module, nnx.Module) else {} for each in layers.layers]
    by_id = {  # A shared kernel is known by only one of its paths.
        id(kernel): rounding
        for layer, own in zip(layers.layers, kernels, strict=True)
        for name, kernel in own.items()
        if (rounding := model.roundings.get(name_of((*layer.path, name))))
    }
    rounded = []
    for layer, own in zip(layers.layers, kernels, strict=True):
        if roundings := {name: by_id[id(kernel)] for name, kernel in own.items() if id(kernel) in by_id}:
            call = functools.partial(call_rounded, roundings, (), layer.call)
            layer = layer._replace(kind=f"{layer.kind} int8", call=call)
        rounded.append(layer)
    layers.layers = rounded
    return layers


@tensors.architecture_of.register
def _architecture(model: Quantized) -> dict[str, Any]:
    roundings = {name: model.roundings[name].options() for name in sorted(model.roundings)}
    inner = tensors.architecture_of(model.model)
    return {"kind": "Quantized", "model": inner, "roundings": roundings, "exact": model.exact}


@tensors.factored_variables.register
def _factored(model: Quantized) -> dict[int, Factored]:
    kernels = kernels_of(model.model)
    stored = {}
    for name, rounding in model.roundings.items():
        stored[id(kernels[name])] = kernel = rounding.integers(np.asarray(kernels[name][...]))
        stored[id(rounding.steps)] = Factored(kernel.factors[0].ravel(), ())  # Training may have outdated them.
    return stored


@tensors.set_conventions.register
def _set_conventions(model: Quantized, fields: Mapping[str, Any]) -> None:
    tensors.set_conventions(model.model, fields)


@tensors.check_architecture.register
def _check_architecture(model: Quantized, stored: Mapping[str, Any], path: PathLike) -> None:
    tensors.check_architecture(model.model, inner if isinstance(inner := stored.get("model"), dict) else {}, path)


@tensors.fill.register
def _fill(model: Quantized, path: PathLike, facts: tensors.Facts) -> None:
    """The file says which convolutions are rounded."""
    if not facts.is_quantized:
        raise WeightsError(f"{path}: holds no quantised model; restore the model in floats, and quantise that")
    filled = Quantized(model.model)
    kernels = kernels_of(model.model)
    stored = facts.architecture or {}
    try:
        exact = tuple(map(str, stored["exact"]))
        for name, options in stored["roundings"].items():
            if name not in kernels:
                raise WeightsError(f"{path}: {name} is a kernel in the file, but not in the model")
            filled.roundings[name] = Rounding(kernels[name].shape, **options)
    except (TypeError, LookupError, AttributeError):
        raise WeightsError(f"{path}: its description of the model is damaged") from None
    tensors.fill.dispatch(object)(filled, path, facts._replace(architecture=None))
    model.roundings, model.exact = filled.roundings, exact


@trainable.register(Quantized)
class _TrainableQuantized(Trainable):
    """Trains as the model inside does, but stays rounded, and has no files in that model's own format."""

    root = ("model",)

    def __init__(self, model: Quantized) -> None:
        super().__init__(model)
        self._inner = trainable(model.model)

    def classes(self) -> int:
        return self._inner.classes()

    def augmentation(self, make: Callable[..., T]) -> T:
        return self._inner.augmentation(make)

    def own_recipe(self, has_length: bool) -> OwnRecipe:
        return self._inner.own_recipe(has_length)

    def anchors(self) -> dict[str, str]:
        return self._inner.anchors()

    def structure(self) -> dict[str, object]:
        return self._inner.structure()

    def refitted(self, refit: Refit) -> Quantized:
        model = Quantized(self._inner.refitted(refit))
        model.exact = self.model.exact
        before, after = kernels_of(self.model.model), kernels_of(model.model)
        for name, rounding in self.model.roundings.items():
            if name in after and after[name].shape[rounding.kernel_axes[2]] == rounding.gains.size:
                is_same = np.array_equal(before[name][...], after[name][...])
                model.roundings[name] = nnx.clone(rounding) if is_same else rounding.for_kernel(after[name].shape)
        # Refitting moves the convolutions' results, and their ranges must be right before the first step.
        spec = require_spec("train", model)
        model.roundings.train()
        nnx.jit(lambda model, x: model(x))(model, jax.device_put(refit.inputs(spec, spec.input_shape[:2])))
        model.eval()
        return model
