"""Runs a detector over a stream of images, and reads the next ones meanwhile."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jdl._base.ahead import ahead
from jdl._base.detector import DetectorSpec
from jdl._base.errors import DataError
from jdl._images.inputs import network_input
from jdl._images.resizing import to_image_fractions
from jdl.inference._candidates import Candidates, NotFiniteError
from jdl_kernels import cpu

Item = TypeVar("Item")

_MAX_READERS = 8  # Each holds a whole image.


class CompiledDetector(NamedTuple):
    """A network with its decoding, at one input size."""

    network: Callable[[np.ndarray], Any]
    # Each takes the network's outputs, and gives for each image boxes, scores, and an upper bound on the skipped boxes'
    # scores, which is NaN if the network gave NaN. The last decoder skips none.
    decoders: Sequence[Callable[[Any], Any]]
    spec: DetectorSpec
    names: Sequence[str] | None
    classes: int
    batch_size: int = 1

    def run(self, x: np.ndarray, floor: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the result of the first decoder that leaves out no score above `floor`."""
        outputs = self.network(x)
        for decode in self.decoders:
            boxes, scores, rest = map(np.asarray, decode(outputs))
            if not (rest > floor).any():
                break
        return boxes, scores, rest


class Scanned(NamedTuple):
    pixels: np.ndarray
    found: Candidates


def scan(
    detector: CompiledDetector, items: Iterable[Item], read: Callable[[Item], np.ndarray], floor: float
) -> Iterator[Scanned | DataError]:
    """Yields each item's pixels and its candidates above `floor`, or else the error from reading it.

    `read` runs in other threads. The network runs in the caller's, and so under the caller's JAX settings.
    """

    def prepare(item: Item, threads: int = 1) -> tuple[np.ndarray, np.ndarray] | DataError:
        try:
            pixels = read(item)
        except DataError as error:
            return error
        return pixels, network_input(pixels, detector.spec, threads)

    if isinstance(items, Sized) and len(items) == 1:
        yield from _run(detector, [prepare(item, cpu.thread_count()) for item in items], 1, floor)
        return
    readers = min(cpu.thread_count() // 2 + 1, _MAX_READERS)
    with contextlib.closing(ahead(prepare, items, readers, depth=detector.batch_size)) as futures:
        while batch := list(itertools.islice(futures, detector.batch_size)):
            ready = list(itertools.takewhile(lambda future: future.exception() is None, batch))
            yield from _run(detector, [future.result() for future in ready], detector.batch_size, floor)
            for failed in batch[len(ready) :]:
                failed.result()


def or_raise(result: Item | DataError) -> Item:
    if isinstance(result, DataError):
        raise result
    return result


def _run(
    detector: CompiledDetector, batch: Sequence[tuple[np.ndarray, np.ndarray] | DataError], size: int, floor: float
) -> Iterator[Scanned | DataError]:
    spec = detector.spec
    results: Iterator[tuple[np.ndarray, ...]] = iter(())
    if inputs := [each[1] for each in batch if not isinstance(each, DataError)]:
        # A short batch is filled up, so that it compiles nothing.
        x = inputs[0][None] if size == 1 else np.stack(inputs + inputs[-1:] * (size - len(inputs)))
        results = zip(*detector.run(x, floor), strict=True)
    for each in batch:
        if isinstance(each, DataError):
            yield each
            continue
        boxes, scores, rest = next(results)
        if np.isnan(rest):
            raise NotFiniteError
        found = Candidates.above(floor, boxes, scores, spec, detector.names)
        boxes = to_image_fractions(found.boxes, each[0].shape[:2], spec.input_shape[:2], spec.letterbox)
        yield Scanned(each[0], found._replace(boxes=boxes))
