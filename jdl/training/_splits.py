"""What a run learns from, and what it is validated on. A test split is neither."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jdl._base.errors import DataError, JdlError, counted, some
from jdl._base.files import PathLike
from jdl._images.reading import ImageLike
from jdl.data import (
    Dataset,
    Example,
    Labels,
    LazySource,
    are_numbers,
    describe,
    is_path,
    shared_images,
    splits,
    task_of,
)
from jdl.evaluation import require_objects
from jdl.training._inputs import Inputs, Sets, held_out

Data = PathLike | Dataset | LazySource


class Sources(NamedTuple):
    """The arguments of `train` that say where its data is, and how to read it."""

    data: Data
    validation: Data | None = None
    names: Sequence[str] | None = None
    skip_bad: bool = False
    skip_unknown: bool = False
    stretch_contrast: bool = False
    task: str | None = None
    model_task: str = "detect"


def training_and_validation(sources: Sources, log: Callable[[str], None], earlier: Inputs | None) -> Sets:
    """Loads the two sets and logs what they hold. `earlier` is the data that a resumed run began with."""
    training, labels = _training(sources, earlier)
    if earlier and earlier.task != training.task:
        raise JdlError(f"train: cannot resume, as the run began with --task {earlier.task} (task={earlier.task!r})")
    require_objects(training)
    own_split = sources.validation is None and labels and labels.split == "train" and "val" in labels.splits
    if earlier and earlier.held_out and earlier.training != earlier.validation:
        own_split = False  # A resumed run keeps the images that it held out.
    given = sources.data if own_split else sources.validation
    validation = None if given is None else _validation(given, training, sources)
    if validation is not None and (earlier is None or earlier.held_out) and _same_files(training, validation):
        log(f"{validation.source} has the same images as the training set, so some of those are held out instead")
        validation = None
    if training.is_lazy and validation is None:  # The split follows from its length, so a resumed run repeats it.
        training, validation = held_out(training)
    left_out: list[Example] = []
    if earlier:
        training, validation = earlier.same_sets(training, validation, sources.skip_bad)
    elif validation is not None and (training.is_lazy or validation.is_lazy):
        log("A lazy data set is not read whole, so nothing checks it for copies of the validation images")
    else:
        training, validation = held_out(training) if validation is None else (training, validation)
        others: dict[str, Sequence[ImageLike]] = {"the validation set": _images(validation)}
        others |= labels.other_images("val") if labels else {}
        training, left_out = _apart(training, others, log)
    require_objects(validation)
    if training.skeleton and validation.skeleton and training.skeleton.points != validation.skeleton.points:
        raise DataError(f"{validation.source}: has another number of keypoints than {training.source}")
    for line in (*describe(training, "Training on"), *describe(validation, "Validating on")):
        log(line)
    return Sets(training, validation, labels.classes if labels else training.names, left_out)


def _images(dataset: Dataset) -> list[ImageLike]:
    return [example.image for example in dataset.examples]


def _same_files(training: Dataset, validation: Dataset) -> bool:
    if training.is_lazy or validation.is_lazy:
        return False
    ours, theirs = _images(training), _images(validation)
    return len(ours) == len(theirs) and all(map(is_path, ours)) and len(shared_images(ours, theirs)) == len(ours)


def _apart(
    training: Dataset, others: Mapping[str, Sequence[ImageLike]], log: Callable[[str], None]
) -> tuple[Dataset, list[Example]]:
    """Takes the images that another set has too, as the same file or as a copy, out of the training set."""
    left_out = []
    for name, theirs in others.items():
        shared = shared_images(_images(training), theirs)
        if not shared:
            continue
        ids = set(map(id, shared))
        rest = [example for example in training.examples if id(example.image) not in ids]
        files = list(filter(is_path, shared))
        if any(len(example.labels) for example in rest):
            listing = f": {some(files)}" if files else ""
            log(f"Leaving {counted(len(shared), 'image')} out of training, for being in {name} too{listing}")
            left_out += [example for example in training.examples if id(example.image) in ids]
            training = dataclasses.replace(training, examples=rest)
        elif files and len(theirs) > len(shared) and name == "the validation set":
            raise DataError(f"{training.source}: all its labelled images are in {name} too, so none can be trained on")
        else:  # There is nothing else to train on, as when one image is to be learnt by heart.
            log(f"All the training images are in {name} too, so a score on it is a score on training images")
    return training, left_out


def _training(sources: Sources, earlier: Inputs | None) -> tuple[Dataset, Labels | None]:
    data = sources.data
    names = sources.names
    if not is_path(data):
        if isinstance(data, Dataset) and names is not None:
            raise JdlError("train: names go to jdl.data.load; a Dataset has been read already")
        dataset = data if isinstance(data, Dataset) else _wrapped(data, names, "the data set", sources.task or "")
        return _stretched(for_task(dataset, sources.task, sources.model_task), sources), None
    available = splits(data)
    if len(available) > 1 and not {"train", "trainval"} & set(available):
        raise DataError(f"{data}: has no split called train; its splits are {', '.join(available)}")
    labels = Labels(data, None, preferred=("train", "trainval"), task=sources.task or sources.model_task)
    # A resumed run may have numbers for names, or count Roboflow's empty parent category as a class.
    if names is None and earlier and earlier.names:
        names = earlier.names if are_numbers(earlier.names) or earlier.names == labels.with_parents else None
    return labels.dataset(names, sources.skip_bad, sources.skip_unknown, sources.stretch_contrast), labels


def _wrapped(source: object, names: Sequence[str] | None, title: str, task: str) -> Dataset:
    if not isinstance(source, LazySource):
        raise JdlError(f"train: {title} must be a path, a Dataset, or have __len__ and __getitem__, not {source!r:.60}")
    if names is None:
        raise JdlError(f"train: give names=[...], as a {type(source).__name__} does not name its classes")
    return Dataset(source, names, title, task=task)  # type: ignore[arg-type]


def for_task(dataset: Dataset, task: str | None, model_task: str) -> Dataset:
    """Returns the data set with the task that is to be trained."""
    if task is None and model_task not in ("detect", dataset.task):
        raise JdlError(
            f"the model's task is {model_task!r}, but that of {dataset.source} is {dataset.task!r}. Give the model a "
            f"new head with task={dataset.task!r} (--task), or load the data with task={model_task!r}"
        )
    task_of(dataset, task or dataset.task)  # checks that it has those labels
    return dataset if task in (None, dataset.task) else dataclasses.replace(dataset, task=task)


def _validation(given: Data, training: Dataset, sources: Sources) -> Dataset:
    if is_path(given):
        return Labels(given, None, preferred=["val"], task=training.task).dataset(
            training.names, sources.skip_bad, sources.skip_unknown, training.stretch_contrast
        )
    if not isinstance(given, Dataset):
        given = _wrapped(given, training.names, "the validation set", training.task)
    given = for_task(given, training.task, training.task)
    # Numbers stand for no names, unless the training set has classes of those names in other places.
    moved = any(name != str(index) and name in given.names for index, name in enumerate(training.names))
    if are_numbers(given.names) and len(given.names) <= len(training.names) and not moved:
        given = dataclasses.replace(given, names=training.names)
    if given.names != training.names:
        raise DataError(f"{given.source}: has other classes than {training.source}")
    return _stretched(given, sources)


def _stretched(dataset: Dataset, sources: Sources) -> Dataset:
    return dataclasses.replace(dataset, stretch_contrast=True) if sources.stretch_contrast else dataset
