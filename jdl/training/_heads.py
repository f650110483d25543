"""Makes a copy of a model whose heads suit a data set. Every weight that can be kept is kept."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jdl._base import checks
from jdl._base.errors import CfgError, JdlError, counted, warn
from jdl._images.resizing import letterboxed_size
from jdl.darknet import Network
from jdl.darknet._config import Config, Layer
from jdl.darknet._editing import edited
from jdl.darknet._loading import abstract_network, variables_of
from jdl.darknet._training_keys import trainable_heads
from jdl.darknet._weights import stored_weights
from jdl.darknet.sections.convolutional import Convolutional, bias_weight
from jdl.darknet.sections.heads import Region, Yolo
from jdl.data import Dataset, fit_anchors
from jdl.data._dataset import pixels_of
from jdl.evaluation._evaluate import count_classes
from jdl.ssd import MultiBoxHead
from jdl.training._darknet import all_anchors
from jdl.training._settings import Settings

Log = Callable[[str], None]

_RARE_OBJECT = -4.5  # a logit: nearly every slot is empty, and a fresh head would spend its first steps learning so
_MOST_MEASURED = 1000  # pictures


def fitted(model: Any, dataset: Dataset, settings: Settings, log: Log, anchors: Mapping[str, str] | None = None) -> Any:
    """`anchors` are those that were fitted before, to pictures of which some have since been lost."""
    if isinstance(model, Network):
        result: Any = _fitted_network(model, dataset, settings, log, anchors or {})
    else:
        result = _fitted_module(model, dataset, settings, log)
    result.class_names = (*["background"] * result.detector_spec.background, *dataset.names)
    return result


def anchors_of(model: Any) -> dict[str, str]:
    """As its cfg spells them, by layer."""
    layers = model._config.layers if isinstance(model, Network) else ()
    return {str(each.number): entry.value for each in layers for entry in each.block.entries if entry.key == "anchors"}


def _fitted_module(model: Any, dataset: Dataset, settings: Settings, log: Log) -> Any:
    spec = getattr(model, "detector_spec", None)
    if not isinstance(model, nnx.Module) or spec is None or spec.loss is None:
        raise JdlError(
            "train: model must be what jdl.darknet.load returned, or an NNX module whose detector_spec has a loss, "
            f"as SSDs' have; this is a {type(model).__name__}"
        )
    if settings.input_size is not None or settings.anchors == "fit" or settings.recipe == "darknet":
        raise JdlError("train: input_size, anchors='fit' and recipe='darknet' need a Darknet network")
    model, classes = nnx.clone(model), len(dataset.names)
    for _, head in list(nnx.iter_graph(model)):
        if isinstance(head, MultiBoxHead) and head.num_classes != classes + 1:
            log(f"Fitting the head to {counted(classes, 'class', 'es')} in place of {head.num_classes - 1}")
            for layer in head.class_layers:
                _resize_entries(layer, layer, head.num_classes, classes + 1, kept=0, bias=0)
                _set_bias(layer.bias, classes + 1, 0, -_RARE_OBJECT)
            head.num_classes = classes + 1
    model.eval()
    if (found := count_classes(model, model.detector_spec)) != classes:
        raise JdlError(f"train: the model has {found} classes, but {dataset.source} has {classes}")
    return model


def _fitted_network(
    model: Network, dataset: Dataset, settings: Settings, log: Log, earlier: Mapping[str, str]
) -> Network:
    config, classes = model._config, len(dataset.names)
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
        log(f"Fitting the heads to {counted(classes, 'class', 'es')} in place of {model.classes}")
    if settings.input_size is not None:
        height, width = checks.per_axis("train", "input_size", settings.input_size, 2)
        changes[-1] = {"height": str(height), "width": str(width)}
    result = abstract_network(edited(config, changes))
    is_new = stale or fresh or result.input_shape != model.input_shape
    if settings.anchors == "fit" or (settings.anchors == "auto" and is_new):
        anchors = {int(layer): text for layer, text in earlier.items()} or _anchor_keys(result, heads, dataset)
        result._config = edited(result._config, {number: {"anchors": text} for number, text in anchors.items()})
        for layer in heads:
            result.layers[layer.number].section = result._config.layers[layer.number].section
        log(f"Anchors fitted to the data: {'; '.join(dict.fromkeys(anchors.values()))}")

    resized = {layer.sources[0]: layer.section.classes for layer in stale}
    for layer, old, new in zip(config.layers, model.layers, result.layers, strict=True):
        if layer.number in resized:
            _resize_entries(old, new, 5 + resized[layer.number], 5 + classes, kept=5, bias=-math.log(classes))
        else:
            _copy(old, new, layer)
    for layer in fresh:
        if isinstance(config.layers[layer.sources[0]].section, Convolutional):
            _set_bias(bias_weight(result.layers[layer.sources[0]]).variable, 5 + classes, 4, _RARE_OBJECT)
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


def _resize_entries(old: Any, new: Any, before: int, after: int, kept: int, bias: float) -> None:
    """Gives each anchor `after` filters in place of `before`. Its first `kept` stay, and the rest start at rest."""
    values = variables_of(old)
    for path, variable in variables_of(new).items():
        value = np.asarray(values[path][...])
        entries = value.reshape(*value.shape[:-1], -1, before)
        start = {"bias": bias, "scale": 1, "var": 1}.get(path[-1], 0)
        result = np.full((*entries.shape[:-1], after), start, value.dtype)
        result[..., :kept] = entries[..., :kept]
        variable.set_value(jax.device_put(result.reshape(*value.shape[:-1], -1)))


def _set_bias(bias: Any, entries: int, entry: int, value: float) -> None:
    values = np.array(bias[...])
    values[entry::entries] = value
    bias.set_value(jax.device_put(values))


def _anchor_keys(model: Network, heads: Sequence[Any], dataset: Dataset) -> dict[int, str]:
    """New anchors take the places of the old in order of area, so that each head keeps its range of sizes."""
    sizes, (height, width, _) = _box_sizes(model, dataset), model.input_shape
    keys = {}
    for layer in heads:
        old = all_anchors(layer.section)
        sharing = [other.section for other in heads if np.array_equal(all_anchors(other.section), old)]
        used = sorted({slot for head in sharing for slot in head.slots()}, key=lambda slot: (old[slot].prod(), slot))
        unit = model._shapes[layer.number][1::-1] if isinstance(layer.section, Region) else (width, height)
        # An anchor in no mask takes objects from the others, and no head learns them. It is made too small for that.
        new = np.full_like(old, 0.01)
        new[used] = np.maximum(fit_anchors(sizes, len(used)) * unit, 0.02)
        keys[layer.number] = ", ".join(f"{w:.3g},{h:.3g}" if max(w, h) < 999 else f"{w:.0f},{h:.0f}" for w, h in new)
    return keys


def _box_sizes(model: Any, dataset: Dataset) -> np.ndarray:
    """In fractions of the network's input."""
    examples, canvas = [each for each in dataset.examples if len(each.labels)], model.input_shape[:2]
    sizes = []
    for example in examples[:: -(-len(examples) // _MOST_MEASURED)]:
        filled = canvas
        if model.detector_spec.letterbox:
            filled = letterboxed_size(pixels_of(example, dataset).shape[:2], canvas)
        sizes.append((example.boxes[:, 2:] - example.boxes[:, :2]) * np.divide(filled, canvas)[::-1])
    return np.concatenate(sizes)
