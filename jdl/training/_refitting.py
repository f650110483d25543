"""Asks a model for a copy of itself that suits a data set."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx

from jdl._base import checks
from jdl._base.detector import Detector, DetectorSpec, count_classes, info_of, require_spec
from jdl._base.errors import JdlError, counted, some
from jdl._images.inputs import network_input
from jdl._images.resizing import placement
from jdl._modules.tensors import set_conventions
from jdl._modules.trainable import Refit, trainable
from jdl.data import Dataset, fit_anchors, match_classes, pixels_of
from jdl.training._settings import Settings

_MAX_MEASURED = 1000  # images
_SAMPLED = 16  # images


def kept_classes(
    model: Callable[..., Any], names: Sequence[str], listed: Sequence[str], log: Callable[[str], None]
) -> tuple[int | None, ...]:
    """Finds the model's class for each of `names`, or None. `listed` is all that the data set's files name."""
    count = trainable(model).classes()
    if not count:
        return (None,) * len(names)
    own = tuple(info_of(model).names or ())[require_spec("train", model).background :]
    if own and len(own) != count:
        raise JdlError(f"train: the model has {len(own)} class_names, but {count} classes")
    if not own and len(listed) == count != len(names):
        log(f"The model's classes have no names, and are taken to be the data set's {count}, in order")
        own = tuple(listed)
    kept = tuple(match_classes(names, own))
    new = [name for name, index in zip(names, kept, strict=True) if index is None]
    if len(new) == len(names) == count:
        log("No class is the model's by name, so its filters are kept in their order")
        return tuple(range(count))
    known = f"The model knows {len(names) - len(new):,} of the {counted(len(names), 'class', 'es')}"
    if not own:
        known = f"The model's {counted(count, 'class', 'es')} cannot be kept without their names (--model-names)"
    log(f"{known}; new filters for {some(new, 6)}" if new else known)
    return kept


def fitted(
    model: Callable[..., Any],
    dataset: Dataset,
    settings: Settings,
    log: Callable[[str], None],
    anchors: Mapping[str, str] | None = None,
    kept: tuple[int | None, ...] | None = None,
) -> Detector:
    """Returns a copy of the model that suits the data set. A resumed run passes the `anchors` that it fitted."""
    kept = kept or kept_classes(model, dataset.names, (), log)
    size = None if settings.input_size is None else checks.per_axis("train", "input_size", settings.input_size, 2)
    box_sizes = functools.cache(functools.partial(_box_sizes, dataset))

    def fit(count: int, spec: DetectorSpec) -> np.ndarray:
        return fit_anchors(box_sizes(spec.input_shape[:2], spec.letterbox), count)

    def inputs(spec: DetectorSpec, size: tuple[int, ...]) -> np.ndarray:
        spec = dataclasses.replace(spec, input_shape=(size[0], size[1], spec.input_shape[2]))
        examples = dataset.examples[:: -(-len(dataset) // _SAMPLED)]
        return np.stack([network_input(pixels_of(example, dataset), spec) for example in examples])

    if dataset.stretch_contrast:
        set_conventions(model := nnx.clone(model), {"stretch_contrast": True})
    refit = Refit(kept, size, settings.anchors, fit, anchors or {}, log, inputs)
    result = trainable(model).refitted(refit)
    if (found := count_classes(result, result.detector_spec)) != len(dataset.names):
        raise JdlError(f"train: the model has {found} classes, but {dataset.source} has {len(dataset.names)}")
    result.class_names = (*["background"] * result.detector_spec.background, *dataset.names)
    return result


def _box_sizes(dataset: Dataset, canvas: tuple[int, int], letterbox: bool | str) -> np.ndarray:
    """Returns the sizes of the data set's boxes, in fractions of the network's input."""
    examples = [each for each in dataset.examples if len(each.labels)]
    sizes = []
    for example in examples[:: -(-len(examples) // _MAX_MEASURED)]:
        filled = placement(pixels_of(example, dataset).shape[:2], canvas, letterbox)[2:] if letterbox else canvas
        sizes.append((example.boxes[:, 2:] - example.boxes[:, :2]) * np.divide(filled, canvas)[::-1])
    return np.concatenate(sizes)
