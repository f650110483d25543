"""A data set once it has been read and checked."""

import dataclasses
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from jdl._base import checks
from jdl._base.choices import TASKS
from jdl._base.errors import DataError, counted, warn
from jdl._base.skeleton import Skeleton, completed
from jdl._images.reading import read_pixels
from jdl._tasks import ALL, Task, task_named
from jdl.data._classes import Alphabetical, check_count
from jdl.data._example import Example, own_task

_PEEKED = 16  # examples of a lazy data set, to find its task


@runtime_checkable
class LazySource(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


@dataclasses.dataclass(eq=False, repr=False)
class _Lazy(Sequence[Example]):
    """Reads and checks each example only when it is asked for."""

    source: LazySource
    indices: Sequence[int]
    dataset: "Dataset"
    # A source that reads one file is seldom safe for threads.
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return self.dataset.subset(range(len(self))[at]).examples
        index = int(self.indices[at])
        with self.lock:
            item = self.source[index]
        try:
            example = _as_example(item)
        except DataError as error:
            raise DataError(f"{self.dataset.source}, item {index}: {error}") from None
        check_example(example, self.dataset)
        return example


def _as_example(item: object) -> Example:
    if isinstance(item, tuple | list) and len(item) == 3:
        return Example(*item)
    if isinstance(item, Mapping) and {"image", "boxes", "labels"} <= item.keys() <= Example.__annotations__.keys():
        return Example(**item)
    if not isinstance(item, Example):
        raise DataError(
            f"each item must be a jdl.data.Example, a tuple (image, boxes, labels) or a dict of Example's fields, "
            f"not this {type(item).__name__}"
        )
    return item


def check_example(example: Example, dataset: "Dataset") -> None:
    highest = max(example.labels.max(initial=0), example.ignored_labels.max(initial=0))
    if highest >= len(dataset.names):
        raise DataError(f"{dataset.source}: class {highest} has no name among the {len(dataset.names)} given")
    if len(example.labels) and dataset.task not in ("detect", own_task(example).name):
        raise DataError(f"{dataset.source}: an example with objects has no {ALL[dataset.task].example_field}")
    if len(example.labels) and dataset.skeleton and example.keypoints.shape[1] != dataset.skeleton.points:
        raise DataError(
            f"{dataset.source}: has {dataset.skeleton.points} keypoints, but an image has {example.keypoints.shape[1]}"
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Examples and the names of their classes. `load` returns one; make your own for any other source.

    Attributes:
        examples: the labelled images, as `Example`s, tuples (image, boxes, labels) or dicts of an example's fields.
            Anything but a list or a tuple that has `__len__` and `__getitem__`, such as Grain's sources and PyTorch's
            data sets, is lazy: an item is read each time it is needed, and by one thread at a time.
        names: the class names, in order.
        source: where it came from, for messages.
        stretch_contrast: spread a 16-bit image's values, from its lowest to its highest, over the whole range.
        task: "detect", "segment", "pose" or "obb". By default it follows from what the first example with objects has.
        skeleton: for "pose", a `Skeleton`. By default it has as many points as that example.

    Example:
        >>> example = jdl.data.Example(np.zeros((48, 64, 3), np.uint8), [[0.1, 0.2, 0.5, 0.9]], [1])
        >>> jdl.data.Dataset([example], ["cat", "dog"])
        <the data set: 1 image, 1 object, 2 classes>
    """

    examples: Sequence[Example]
    names: Sequence[str]
    source: str = "the data set"
    stretch_contrast: bool = False
    task: str = ""
    skeleton: Skeleton | None = None

    def __post_init__(self) -> None:
        check_count(self.names, self.source)
        if not isinstance(self.names, Alphabetical):  # evaluation must know that their order is a guess
            object.__setattr__(self, "names", checks.class_names("Dataset", self.names))
        given: Any = self.examples
        if isinstance(given, _Lazy):
            examples: Sequence[Example] = dataclasses.replace(given, dataset=self)
        elif isinstance(given, LazySource) and not isinstance(given, list | tuple):
            examples = _Lazy(given, range(len(given)), self)
        else:
            examples = tuple(map(_as_example, given))
        object.__setattr__(self, "examples", examples)
        if not len(examples):
            raise DataError(f"{self.source}: holds no images")
        self._settle_task()
        for example in () if self.is_lazy else examples:
            check_example(example, self)

    def _settle_task(self) -> None:
        task, skeleton = self.task, self.skeleton
        vars(self).update(task="detect", skeleton=None)  # so that any example can be read
        if not task or (task == "pose" and skeleton is None):
            indices = range(min(len(self), _PEEKED) if self.is_lazy else len(self))
            first = next((each for each in map(self.examples.__getitem__, indices) if len(each.labels)), None)
            task = task or (own_task(first).name if first else "detect")
            if task == "pose" and skeleton is None:
                if first is None or first.keypoints is None:
                    raise DataError(f"{self.source}: has no keypoints to count; give it a skeleton")
                skeleton = Skeleton(first.keypoints.shape[1], first.keypoints.shape[2] == 3)
        checks.choice("Dataset", "task", task, TASKS)
        vars(self).update(task=task, skeleton=completed(skeleton, self.source) if skeleton and task == "pose" else None)

    @property
    def is_lazy(self) -> bool:
        """Whether the examples are read only as they are needed."""
        return isinstance(self.examples, _Lazy)

    def subset(self, indices: Iterable[int]) -> "Dataset":
        """Returns a data set of some of the examples. A lazy one stays lazy.

        Args:
            indices: of the examples to keep, in order.
        """
        own = self.examples
        if not isinstance(own, _Lazy):
            return dataclasses.replace(self, examples=[own[at] for at in indices])
        view = dataclasses.replace(own, indices=[own.indices[at] for at in indices])
        return dataclasses.replace(self, examples=view)

    def __len__(self) -> int:
        return len(self.examples)

    def __repr__(self) -> str:
        return f"<{self}>"

    def __str__(self) -> str:
        objects = [] if self.is_lazy else [counted(sum(len(each.labels) for each in self.examples), "object")]
        counts = counted(len(self), "image"), *objects, counted(len(self.names), "class", "es")
        return f"{self.source}: {', '.join(counts)}"


def task_of(dataset: Dataset, name: str) -> Task:
    """Returns a model's task, if the data set has labels for it."""
    if name not in ("detect", dataset.task):
        raise DataError(f"{dataset.source}: has no {ALL[name].noun}. Load it with task={name!r}, or use task='detect'")
    return task_named(name, dataset.skeleton)


def pixels_of(example: Example, dataset: Dataset) -> np.ndarray:
    """Reads an example's image. A warning names the data set, so that it comes once and not for every image."""
    return read_pixels(
        example.image, dataset.stretch_contrast, lambda _, what: warn(f"an image of {dataset.source}", what)
    )
