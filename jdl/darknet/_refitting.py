"""Makes a copy of a network whose heads, anchors and input size suit a data set."""

import collections
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from flax import nnx

from jdl._base.detector import DetectorSpec
from jdl._base.errors import CfgError, counted, warn
from jdl._modules.trainable import RARE_OBJECT, Refit, resize_entries, set_bias
from jdl._modules.wrapping import variables_of
from jdl.darknet._config import Config, Layer
from jdl.darknet._editing import edited
from jdl.darknet._loading import abstract_network
from jdl.darknet._network import Network
from jdl.darknet._training_keys import all_anchors, trainable_heads
from jdl.darknet._weights import stored_weights
from jdl.darknet.sections.convolutional import Convolutional, bias_weight
from jdl.darknet.sections.heads import Region, Yolo


def refitted(model: Network, refit: Refit) -> Network:
    config = model._config
    classes = refit.classes
    heads: list[Any] = trainable_heads(config)
    stale = [layer for layer in heads if layer.section.classes != classes]
    fresh = [layer for layer in heads if layer.sources[0] in model.fresh_layers]
    changes: dict[int, dict[str, str | None]] = collections.defaultdict(dict)
    for layer in stale:
        changes[layer.number] = {"classes": str(classes), "counters_per_class": None, "map": None}
        changes[_feeder(config, layer)] = {"filters": str(len(layer.section.slots()) * (5 + classes))}
    for layer in heads:
        if isinstance(layer.section, Yolo) and layer.section.mask is None:  # OpenCV needs it spelt out
            changes[layer.number]["mask"] = ",".join(map(str, layer.section.slots()))
    if stale:
        refit.log(f"Fitting the heads to {counted(classes, 'class', 'es')} in place of {model.classes}")
    if refit.input_size is not None:
        height, width = refit.input_size
        changes[-1] = {"height": str(height), "width": str(width)}
    result = abstract_network(edited(config, changes))
    is_new = stale or fresh or result.input_shape != model.input_shape
    if refit.anchors == "fit" or (refit.anchors == "auto" and is_new):
        earlier = {int(layer): text for layer, text in refit.earlier_anchors.items()}
        anchors = earlier or _anchor_keys(result, heads, refit)
        result._config = edited(result._config, {number: {"anchors": text} for number, text in anchors.items()})
        for layer in heads:
            result.layers[layer.number].section = result._config.layers[layer.number].section
        refit.log(f"Anchors fitted to the data: {'; '.join(dict.fromkeys(anchors.values()))}")

    resized = {layer.sources[0]: layer.section.classes for layer in stale}
    for layer, old, new in zip(config.layers, model.layers, result.layers, strict=True):
        if layer.number in resized:
            resize_entries(old, new, 5 + resized[layer.number], 5 + classes, kept=5, bias=-math.log(classes))
        else:
            _copy(old, new, layer)
    for layer in fresh:
        if isinstance(config.layers[layer.sources[0]].section, Convolutional):
            set_bias(bias_weight(result.layers[layer.sources[0]]).variable, 5 + classes, 4, RARE_OBJECT)
    result.fresh_layers = ()
    _warn_of_unsaved_state(result)
    return result


def _warn_of_unsaved_state(model: Network) -> None:
    stored = {id(weight.variable) for _, weight in stored_weights(model)}
    for layer, module in zip(model._config.layers, model.layers, strict=True):
        for path, variable in variables_of(module).items():
            if id(variable) not in stored and not isinstance(variable, nnx.RngState):
                warn(
                    layer, f"best.weights will not hold {'.'.join(map(str, path))}; list it in weights() if it changes"
                )


def _feeder(config: Config, head: Layer) -> int:
    layer = config.layers[head.sources[0]]
    if not isinstance(layer.section, Convolutional) or layer.section.groups > 1:
        raise CfgError(f"{head}: its classes can be changed only if a plain [convolutional] comes right before it")
    return layer.number


def _copy(old: Any, new: Any, layer: Layer) -> None:
    values = variables_of(old)
    for path, variable in variables_of(new).items():
        if values[path].shape != variable.shape:
            raise CfgError(f"{layer}: its weights do not fit the new input size or number of classes")
        variable.set_value(values[path].get_value())


def _anchor_keys(model: Network, heads: Sequence[Any], refit: Refit) -> dict[int, str]:
    """New anchors take the places of the old in order of area, so that each head keeps its range of sizes."""
    height, width, _ = model.input_shape
    keys = {}
    for layer in heads:
        old = all_anchors(layer.section)
        sharing = [other.section for other in heads if np.array_equal(all_anchors(other.section), old)]
        used = sorted({slot for head in sharing for slot in head.slots()}, key=lambda slot: (old[slot].prod(), slot))
        unit = model._shapes[layer.number][1::-1] if isinstance(layer.section, Region) else (width, height)
        # An anchor in no mask takes objects from the others, and no head learns them. It is made too small for that.
        new = np.full_like(old, 0.01)
        new[used] = np.maximum(refit.fit_anchors(len(used), cast(DetectorSpec, model.detector_spec)) * unit, 0.02)
        keys[layer.number] = ", ".join(f"{w:.3g},{h:.3g}" if max(w, h) < 999 else f"{w:.0f},{h:.0f}" for w, h in new)
    return keys
