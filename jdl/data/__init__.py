"""Labelled images in Darknet's, YOLO's, Pascal VOC's, COCO's or DOTA's format, and augmented batches of them."""

from jdl._base.skeleton import Skeleton
from jdl.data._anchors import fit_anchors
from jdl.data._augmentation import Augmentation
from jdl.data._batches import Batch, batches
from jdl.data._dataset import Dataset
from jdl.data._example import Example
from jdl.data._loading import load, splits
from jdl.data._preview import draw_batch

# For jdl's own evaluation and training. Only the names in __all__ are public.
# isort: split
from jdl.data._batches import Augmenter  # noqa: F401
from jdl.data._classes import Alphabetical, Unnamed, are_numbers, refuse_guessed_order  # noqa: F401
from jdl.data._dataset import LazySource, pixels_of, task_of  # noqa: F401
from jdl.data._example import ignored_of, objects_of, shape_bytes  # noqa: F401
from jdl.data._loading import Labels  # noqa: F401
from jdl.data._records import split_name  # noqa: F401
from jdl.data._spellings import match_classes  # noqa: F401
from jdl.data._summary import describe, digest, is_path, report_overlap, shared_images  # noqa: F401

__all__ = [
    "Augmentation",
    "Batch",
    "Dataset",
    "Example",
    "Skeleton",
    "batches",
    "draw_batch",
    "fit_anchors",
    "load",
    "splits",
]
