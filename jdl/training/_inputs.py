"""Which images a run began with, so that it resumes on those and on no others."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jdl._base.errors import JdlError, counted, some, warn
from jdl.data import Dataset, Example, digest, is_path, shape_bytes

HELD_OUT = "images held out of it"
_HELD_OUT_ONE_IN = 10
_MAX_HELD_OUT = 2000
_SAMPLED = 8  # examples of a lazy data set


class Sets(NamedTuple):
    training: Dataset
    validation: Dataset
    listed: Sequence[str]  # all the classes that the training data's files name, of which `names` may pick some
    left_out: Sequence[Example]


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The data that a run began with."""

    names: list[str] = dataclasses.field(default_factory=list)
    training: list[str] = dataclasses.field(default_factory=list)  # a fingerprint for each example
    validation: list[str] = dataclasses.field(default_factory=list)
    held_out: bool = False  # The validation set must be picked from the training data by its fingerprints.
    stretch_contrast: bool = False
    task: str = "detect"
    anchors: dict[str, str] = dataclasses.field(default_factory=dict)  # by layer
    left_out: list[str] = dataclasses.field(default_factory=list)  # of training, for being in another set too

    @classmethod
    def of(cls, sets: Sets, anchors: dict[str, str]) -> "Inputs":
        return cls(
            names=list(sets.training.names),
            training=_fingerprints(sets.training),
            validation=_fingerprints(sets.validation),
            held_out=(sets.validation is sets.training or sets.validation.source == HELD_OUT)
            and not sets.training.is_lazy,
            task=sets.training.task,
            stretch_contrast=sets.training.stretch_contrast,
            anchors=anchors,
            left_out=list(map(_fingerprint, sets.left_out)),
        )

    def continued(self, sets: Sets, anchors: dict[str, str]) -> "Inputs":
        """What a resumed run saves. Images that it has lost stay listed, so that they can be put back."""
        return self

    def same_sets(self, training: Dataset, validation: Dataset | None, skip_bad: bool) -> tuple[Dataset, Dataset]:
        """Rebuilds the run's two sets in their order. With `skip_bad`, they may have lost images."""
        if training.stretch_contrast != self.stretch_contrast:
            raise JdlError(f"train: cannot resume, as the run began with stretch_contrast={self.stretch_contrast}")
        if validation is not None and (not self.held_out or self.training == self.validation):
            [first] = _matched(training, [self.training], skip_bad, self.left_out)
            [second] = _matched(validation, [self.validation], skip_bad)
        elif validation is not None or not self.held_out:
            raise JdlError("train: cannot resume, as the run began with a different validation set")
        elif self.training == self.validation:  # too few to hold any out
            first = second = _matched(training, [self.training], skip_bad, self.left_out)[0]
        else:
            first, second = _matched(training, [self.training, self.validation], skip_bad, self.left_out)
            second = dataclasses.replace(second, source=HELD_OUT)
        return first, second


def held_out(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Splits a tenth off for validation, from the images with objects and from those without."""
    everything = np.arange(len(dataset))
    is_labelled = np.array(dataset.is_lazy or [len(each.labels) > 0 for each in dataset.examples], bool, ndmin=1)
    is_labelled = np.broadcast_to(is_labelled, everything.shape)  # A lazy data set is split without being read.
    if is_labelled.sum() < 2:
        warn(dataset.source, "too few images to hold any out, so the validation mAP is on training images")
        return dataset, dataset
    random = np.random.default_rng(0)
    held = np.zeros(len(dataset), bool)
    for group, least in ((everything[is_labelled], 1), (everything[~is_labelled], 0)):
        held[random.permutation(group)[: np.clip(len(group) // _HELD_OUT_ONE_IN, least, _MAX_HELD_OUT)]] = True
    return dataset.subset(everything[~held]), dataclasses.replace(dataset.subset(everything[held]), source=HELD_OUT)


def _matched(
    dataset: Dataset, lists: Sequence[list[str]], skip_bad: bool, left_out: Sequence[str] = ()
) -> list[Dataset]:
    """Picks the examples that each list of fingerprints names."""
    refusal = f"{dataset.source}: cannot resume, as the run began with a different set of images"
    if dataset.is_lazy:
        now = _fingerprints(dataset)
        # A source that varies its items at random can be told only by its length.
        if now != lists[0] and (now[0] != lists[0][0] or now == _fingerprints(dataset) == _fingerprints(dataset)):
            raise JdlError(refusal)
        return [dataset]
    pool = collections.defaultdict[str, list[Example]](list)
    for example in reversed(dataset.examples):
        pool[_fingerprint(example)].append(example)
    parts = [[pool[key].pop() for key in keys if pool[key]] for keys in lists]
    for key in left_out:
        pool.pop(key, None)
    if new := [example.image for examples in pool.values() for example in examples]:
        paths = some([image for image in new if is_path(image)])
        raise JdlError(f"{refusal}: {len(new):,} are new, changed or labelled otherwise{paths and f' ({paths})'}")
    if lost := sum(map(len, lists)) - sum(map(len, parts)):
        if not skip_bad:
            raise JdlError(f"{refusal}: it has lost {lost:,}. To go on without them, add --skip-bad (skip_bad=True)")
        warn(dataset.source, f"the run goes on without {counted(lost, 'image')} that it began with")
    return [dataclasses.replace(dataset, examples=part) for part in parts]


def _fingerprints(dataset: Dataset) -> list[str]:
    """A lazy data set is known by its length and a few of its examples."""
    if not dataset.is_lazy:
        return list(map(_fingerprint, dataset.examples))
    return [counted(len(dataset), "image"), *map(_fingerprint, evenly_spaced(dataset.examples, _SAMPLED))]


def evenly_spaced(examples: Sequence[Example], most: int) -> Sequence[Example]:
    return examples[:: max(-(-len(examples) // most), 1)]


def _fingerprint(example: Example) -> str:
    labels = example.boxes.tobytes() + example.labels.tobytes() + shape_bytes(example)
    return hashlib.sha256(digest(example.image) + labels).hexdigest()[:16]
