"""Asks a model for a copy of itself that suits a data set."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jdl._base import checks
from jdl._base.detector import Detector, DetectorSpec, count_classes
from jdl._base.errors import JdlError
from jdl._images.resizing import placement
from jdl._modules.trainable import Refit, trainable
from jdl.data import Dataset, fit_anchors, pixels_of
from jdl.inference import network_input
from jdl.training._settings import Settings

_MAX_MEASURED = 1000  # images
_SAMPLED = 16  # images


def fitted(
    model: Callable[..., Any],
    dataset: Dataset,
    settings: Settings,
    log: Callable[[str], None],
    anchors: Mapping[str, str] | None = None,
) -> Detector:
    """Returns a copy of the model that suits the data set. A resumed run passes the `anchors` that it fitted."""
    size = None if settings.input_size is None else checks.per_axis("train", "input_size", settings.input_size, 2)
    box_sizes = functools.cache(functools.partial(_box_sizes, dataset))

    def fit(count: int, spec: DetectorSpec) -> np.ndarray:
        return fit_anchors(box_sizes(spec.input_shape[:2], spec.letterbox), count)

    def inputs(spec: DetectorSpec, size: tuple[int, ...]) -> np.ndarray:
        spec = dataclasses.replace(spec, input_shape=(size[0], size[1], spec.input_shape[2]))
        examples = dataset.examples[:: -(-len(dataset) // _SAMPLED)]
        return np.stack([network_input(pixels_of(example, dataset), spec) for example in examples])

    refit = Refit(len(dataset.names), size, settings.anchors, fit, anchors or {}, log, inputs)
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
