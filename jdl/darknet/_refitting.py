"""Makes a copy of a network whose heads, anchors and input size suit a data set."""

import collections
import math
import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jdl._base.detector import require_spec
from jdl._base.errors import CfgError
from jdl._modules.trainable import RARE_OBJECT, Refit, set_bias, take_filters
from jdl._modules.wrapping import variables_of
from jdl.darknet._config import CfgLayer, Config, edited
from jdl.darknet._loading import abstract_network
from jdl.darknet._network import Network
from jdl.darknet._training_keys import all_anchors, trainable_heads
from jdl.darknet._weights import stored_weights
from jdl.darknet.sections.convolutional import Convolutional, bias_weight
from jdl.darknet.sections.heads import Region, YoloSection


def refitted(model: Network, refit: Refit) -> Network:
    config = model._config
    classes = refit.classes
    heads = trainable_heads(config)
    fresh = fresh_heads(model)
    stale = {layer: head for layer, head in heads.items() if refit.changes(head.classes)}
    if fresh:  # random filters will do for any classes
        stale = {layer: head for layer, head in heads.items() if head.classes != classes}
    changes: dict[int, dict[str, str | None]] = collections.defaultdict(dict)
    for layer, head in stale.items():
        changes[layer.number] = {"classes": str(classes), "counters_per_class": None, "map": None}
        changes[_feeder(config, layer)] = {"filters": str(len(head.slots()) * (5 + classes))}
    for layer, head in heads.items():
        if isinstance(head, YoloSection) and head.mask is None:  # OpenCV needs it spelt out
            changes[layer.number]["mask"] = ",".join(map(str, head.slots()))
    if refit.input_size is not None:
        height, width = refit.input_size
        changes[-1] = {"height": str(height), "width": str(width)}
    result = abstract_network(edited(config, changes))
    anchors = {int(layer): text for layer, text in refit.earlier_anchors.items()}
    # The boxes of a class that the model knows were learnt with its anchors.
    if not anchors and (refit.anchors == "fit" or (refit.anchors == "auto" and not refit.keeps_any)):
        anchors = _anchor_keys(result, heads, refit)
        refit.log(f"Anchors fitted to the data: {'; '.join(dict.fromkeys(anchors.values()))}")
    if anchors:
        result._config = edited(result._config, {number: {"anchors": text} for number, text in anchors.items()})
        for layer in heads:
            module: Any = result.layers[layer.number]
            module.section = result._config.layers[layer.number].section

    bias = RARE_OBJECT if refit.keeps_any else -math.log(classes)
    resized = {layer.sources[0]: head.classes for layer, head in stale.items()}
    for layer, old, new in zip(config.layers, model.layers, result.layers, strict=True):
        if layer.number in resized:
            take_filters(old, new, 5 + resized[layer.number], refit.entries(5), bias)
        else:
            _copy(old, new, layer)
    for layer in fresh:
        if isinstance(config.layers[layer.sources[0]].section, Convolutional):
            set_bias(bias_weight(result.layers[layer.sources[0]]).variable, 5 + classes, 4, RARE_OBJECT)
    result.fresh_layers = ()
    _require_saved_state(result)
    return result


def fresh_heads(model: Network) -> list[CfgLayer]:
    return [layer for layer in trainable_heads(model._config) if layer.sources[0] in model.fresh_layers]


def _require_saved_state(model: Network) -> None:
    """A section of the user's may have variables that its weights() leaves out. Training must not change those."""
    stored = {id(weight.variable) for _, weight in stored_weights(model)}
    unsaved = [
        (layer, path)
        for layer, module in zip(model._config.layers, model.layers, strict=True)
        for path, variable in variables_of(module).items()
        if id(variable) not in stored and not isinstance(variable, nnx.RngState)
    ]

    def run(x: jax.Array) -> None:
        learner = nnx.clone(model)
        learner.train()
        variables = [variables_of(learner.layers[layer.number])[path] for layer, path in unsaved]
        before = [variable.get_value() for variable in variables]
        learner(x)
        for (layer, path), variable, value in zip(unsaved, variables, before, strict=True):
            if any(map(operator.is_not, jax.tree.leaves(variable), jax.tree.leaves(value))):
                name = ".".join(map(str, path))
                raise CfgError(f"{layer}: training changes {name}, which would not be saved; list it in weights()")

    if unsaved:
        jax.eval_shape(run, jax.ShapeDtypeStruct((2, *model.input_shape), np.float32))


def _feeder(config: Config, head: CfgLayer) -> int:
    layer = config.layers[head.sources[0]]
    if not isinstance(layer.section, Convolutional) or layer.section.groups > 1:
        raise CfgError(f"{head}: its classes can be changed only if a plain [convolutional] comes right before it")
    return layer.number


def _copy(old: nnx.Module, new: nnx.Module, layer: CfgLayer) -> None:
    values = variables_of(old)
    for path, variable in variables_of(new).items():
        if values[path].shape != variable.shape:
            raise CfgError(f"{layer}: its weights do not fit the new input size or number of classes")
        variable.set_value(values[path].get_value())


def _anchor_keys(model: Network, heads: Mapping[CfgLayer, YoloSection | Region], refit: Refit) -> dict[int, str]:
    """New anchors take the places of the old in order of area, so that each head keeps its range of sizes."""
    height, width, _ = model.input_shape
    keys = {}
    for layer, head in heads.items():
        old = all_anchors(head)
        sharing = [other for other in heads.values() if np.array_equal(all_anchors(other), old)]
        used = sorted({slot for other in sharing for slot in other.slots()}, key=lambda slot: (old[slot].prod(), slot))
        unit = model._shapes[layer.number][1::-1] if isinstance(head, Region) else (width, height)
        # No head would learn the objects that match an anchor outside every mask, so such anchors are made tiny.
        new = np.full_like(old, 0.01)
        new[used] = np.maximum(refit.fit_anchors(len(used), require_spec("train", model)) * unit, 0.02)
        keys[layer.number] = ", ".join(f"{w:.3g},{h:.3g}" if max(w, h) < 999 else f"{w:.0f},{h:.0f}" for w, h in new)
    return keys
