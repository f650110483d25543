"""The usual mistakes of a port. Each is tried on a layer that differs, and named if the layer then matches."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jdl import nn, ops
from jdl._backend.activations import FUNCTIONS
from jdl._base.errors import ShapeError
from jdl.comparison._dump import INPUT
from jdl.comparison._layouts import read_as
from jdl.comparison._running import Step, error_between
from jdl.darknet._config import Layer
from jdl.darknet.sections._stateless import StatelessLayer
from jdl.darknet.sections.pooling import LocalAvgPool, MaxPool
from jdl.darknet.sections.reshaping import Reorg, Reorg3d

# Gives the module to try in place of a layer's own, or None if the mistake cannot be made there.
Change = Callable[[Layer, Any], Any]

_EPSILONS = {
    (1e-6, True): "sqrt(variance) + 1e-6, as pjreddie's Darknet does on a CPU (--dialect pjreddie)",
    (1e-5, False): "sqrt(variance + 1e-5), as AlexeyAB's Darknet does (--dialect alexeyab)",
    (1e-6, False): "sqrt(variance + 1e-6)",
    (1e-4, False): "sqrt(variance + 1e-4)",
    (1e-3, False): "sqrt(variance + 1e-3), the default of Keras",
}
_INPUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "it matches with the input's channels reversed: one side has BGR, and Darknet takes RGB": lambda x: x[..., ::-1],
    "it matches with the input divided by 255: Darknet takes pixels from 0 to 1": lambda x: x / 255,
    "it matches with the input multiplied by 255: Darknet takes pixels from 0 to 1": lambda x: x * 255,
}


def diagnose(step: Step, modules: Mapping[int, Any], tolerance: float) -> str | None:
    if not np.isfinite(step.stored).all():
        return "the dump holds NaN or infinity"
    for cause, got, want in _trials(step, modules):
        if error_between(got, want) <= tolerance:
            return cause
    if step.reference(step.got.shape) is None:
        found = list(step.stored.shape) if step.stored.ndim > 1 else f"{step.stored.size:,} values"
        return f"the dump has {found}, and jdl has {list(step.got.shape)} in NHWC, or {step.got.size:,} values"
    return None


def _trials(step: Step, modules: Mapping[int, Any]) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
    """A cause, with jdl's output and the dump's as they would be without it. The cheap ones come first."""
    if step.stored.size == step.got.size:
        for layout in ("NHWC", "NCHW", "NWHC", "NCWH"):
            cause = f"it matches if the dump is transposed: its numbers are in {layout} order"
            yield cause, step.got, read_as(step.stored, step.got.shape, layout)
    if INPUT in step.known:
        for cause, function in _INPUTS.items():
            got = step.rerun(modules, {**step.known, INPUT: function(step.known[INPUT])})
            yield cause, got, step.reference(got.shape)
    for cause, change in _changes(step):
        changed = {layer.number: change(layer, modules[layer.number]) for layer in step.span}
        if changed := {index: module for index, module in changed.items() if module is not None}:
            try:
                got = step.rerun({**modules, **changed}, step.known)
            except ShapeError:
                continue
            where = "" if list(changed) == [step.layer.number] else f" ({_listed(list(changed))})"
            yield cause + where, got, step.reference(got.shape)
    yield from _other_activations(step, modules)


def _listed(indices: list[int]) -> str:
    if len(indices) > 4:
        return f"in {len(indices)} layers from {indices[0]} to {indices[-1]}"
    return f"in layer{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"


def _changes(step: Step) -> Iterator[tuple[str, Change]]:
    for own, other in ((Reorg, Reorg3d), (Reorg3d, Reorg)):
        names = other.__name__.lower(), own.__name__.lower()
        cause = "the other layout matches: the dump was made with [{}], and the cfg has [{}]".format(*names)
        yield cause, functools.partial(_other_reorg, own, other)
    for form, text in _EPSILONS.items():
        yield f"another batch norm epsilon matches: the dump divides by {text}", functools.partial(_epsilon, *form)
    yield "it matches with TensorFlow's SAME padding, which puts more after the map than before it", _same_padding


def _other_reorg(own: type, other: type, layer: Layer, module: Any) -> Any:
    section: Any = layer.section
    if type(layer.section) is not own:
        return None
    return StatelessLayer(other(section.stride, section.reverse), module.dialect)


def _epsilon(epsilon: float, outside: bool, layer: Layer, module: Any) -> Any:
    module = nnx.clone(module)
    norms = [node for _, node in nnx.iter_graph(module) if isinstance(node, nn.BatchNorm)]
    if all((norm.epsilon, norm.epsilon_outside) == (epsilon, outside) for norm in norms):
        return None
    for norm in norms:
        norm.epsilon, norm.epsilon_outside = epsilon, outside
    return module


def _same_padding(layer: Layer, module: Any) -> Any:
    section = layer.section
    if isinstance(module, nn.ConvBlock) and module.kernel.shape[0] > 1:
        module = nnx.clone(module)
        module.padding = "SAME"
        return module
    if isinstance(section, MaxPool | LocalAvgPool):
        kind = nn.MaxPool if isinstance(section, MaxPool) else nn.AvgPool
        return kind(section.window, strides=section.strides, padding="SAME")
    return None


def _other_activations(step: Step, modules: Mapping[int, Any]) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
    section: Any = step.layer.section
    own, module = getattr(section, "activation", None), nnx.clone(modules[step.layer.number])
    if isinstance(getattr(module, "activation", None), str):
        module.activation = "linear"
    elif own and hasattr(module, "section") and module.section == section:
        module.section = dataclasses.replace(section, activation="linear")
    else:
        return
    bare = step.rerun({**modules, step.layer.number: module}, step.known)
    for name in ("linear", "relu", *sorted(FUNCTIONS)):
        meaning = "relie, which is leaky with a slope of 0.01," if name == "relie" else name
        cause = f"it matches with the activation {meaning} in place of {own}"
        yield cause, np.asarray(ops.activate(jnp.asarray(bare), name)), step.reference(bare.shape)
