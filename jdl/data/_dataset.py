"""A data set once it has been read and checked."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jdl._base import checks
from jdl._base.errors import DataError, counted, warn
from jdl._images.reading import ImageLike, read_pixels
from jdl.data._classes import Alphabetical, check_count


@dataclasses.dataclass(frozen=True, eq=False)
class Example:
    """One image and its objects.

    Attributes:
        image: a path, a PIL image or an array.
        boxes: [T, 4], as (x1, y1, x2, y2) in fractions of the upright image.
        labels: [T], from 0.
        ignored: [M, 4], VOC's difficult objects and COCO's crowds. They are not trained on, and finding them is
            neither right nor wrong.
        ignored_labels: their classes, [M].
        is_crowd: [M], true for those that hold many objects, each of which may be found. By default none does.

    Example:
        >>> jdl.data.Example(np.zeros((48, 64, 3), np.uint8), [[0.1, 0.2, 0.5, 0.9]], [0]).boxes.shape
        (1, 4)
    """

    image: ImageLike
    boxes: Any
    labels: Any
    ignored: Any = ()
    ignored_labels: Any = ()
    is_crowd: Any = ()

    def __post_init__(self) -> None:
        for boxes_name, labels_name in (("boxes", "labels"), ("ignored", "ignored_labels")):
            boxes = np.array(getattr(self, boxes_name), np.float32)
            labels = np.array(getattr(self, labels_name))
            if (boxes.size or labels.size) and (boxes.shape != (*labels.shape[:1], 4) or labels.ndim != 1):
                raise DataError(f"Example: needs {boxes_name} [T, 4] and labels [T], not {boxes.shape}, {labels.shape}")
            boxes = boxes.reshape(-1, 4)
            if not ((boxes >= 0) & (boxes <= 1)).all() or not (boxes[:, 2:] > boxes[:, :2]).all():
                raise DataError(f"Example: {boxes_name} must be (x1, y1, x2, y2) from 0 to 1, each with an area")
            if labels.size and (labels.dtype.kind not in "iu" or labels.min() < 0):
                raise DataError(f"Example: {labels_name} must be integers from 0, not {labels}")
            object.__setattr__(self, boxes_name, boxes)
            object.__setattr__(self, labels_name, labels.reshape(-1).astype(np.int32))
        is_crowd = np.array(self.is_crowd, bool) if np.size(self.is_crowd) else np.zeros(len(self.ignored), bool)
        if is_crowd.shape != self.ignored_labels.shape:
            raise DataError(
                f"Example: needs is_crowd [M] for its {len(self.ignored)} ignored boxes, not {is_crowd.shape}"
            )
        object.__setattr__(self, "is_crowd", is_crowd)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Examples and the names of their classes. `load` returns one; make your own for any other source.

    Attributes:
        examples: the labelled images.
        names: the class names, in order.
        source: where it came from, for messages.
        stretch_contrast: spread a 16-bit image's values, from its lowest to its highest, over the whole range.

    Example:
        >>> example = jdl.data.Example(np.zeros((48, 64, 3), np.uint8), [[0.1, 0.2, 0.5, 0.9]], [1])
        >>> jdl.data.Dataset([example], ["cat", "dog"])
        <the data set: 1 image, 1 object, 2 classes>
    """

    examples: Sequence[Example]
    names: Sequence[str]
    source: str = "the data set"
    stretch_contrast: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "examples", tuple(self.examples))
        check_count(self.names, self.source)
        if not isinstance(self.names, Alphabetical):  # evaluation must know that their order is a guess
            object.__setattr__(self, "names", checks.class_names("Dataset", self.names))
        if not self.examples:
            raise DataError(f"{self.source}: holds no images")
        highest = max(max(each.labels.max(initial=0), each.ignored_labels.max(initial=0)) for each in self.examples)
        if highest >= len(self.names):
            raise DataError(f"{self.source}: class {highest} has no name among the {len(self.names)} given")

    def __len__(self) -> int:
        return len(self.examples)

    def __repr__(self) -> str:
        return f"<{self}>"

    def __str__(self) -> str:
        objects = sum(len(each.labels) for each in self.examples)
        counts = counted(len(self), "image"), counted(objects, "object"), counted(len(self.names), "class", "es")
        return f"{self.source}: {', '.join(counts)}"


def pixels_of(example: Example, dataset: Dataset) -> np.ndarray:
    """Reads an example's image. A warning names the data set, so that it comes once and not for every image."""
    return read_pixels(
        example.image, dataset.stretch_contrast, lambda _, what: warn(f"an image of {dataset.source}", what)
    )
