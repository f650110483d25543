"""Asks a model for a copy of itself that suits a data set."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from flax import nnx

from jdl._base import checks
from jdl._base.detector import DetectorSpec, count_classes, info_of, require_spec
from jdl._base.errors import JdlError, counted, some
from jdl._images.inputs import network_input
from jdl._images.resizing import placement
from jdl._modules.tensors import keypoints_of, set_conventions
from jdl._modules.trainable import Refit, trainable
from jdl.data import Dataset, fit_anchors, match_classes, pixels_of
from jdl.training._inputs import evenly_spaced
from jdl.training._settings import Settings
from jdl.training._splits import for_task

M = TypeVar("M", bound=nnx.Module)

_MAX_MEASURED = 1000  # images
_MAX_MEASURED_LAZILY = 200
_SAMPLED = 16  # images


def silent(line: str) -> None:
    pass


def refit(
    model: M,
    dataset: Dataset,
    input_size: int | Sequence[int] | None = None,
    *,
    task: str | None = None,
    anchors: str = "auto",
    seed: int = 0,
    log: Callable[[str], None] | None = None,
) -> M:
    """Returns a copy of a detector that is ready to learn a data set. This is what `train` does first.

    A class keeps its filters if the model has one of that name, and every other weight is kept. An ONNX or Caffe model
    gets its batch norm back. The copy is in eval mode, has the data set's `class_names`, and its `detector_spec` has a
    `loss`.

    Args:
        model: a detector that `jdl.load` returned, or any NNX module whose `detector_spec` has a `loss`.
        dataset: gives the classes, the task, and the sizes of the anchors.
        input_size: (height, width), or one number for both, in place of the model's.
        task: by default the data set's. The model gets a new head for a new task; "detect" drops the one that it has.
        anchors: "fit" a Darknet network's to the data, "keep" them, or "auto": fit them if all the classes are new.
        seed: of a new head's weights.
        log: takes the lines that say what was kept and what is new.

    Example:
        >>> scenes = jdl.data.Dataset([jdl.demo.scene(0)], ["circle", "square", "triangle", "star"])
        >>> model = jdl.refit(jdl.load("demo"), scenes, (96, 128), log=print)
        The model knows 3 of the 4 classes; new filters for star
        >>> model.detector_spec.input_shape, model.classes
        ((96, 128, 3), 4)
    """
    if not isinstance(dataset, Dataset):
        raise JdlError(f"refit: needs a jdl.data.Dataset, as jdl.data.load returns, not a {type(dataset).__name__}")
    settings = Settings(input_size=input_size, task=task, anchors=anchors, seed=seed)
    return fitted(model, for_task(dataset, task, task_of_model(model)), settings, log or silent)


def task_of_model(model: object) -> str:
    return spec.task if (spec := info_of(model).spec) else "detect"


def has_new_head(before: nnx.Module, after: nnx.Module) -> bool:
    """Whether refitting has given the model outputs that it has yet to learn."""
    task = task_of_model(after)
    return task != "detect" and (task != task_of_model(before) or keypoints_of(before) != keypoints_of(after))


def kept_classes(
    model: nnx.Module, names: Sequence[str], listed: Sequence[str], log: Callable[[str], None]
) -> tuple[int | None, ...]:
    """Finds the model's class for each of `names`, or None. `listed` is all that the data set's files name."""
    count = trainable(model).classes()
    if not count:
        return (None,) * len(names)
    own = tuple(info_of(model).names or ())[require_spec("train", model).background :]
    if own and len(own) != count:
        raise JdlError(f"the model has {len(own)} class_names, but {count} classes")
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
    model: M,
    dataset: Dataset,
    settings: Settings,
    log: Callable[[str], None],
    anchors: Mapping[str, str] | None = None,
    kept: tuple[int | None, ...] | None = None,
) -> M:
    """Returns a copy of the model that suits the data set. A resumed run passes the `anchors` that it fitted."""
    kept = kept or kept_classes(model, dataset.names, (), log)
    size = None if settings.input_size is None else checks.per_axis("train", "input_size", settings.input_size, 2)
    box_sizes = functools.cache(functools.partial(_box_sizes, dataset))

    def fit(count: int, spec: DetectorSpec) -> np.ndarray:
        return fit_anchors(box_sizes(spec.input_shape[:2], spec.letterbox), count)

    def inputs(spec: DetectorSpec, size: tuple[int, ...]) -> np.ndarray:
        spec = dataclasses.replace(spec, input_shape=(size[0], size[1], spec.input_shape[2]))
        examples = evenly_spaced(dataset.examples, _SAMPLED)
        return np.stack([network_input(pixels_of(example, dataset), spec) for example in examples])

    # Batches are padded to the whole input, so `detect` must pad as far.
    changes = {"pad_to_multiple": None} | ({"stretch_contrast": True} if dataset.stretch_contrast else {})
    set_conventions(model := nnx.clone(model), changes)
    task, skeleton = dataset.task, dataset.skeleton
    wanted = Refit(
        kept, size, settings.anchors, fit, anchors or {}, log, inputs, task, skeleton=skeleton, seed=settings.seed
    )
    result = trainable(model).refitted(wanted)
    if (own := result.detector_spec.task) != task:
        raise JdlError(
            f"this model's task is {own!r}, and jdl cannot give it a head for {task!r} (--task). That needs "
            "YOLOv8, YOLO11 or YOLO26, or a module with a DecoupledHead and jdl.yolo.detector_spec"
        )
    if skeleton and (points := (keypoints_of(result) or [0])[0]) != skeleton.points:
        raise JdlError(f"the model has {points} keypoints, but {dataset.source} has {skeleton.points}")
    if (found := count_classes(result, result.detector_spec)) != len(dataset.names):
        raise JdlError(f"the model has {found} classes, but {dataset.source} has {len(dataset.names)}")
    result.class_names = (*["background"] * result.detector_spec.background, *dataset.names)
    return result


def _box_sizes(dataset: Dataset, canvas: tuple[int, int], letterbox: bool | str) -> np.ndarray:
    """Returns the sizes of the data set's boxes, in fractions of the network's input."""
    examples = evenly_spaced(dataset.examples, _MAX_MEASURED_LAZILY) if dataset.is_lazy else dataset.examples
    sizes = [np.zeros((0, 2))]
    for example in evenly_spaced([each for each in examples if len(each.labels)], _MAX_MEASURED):
        filled = placement(pixels_of(example, dataset).shape[:2], canvas, letterbox)[2:] if letterbox else canvas
        sizes.append((example.boxes[:, 2:] - example.boxes[:, :2]) * np.divide(filled, canvas)[::-1])
    return np.concatenate(sizes)
