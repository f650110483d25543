"""What a run learns from, and what it is validated on. A test split is neither."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jdl._base.errors import DataError, JdlError, warn
from jdl._base.files import PathLike
from jdl.data import Dataset, Labels, are_numbers, describe, report_overlap, splits
from jdl.evaluation import require_objects
from jdl.training._inputs import HELD_OUT, Inputs

_HELD_OUT_ONE_IN = 10
_MAX_HELD_OUT = 2000


@dataclasses.dataclass(frozen=True)
class Sources:
    """The arguments of `train` that say where its data is, and how to read it."""

    data: PathLike | Dataset
    validation: PathLike | Dataset | None = None
    names: Sequence[str] | None = None
    skip_bad: bool = False
    skip_unknown: bool = False
    stretch_contrast: bool = False


def training_and_validation(sources: Sources, log: Callable[[str], None], earlier: Inputs) -> tuple[Dataset, Dataset]:
    """Loads the two sets and logs what they hold. `earlier` is the data that a resumed run began with."""
    training, labels = _training(sources, earlier)
    require_objects(training)
    own_split = sources.validation is None and labels and labels.split == "train" and "val" in labels.splits
    given = sources.data if own_split else sources.validation
    validation = None if given is None else _validation(given, training, sources)
    if earlier.training:
        training, validation = earlier.same_sets(training, validation, sources.skip_bad)
    elif earlier.label_hashes:
        training, validation = _sets_of_first_release(training, validation, earlier, sources.skip_bad)
    elif validation is None:
        training, validation = _held_out(training)
    require_objects(validation)

    for line in (*describe(training, "Training on"), *describe(validation, "Validating on")):
        log(line)
    if validation is not training:
        report_overlap(validation, {"the training set": [each.image for each in training.examples]}, log)
    report_overlap(training, labels.other_images("val") if labels else {}, log)
    return training, validation


def _sets_of_first_release(
    training: Dataset, validation: Dataset | None, earlier: Inputs, skip_bad: bool
) -> tuple[Dataset, Dataset]:
    """Finds the sets of a run from the first release, which held images out if it missed the validation key."""
    if validation is not None and earlier.has_labels_of([training, validation]):
        return training, validation
    held_out = _held_out(training)
    if earlier.has_labels_of(held_out):
        return held_out
    change = "its images or labels are not those that the run began with"
    if not skip_bad:
        raise JdlError(
            f"{training.source}: cannot resume, as {change}. To go on with them, add --skip-bad (skip_bad=True)"
        )
    warn(training.source, change + ("" if validation else ", so some that are now held out may have been trained on"))
    return held_out if validation is None else (training, validation)


def _training(sources: Sources, earlier: Inputs) -> tuple[Dataset, Labels | None]:
    data = sources.data
    names = sources.names
    if isinstance(data, Dataset):
        if names is not None:
            raise JdlError("train: names go to jdl.data.load; a Dataset has been read already")
        return _stretched(data, sources), None
    available = splits(data)
    if len(available) > 1 and not {"train", "trainval"} & set(available):
        raise DataError(f"{data}: has no split called train; its splits are {', '.join(available)}")
    labels = Labels(data, None, preferred=("train", "trainval"))
    if names is None and labels.with_parents and earlier.names == labels.with_parents:
        names = earlier.names  # the run counts Roboflow's empty parent category as a class
    elif names is None and earlier.label_hashes and earlier.names and are_numbers(earlier.names):
        names = earlier.names  # The first release did not find every list of classes.
    return labels.dataset(names, sources.skip_bad, sources.skip_unknown, sources.stretch_contrast), labels


def _validation(given: PathLike | Dataset, training: Dataset, sources: Sources) -> Dataset:
    if not isinstance(given, Dataset):
        return Labels(given, None, preferred=["val"]).dataset(
            training.names, sources.skip_bad, sources.skip_unknown, training.stretch_contrast
        )
    # Numbers stand for no names, unless the training set has classes of those names in other places.
    moved = any(name != str(index) and name in given.names for index, name in enumerate(training.names))
    if are_numbers(given.names) and len(given.names) <= len(training.names) and not moved:
        given = dataclasses.replace(given, names=training.names)
    if given.names != training.names:
        raise DataError(f"{given.source}: has other classes than {training.source}")
    return _stretched(given, sources)


def _stretched(dataset: Dataset, sources: Sources) -> Dataset:
    return dataclasses.replace(dataset, stretch_contrast=True) if sources.stretch_contrast else dataset


def _held_out(dataset: Dataset) -> tuple[Dataset, Dataset]:
    labelled = [index for index, example in enumerate(dataset.examples) if len(example.labels)]
    if len(labelled) < _HELD_OUT_ONE_IN:
        warn(dataset.source, "too few images to hold any out, so the validation mAP is on training images")
        return dataset, dataset
    random = np.random.default_rng(0)
    held = set()
    for group in (labelled, sorted(set(range(len(dataset))) - set(labelled))):
        held.update(random.permutation(group)[: min(len(group) // _HELD_OUT_ONE_IN, _MAX_HELD_OUT)].tolist())
    training = [example for index, example in enumerate(dataset.examples) if index not in held]
    return (
        dataclasses.replace(dataset, examples=training),
        dataclasses.replace(dataset, examples=[dataset.examples[index] for index in sorted(held)], source=HELD_OUT),
    )
