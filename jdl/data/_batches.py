"""An endless, seeded stream of augmented batches, made in the background."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jdl._base import checks
from jdl._base.ahead import ahead
from jdl._base.detector import DetectorSpec, Letterbox, normalized
from jdl._base.errors import DataError, JdlError, ShapeError
from jdl._images.inputs import check_spec, input_spec
from jdl.data._augmentation import Augmentation, Sampler
from jdl.data._dataset import Dataset, check_example, pixels_of, task_of
from jdl.data._example import Example, objects_of
from jdl.data._image_cache import ImageCache, decoded
from jdl_kernels.threads import thread_count

_MIN_CAPACITY = 16  # objects in an image, if the most is not known

Augmenter = Callable[[Example, np.random.Generator], Example]


class Batch(NamedTuple):
    """A batch of images with their truths.

    Label -1 marks padding. T holds every object. It is the same in every batch of a stream, except that it grows as
    needed with a lazy data set or an augmentation function.

    The other tasks' batches have a fourth field: bool `masks` [N, T, H / 4, W / 4], `keypoints` [N, T, P, 3] in
    fractions with their visibility, or `xywhr` [N, T, 5] in pixels.

    Attributes:
        images: [N, H, W, C], the model's input.
        boxes: [N, T, 4], as (x1, y1, x2, y2) in fractions.
        labels: [N, T], from 0.

    Example:
        >>> images, boxes, labels = next(jdl.data.batches(jdl.data.Dataset([jdl.demo.scene(3)], "abc"), (6, 8, 3), 1))
        >>> sorted(labels[0].tolist())
        [1, 2, 2]
    """

    images: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


def batches(
    dataset: Dataset,
    input_shape: DetectorSpec | Sequence[int],
    batch_size: int,
    *,
    augmentation: Augmentation | Augmenter | None = None,
    letterbox: Letterbox = False,
    pad_value: float = 0.5,
    seed: int = 0,
    start: int = 0,
    shard: tuple[int, int] = (0, 1),
) -> Generator[Any, None, None]:
    """Yields a `Batch` after another for ever, going through the data set in a new order each time.

    The stream's n-th image depends on `seed` and n alone: not on the batch size, the shards or the threads.
    Up to 2 GiB of decoded images stay in memory.

    Args:
        dataset: the examples to draw from.
        input_shape: a model's `detector_spec`. The images are then resized and normalised as `jdl.detect` does it,
            and the truths are those of its task. Or (height, width, 1 or 3), for RGB or grey in [0, 1].
        batch_size: the number of images in a batch, over all shards.
        augmentation: how the images are varied; by default not at all. A function of your own takes an `Example`,
            whose image and masks are arrays, and a NumPy generator, and returns another. It runs in several threads.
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
    spec = input_spec("data.batches", input_shape, letterbox=letterbox, pad_value=pad_value)
    if len(spec.input_shape) != 3 or spec.input_shape[2] not in (1, 3):
        raise ShapeError(f"data.batches: input_shape must be (height, width, 1 or 3), not {spec.input_shape}")
    checks.per_axis("data.batches", "input_shape", tuple(spec.input_shape[:2]), 2)
    check_spec("data.batches", spec)
    if not 0 <= shard[0] < shard[1] or checks.positive("data.batches", "batch_size", batch_size) % shard[1]:
        raise JdlError(f"data.batches: a batch of {batch_size} has no equal shard {shard[0]} of {shard[1]}")
    if isinstance(spec, DetectorSpec):
        task = task_of(dataset, spec.task)
        dataset = dataclasses.replace(dataset, stretch_contrast=True) if spec.stretch_contrast else dataset
    else:
        task = task_of(dataset, dataset.task)
        spec = dataclasses.replace(spec, align_corners=False)
    own, change = (augmentation, Augmentation()) if callable(augmentation) else (None, augmentation or Augmentation())
    if (change.flip or change.flip_vertical) and not task.can_mirror():
        raise DataError(
            f"{dataset.source}: does not say which keypoints a mirror swaps. Give its data.yaml a flip_idx, or its "
            "Skeleton a flip, or do not flip"
        )
    capacity = None if dataset.is_lazy or own else max(1, *(len(example.labels) for example in dataset.examples))
    if capacity and (change.mosaic or change.mixup):
        capacity = max(2 * capacity, min(4 * capacity, 32))
    plain = dataclasses.replace(spec, bgr=False, mean=0.0, std=1.0)
    sampler = Sampler(change, plain, task, capacity or math.inf)
    cache = ImageCache(dataset, spec, is_cropped=(change.jitter, change.resize) != (0, 1))
    share = batch_size // shard[1]

    @functools.lru_cache(4)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, 0, epoch]).permutation(len(dataset))

    def rows() -> Iterator[tuple[np.ndarray, int, int]]:
        for first in itertools.count(start * batch_size + shard[0] * share, batch_size):
            images = np.empty((share, *spec.input_shape), np.float32)
            yield from ((images, row, first + row) for row in range(share))

    def fill(job: tuple[np.ndarray, int, int]) -> tuple[np.ndarray, list[np.ndarray]]:
        images, row, position = job
        random = np.random.default_rng([seed, 1, position])
        epoch, place = divmod(position, len(dataset))
        index = int(order(epoch)[place])
        source = decoded(_varied(own, dataset, index, random), dataset, spec) if own else cache[index]
        pixels, objects = sampler(source, lambda: cache[int(random.integers(len(dataset)))], random)
        for channel, plane in enumerate(normalized(pixels, spec).transpose(2, 0, 1)):
            images[row, ..., channel] = plane
        size = spec.input_shape[:2]
        boxes = (objects.boxes / (size[::-1] * 2)).astype(np.float32)
        return images, [boxes, objects.labels, *([task.targets(objects, size)] if task.batch else [])]

    def stream() -> Generator[Any, None, None]:
        room = capacity or _MIN_CAPACITY
        threads = min(max(thread_count() // 2, 1), 16)
        with contextlib.closing(ahead(fill, rows(), threads, depth=2 * share)) as jobs:
            while True:
                images, truths = zip(*(job.result() for job in itertools.islice(jobs, share)), strict=True)
                if (most := max(len(labels) for _, labels, *_ in truths)) > room:
                    room = 1 << (most * 3 // 2).bit_length()  # with room to spare, since a new shape compiles again
                columns = zip(zip(*truths, strict=True), (0, -1, 0), strict=False)
                yield (task.batch or Batch)(images[0], *(_padded(arrays, room, blank) for arrays, blank in columns))

    return stream()


def _padded(arrays: Sequence[np.ndarray], length: int, blank: int) -> np.ndarray:
    result = np.full((len(arrays), length, *arrays[0].shape[1:]), blank, arrays[0].dtype)
    for row, array in zip(result, arrays, strict=True):
        row[: len(array)] = array
    return result


def _varied(function: Augmenter, dataset: Dataset, index: int, random: np.random.Generator) -> Example:
    """The function gets copies, which it may change in place."""
    example = dataset.examples[index]
    pixels = pixels_of(example, dataset).copy()
    masks = None
    if dataset.task == "segment":
        size = pixels.shape[0], pixels.shape[1]
        masks = np.zeros((len(example.labels), *size), bool)
        for layer, shape in zip(masks, objects_of(example, task_of(dataset, "segment"), size).shapes, strict=True):
            bitmap = shape.rendered(size)
            layer[bitmap.window] = bitmap.pixels
    result = function(dataclasses.replace(example, image=pixels, masks=masks, ignored_shapes=None, areas=None), random)
    if not isinstance(result, Example):
        raise JdlError(f"data.batches: augmentation must return a jdl.data.Example, not a {type(result).__name__}")
    check_example(result, dataset)
    return result
