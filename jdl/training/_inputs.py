"""Which images a run began with, so that it resumes on those and on no others."""

import collections
import dataclasses
import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jdl._base.errors import JdlError, counted, some, warn
from jdl.data import Dataset, Example, digest

HELD_OUT = "images held out of it"
_HELD_OUT_ONE_IN = 10
_MAX_HELD_OUT = 2000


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
    held_out: bool = False  # validation comes from the training data
    stretch_contrast: bool = False
    anchors: dict[str, str] = dataclasses.field(default_factory=dict)  # by layer
    left_out: list[str] = dataclasses.field(default_factory=list)  # of training, for being in another set too

    @classmethod
    def of(cls, sets: Sets, anchors: dict[str, str]) -> "Inputs":
        return cls(
            names=list(sets.training.names),
            training=list(map(_fingerprint, sets.training.examples)),
            validation=list(map(_fingerprint, sets.validation.examples)),
            held_out=sets.validation is sets.training or sets.validation.source == HELD_OUT,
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
    labelled = [index for index, example in enumerate(dataset.examples) if len(example.labels)]
    if len(labelled) < 2:
        warn(dataset.source, "too few images to hold any out, so the validation mAP is on training images")
        return dataset, dataset
    random = np.random.default_rng(0)
    held = set()
    for group, least in ((labelled, 1), (sorted(set(range(len(dataset))) - set(labelled)), 0)):
        held.update(random.permutation(group)[: np.clip(len(group) // _HELD_OUT_ONE_IN, least, _MAX_HELD_OUT)].tolist())
    training = [example for index, example in enumerate(dataset.examples) if index not in held]
    return (
        dataclasses.replace(dataset, examples=training),
        dataclasses.replace(dataset, examples=[dataset.examples[index] for index in sorted(held)], source=HELD_OUT),
    )


def _matched(
    dataset: Dataset, lists: Sequence[list[str]], skip_bad: bool, left_out: Sequence[str] = ()
) -> list[Dataset]:
    """Picks the examples that each list of fingerprints names."""
    pool = collections.defaultdict[str, list[Example]](list)
    for example in reversed(dataset.examples):
        pool[_fingerprint(example)].append(example)
    parts = [[pool[key].pop() for key in keys if pool[key]] for keys in lists]
    for key in left_out:
        pool.pop(key, None)
    refusal = f"{dataset.source}: cannot resume, as the run began with a different set of images"
    if new := [example.image for examples in pool.values() for example in examples]:
        paths = some([image for image in new if isinstance(image, str | os.PathLike)])
        raise JdlError(f"{refusal}: {len(new):,} are new, changed or labelled otherwise{paths and f' ({paths})'}")
    if lost := sum(map(len, lists)) - sum(map(len, parts)):
        if not skip_bad:
            raise JdlError(f"{refusal}: it has lost {lost:,}. To go on without them, add --skip-bad (skip_bad=True)")
        warn(dataset.source, f"the run goes on without {counted(lost, 'image')} that it began with")
    return [dataclasses.replace(dataset, examples=part) for part in parts]


def _fingerprint(example: Example) -> str:
    return hashlib.sha256(digest(example.image) + example.boxes.tobytes() + example.labels.tobytes()).hexdigest()[:16]
