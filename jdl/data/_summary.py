"""What a data set turned out to be, for `train` and `evaluate` to show before they start."""

import collections
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeGuard

import numpy as np
from PIL import Image

from jdl._base.errors import DataError, counted, some, warn
from jdl._base.files import PathLike, reading
from jdl._images.reading import ImageLike
from jdl.data._dataset import Dataset

_SHOWN_FOLDERS = 5
_SHOWN_CLASSES = 100


def describe(dataset: Dataset, verb: str) -> Iterator[str]:
    yield f"{verb} {dataset}"
    if dataset.is_lazy:
        return
    paths = [Path(example.image) for example in dataset.examples if is_path(example.image)]
    if folders := collections.Counter(path.parent for path in paths):
        yield "  folders: " + some([f"{path.resolve()} ({n:,})" for path, n in folders.most_common()], _SHOWN_FOLDERS)
    labels = np.concatenate([example.labels for example in dataset.examples])
    counts = zip(dataset.names, np.bincount(labels, minlength=len(dataset.names)).tolist(), strict=True)
    yield "  objects: " + some([f"{name} ({count:,})" for name, count in counts], _SHOWN_CLASSES)


def report_overlap(dataset: Dataset, others: Mapping[str, Sequence[ImageLike]], log: Callable[[str], None]) -> None:
    """Says which images of the data set are also among the `others`, as the same file or as a copy."""
    for name, theirs in others.items():
        images = [example.image for example in dataset.examples]  # With no others, a lazy data set stays unread.
        shared = shared_images(images, theirs)
        files = [image for image in shared if is_path(image)]
        finding = f"{len(shared):,} of its {counted(len(images), 'image')} can also be found in {name}"
        if files:
            warn(dataset.source, f"{finding}: {some(files)}. Where splits overlap, the mAP is too high")
        else:  # whoever passes the same arrays twice means to
            log(f"  overlap: {finding if shared else f'none with {name}'}")


def shared_images(ours: Sequence[ImageLike], theirs: Iterable[ImageLike]) -> list[ImageLike]:
    """Finds the images that both sets hold. Only files of equal size are read."""
    sizes = [_size(image) for image in ours]
    common = set(sizes) - {None}
    candidates = [image for image in theirs if _size(image) in common]
    digests = set(map(digest, candidates))
    common = set(map(_size, candidates))
    return [image for image, size in zip(ours, sizes, strict=True) if size in common and digest(image) in digests]


def _size(image: ImageLike) -> int | None:
    try:
        return Path(image).stat().st_size if is_path(image) else 0
    except OSError:
        return None


def digest(image: ImageLike) -> bytes:
    """Hashes a file's bytes, or an array's pixels."""
    if is_path(image):
        with reading(image, DataError) as file:
            return hashlib.sha256(file.read()).digest()
    pixels = np.asarray(image.convert("RGBA") if isinstance(image, Image.Image) and image.mode == "P" else image)
    return hashlib.sha256(str(pixels.shape).encode() + pixels.tobytes()).digest()


def is_path(image: object) -> TypeGuard[PathLike]:
    return isinstance(image, str | os.PathLike)
