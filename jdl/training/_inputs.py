"""Which images a run began with, so that it resumes on those and on no others."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence

from jdl._base.errors import JdlError, counted, some, warn
from jdl.data import Dataset, Example, digest
from jdl.training._record import hashed

HELD_OUT = "images held out of it"


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The data that a run began with. Older checkpoints have no fingerprints, only a hash of each set's labels."""

    names: list[str] = dataclasses.field(default_factory=list)
    training: list[str] = dataclasses.field(default_factory=list)  # a fingerprint for each example
    validation: list[str] = dataclasses.field(default_factory=list)
    held_out: bool = False  # validation comes from the training data
    stretch_contrast: bool = False
    anchors: dict[str, str] = dataclasses.field(default_factory=dict)  # by layer
    label_hashes: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, training: Dataset, validation: Dataset, anchors: dict[str, str]) -> "Inputs":
        lists = ([_fingerprint(example) for example in each.examples] for each in (training, validation))
        held_out = validation is training or validation.source == HELD_OUT
        return cls(list(training.names), next(lists), next(lists), held_out, training.stretch_contrast, anchors)

    def same_sets(self, training: Dataset, validation: Dataset | None, skip_bad: bool) -> tuple[Dataset, Dataset]:
        """The run's own two sets, in their order. With `skip_bad`, they may have lost images."""
        if training.stretch_contrast != self.stretch_contrast:
            raise JdlError(f"train: cannot resume, as the run began with stretch_contrast={self.stretch_contrast}")
        if validation is not None and (not self.held_out or self.training == self.validation):
            [first] = _dealt(training, [self.training], skip_bad)
            [second] = _dealt(validation, [self.validation], skip_bad)
        elif validation is not None or not self.held_out:
            raise JdlError("train: cannot resume, as the run began with a different validation set")
        elif self.training == self.validation:  # too few to hold any out
            first = second = _dealt(training, [self.training], skip_bad)[0]
        else:
            first, second = _dealt(training, [self.training, self.validation], skip_bad)
            second = dataclasses.replace(second, source=HELD_OUT)
        return first, second

    def has_labels_of(self, sets: Sequence[Dataset]) -> bool:
        """For a run of the first release, whether these may be its two sets."""
        labels = ([(each.boxes.tobytes(), each.labels.tobytes()) for each in dataset.examples] for dataset in sets)
        return list(map(hashed, labels)) == self.label_hashes


def _dealt(dataset: Dataset, lists: Sequence[list[str]], skip_bad: bool) -> list[Dataset]:
    """Deals the data set's examples out to the lists of fingerprints."""
    pool = collections.defaultdict[str, list[Example]](list)
    for example in reversed(dataset.examples):
        pool[_fingerprint(example)].append(example)
    parts = [[pool[key].pop() for key in keys if pool[key]] for keys in lists]
    refusal = f"{dataset.source}: cannot resume, as the run began with a different set of images"
    if new := [example.image for examples in pool.values() for example in examples]:
        paths = some([image for image in new if not hasattr(image, "size")])
        raise JdlError(f"{refusal}: {len(new):,} are new, changed or labelled otherwise{paths and f' ({paths})'}")
    if lost := sum(map(len, lists)) - len(dataset):
        if not skip_bad:
            raise JdlError(f"{refusal}: it has lost {lost:,}. To go on without them, add --skip-bad (skip_bad=True)")
        warn(dataset.source, f"the run goes on without {counted(lost, 'image')} that it began with")
    return [dataclasses.replace(dataset, examples=part) for part in parts]


def _fingerprint(example: Example) -> str:
    return hashlib.sha256(digest(example.image) + example.boxes.tobytes() + example.labels.tobytes()).hexdigest()[:16]
