"""An endless, seeded stream of augmented batches, made in the background."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jdl._base import checks
from jdl._base.ahead import ahead
from jdl._base.errors import JdlError, ShapeError
from jdl._images.resizing import placement
from jdl.data._augmentation import Augmentation, Sampler
from jdl.data._dataset import Dataset
from jdl.data._image_cache import ImageCache
from jdl_kernels.threads import thread_count


class Batch(NamedTuple):
    """A batch of images with their truths.

    Label -1 marks padding. T is the same in every batch of a stream, and holds every box.

    Attributes:
        images: [N, H, W, C], in [0, 1].
        boxes: [N, T, 4], as (x1, y1, x2, y2) in fractions.
        labels: [N, T], from 0.

    Example:
        >>> jdl.data.Batch._fields
        ('images', 'boxes', 'labels')
    """

    images: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


def batches(
    dataset: Dataset,
    input_shape: Sequence[int],
    batch_size: int,
    *,
    augmentation: Augmentation | None = None,
    letterbox: bool | str = False,
    pad_value: float = 0.5,
    seed: int = 0,
    start: int = 0,
    shard: tuple[int, int] = (0, 1),
) -> Generator[Batch, None, None]:
    """Yields batches for ever, going through the data set in a new order each time.

    The stream's n-th image depends on `seed` and n alone: not on the batch size, the shards or the threads.
    Up to 2 GiB of decoded images stay in memory.

    Args:
        dataset: the examples to draw from.
        input_shape: (height, width, channels), with 1 or 3 channels.
        batch_size: the number of images in a batch, over all shards.
        augmentation: how the images are varied; by default not at all.
        letterbox: False stretches the images. True or "centred" keeps their proportions and centres them on grey, and
            "top_left" puts them in that corner.
        pad_value: that grey, from 0 to 1.
        seed: the seed of the order and of the augmentation.
        start: the number of batches to skip, at no cost.
        shard: (index, count). Only that part of each batch is made, as each of several hosts needs.

    Example:
        >>> example = jdl.data.Example(np.zeros((48, 64, 3), np.uint8), [[0.25, 0.5, 0.75, 1.0]], [0])
        >>> batch = next(jdl.data.batches(jdl.data.Dataset([example], ["cat"]), (24, 32, 3), 2))
        >>> print(batch.images.shape, batch.boxes[0])
        (2, 24, 32, 3) [[0.25 0.5  0.75 1.  ]]
    """
    if len(input_shape) != 3 or input_shape[2] not in (1, 3):
        raise ShapeError(f"data.batches: input_shape must be (height, width, 1 or 3), not {input_shape}")
    height, width = checks.per_axis("data.batches", "input_shape", tuple(input_shape[:2]), 2)
    if not 0 <= shard[0] < shard[1] or checks.positive("data.batches", "batch_size", batch_size) % shard[1]:
        raise JdlError(f"data.batches: a batch of {batch_size} has no equal shard {shard[0]} of {shard[1]}")
    placement((1, 1), (1, 1), letterbox)  # checks its name
    if not 0 <= pad_value <= 1:
        raise JdlError(f"data.batches: pad_value is a fraction from 0 to 1, such as 114 / 255, not {pad_value!r}")
    augmentation = augmentation or Augmentation()
    share = batch_size // shard[1]
    most = max(1, *(len(example.labels) for example in dataset.examples))
    capacity = max(2 * most, min(4 * most, 32)) if augmentation.mosaic or augmentation.mixup else most
    sampler = Sampler(augmentation, (width, height), letterbox, capacity, round(255 * pad_value))
    cache = ImageCache(dataset, (height, width, input_shape[2]))

    @functools.lru_cache(4)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, 0, epoch]).permutation(len(dataset))

    def rows() -> Iterator[tuple[Batch, int, int]]:
        for first in itertools.count(start * batch_size + shard[0] * share, batch_size):
            images = np.empty((share, *input_shape), np.float32)
            batch = Batch(images, np.zeros((share, capacity, 4), np.float32), np.full((share, capacity), -1, "i4"))
            yield from ((batch, row, first + row) for row in range(share))

    def fill(job: tuple[Batch, int, int]) -> Batch:
        batch, row, position = job
        random = np.random.default_rng([seed, 1, position])
        epoch, place = divmod(position, len(dataset))
        sample = sampler(cache[order(epoch)[place]], lambda: cache[int(random.integers(len(dataset)))], random)
        for channel, plane in enumerate(sample.pixels):
            batch.images[row, ..., channel] = plane
        batch.boxes[row, : len(sample.labels)] = sample.boxes / (width, height, width, height)
        batch.labels[row, : len(sample.labels)] = sample.labels
        return batch

    def stream() -> Generator[Batch, None, None]:
        threads = min(max(thread_count() // 2, 1), 16)
        with contextlib.closing(ahead(fill, rows(), threads, depth=2 * share)) as jobs:
            while True:
                yield [job.result() for job in itertools.islice(jobs, share)][-1]

    return stream()
