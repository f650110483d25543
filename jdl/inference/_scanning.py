"""Runs a detector over a stream of images, and reads the next ones meanwhile."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jdl._base.ahead import ahead
from jdl._base.detector import DetectorSpec
from jdl._base.errors import DataError, JdlError, NotFiniteError
from jdl._images.inputs import check_spec, rendered
from jdl._images.resizing import Framing, Size
from jdl.inference._candidates import Candidates
from jdl_kernels import cpu

Item = TypeVar("Item")

_MAX_READERS = 8  # Each holds a whole image.
_ROUNDING = 0.02  # by which a quantised score may pass 0 or 1


class CompiledDetector(NamedTuple):
    """A network with its decoding, at one input size."""

    network: Callable[[np.ndarray], Any]
    # Each takes the network's outputs, and gives for each image boxes, scores, an upper bound on the skipped boxes'
    # scores, and the task's arrays. The last decoder skips none. The bound is NaN if a skipped score is.
    decoders: Sequence[Callable[[Any], Any]]
    spec: DetectorSpec
    names: Sequence[str] | None
    classes: int
    batch_size: int = 1
    resized: Callable[[Size], "CompiledDetector"] | None = None  # if each image is padded only as far as it needs

    def run(self, x: np.ndarray, floor: float) -> list[np.ndarray]:
        """Returns the result of the first decoder that leaves out no score above `floor`."""
        outputs = self.network(x)
        for decode in self.decoders:
            results = list(map(np.asarray, decode(outputs)))
            if not (results[2] > floor).any():
                break
        return results


class _Prepared(NamedTuple):
    pixels: np.ndarray
    view: Framing
    x: np.ndarray


class Scanned(NamedTuple):
    pixels: np.ndarray
    found: Candidates


def scan(
    detector: CompiledDetector, items: Iterable[Item], read: Callable[[Item], np.ndarray], floor: float
) -> Iterator[Scanned | DataError]:
    """Yields each item's pixels and its candidates above `floor`, or else the error from reading it.

    `read` runs in other threads. The network runs in the caller's, and so under the caller's JAX settings.
    """
    spec = detector.spec
    check_spec("detect", spec)

    def prepare(item: Item, threads: int = 1) -> _Prepared | DataError:
        try:
            pixels = read(item)
        except DataError as error:
            return error
        view = Framing.of(pixels.shape, spec.input_shape, spec.letterbox, detector.resized and spec.pad_to_multiple)
        return _Prepared(pixels, view, rendered(pixels, view, spec, threads))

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
    detector: CompiledDetector, batch: Sequence[_Prepared | DataError], size: int, floor: float
) -> Iterator[Scanned | DataError]:
    results: dict[int, Any] = {}
    ready = {at: each for at, each in enumerate(batch) if isinstance(each, _Prepared)}
    for canvas in {each.view.canvas for each in ready.values()}:
        inputs = {at: each.x for at, each in ready.items() if each.view.canvas == canvas}
        xs = list(inputs.values())
        x = xs[0][None] if size == 1 else np.stack(xs + xs[-1:] * (size - len(xs)))  # A full batch compiles nothing.
        fitting = detector.resized(canvas) if detector.resized and canvas != detector.spec.input_shape[:2] else detector
        results |= zip(inputs, zip(*fitting.run(x, floor), strict=True), strict=False)
    for at, each in enumerate(batch):
        if isinstance(each, DataError):
            yield each
            continue
        boxes, scores, rest, *extras = results[at]
        extremes = np.array([scores.min(initial=0.5), scores.max(initial=0.5)])
        if np.isnan(rest) or not np.isfinite(extremes).all():
            raise NotFiniteError
        if abs(extremes - 0.5).max() > 0.5 + _ROUNDING:
            raise JdlError(
                f"detect: scores must be from 0 to 1, but the decoder gave {scores.min():.3g} to {scores.max():.3g}. "
                "It may lack a sigmoid, or read other values as classes"
            )
        yield Scanned(each.pixels, Candidates.above(floor, (boxes, scores, *extras), detector.spec, each.view))
