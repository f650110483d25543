"""Turns images into their detections."""

import functools
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.errors import DataError
from jdl._images.reading import ImageLike, read_pixels
from jdl.inference._compiling import compiled_detector
from jdl.inference._detections import Detections, remember_image
from jdl.inference._finding import Search, find
from jdl.inference._predictor import Predictor
from jdl.inference._scanning import or_raise
from jdl_kernels import cpu


def detect(
    predictor: Predictor,
    image: ImageLike | Iterable[ImageLike],
    *,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.45,
    stretch_contrast: bool = False,
    size: Size | None = None,
    classes: Sequence[int | str] | None = None,
    class_agnostic: bool = False,
    tile: Size | None = None,
    tile_overlap: float = 0.2,
) -> Any:
    """Finds the objects in an image: resizes it, runs the network, decodes, and applies per-class NMS.

    Every box and class with a score above `score_threshold` takes part; there is no other floor and no cap. Of several
    images, the next ones are read while the network runs, and an accelerator takes them in batches.

    Args:
        predictor: a detector that `jdl.for_inference` has compiled.
        image: a path, a PIL image, or an array [H, W] or [H, W, C] of uint8, uint16 or floats in [0, 1]. Or several:
            a list or a tuple of those, an array [N, H, W, C], or an iterator, such as a video's frames.
        score_threshold: keep only the boxes with a higher score than this, from 0 to 1.
        iou_threshold: drop a box that overlaps a better one of its class by more than this, from 0 to 1. A detector
            that needs no NMS uses it only with `class_agnostic` or `tile`.
        stretch_contrast: spread the values of a 16-bit image, from its lowest to its highest, over [0, 1].
        size: the network's input, as one integer or (height, width); by default the model's own.
        classes: the names or numbers of the only classes to look for.
        class_agnostic: let a box suppress those of other classes too, so that each object gets one label.
        tile: also search overlapping tiles of this size in the image's pixels, as one integer or (height, width). That
            finds objects which would be too small once the whole image is resized.
        tile_overlap: the least part of a side that neighbouring tiles share, from 0 to 0.9. It should be more than the
            small objects take up.

    Returns:
        `Detections` for one image. For several, a list of them; or an iterator, if `image` is an iterator.

    Example:
        >>> predictor = jdl.for_inference(jdl.pretrained("demo"))
        >>> found = jdl.detect(predictor, jdl.demo.scene(3).image)
        >>> sorted(found.names[each] for each in found.class_id)
        ['square', 'triangle', 'triangle']
        >>> [len(each) for each in jdl.detect(predictor, [jdl.demo.scene(3).image] * 2, classes=["triangle"])]
        [2, 2]
    """
    sides = None if tile is None else checks.per_axis("detect", "tile", tile, 2)
    search = Search(score_threshold, iou_threshold, classes, class_agnostic, sides, tile_overlap)
    detector = compiled_detector(predictor, size)
    is_stream = isinstance(image, Iterator) and not isinstance(image, io.IOBase)
    is_one = not (is_stream or isinstance(image, list | tuple) or getattr(image, "ndim", None) == 4)
    threads = cpu.thread_count() if is_one else 1  # Several images keep the cores busy as it is.
    read = functools.partial(read_pixels, stretch_contrast=stretch_contrast, threads=threads)

    def decoded(each: ImageLike) -> ImageLike | DataError:
        """A PIL image reads its file when it is first used, which is not safe in other threads or after its turn."""
        try:
            return read(each) if isinstance(each, Image.Image) else each
        except DataError as error:
            return error

    def finish(result: tuple[np.ndarray, Detections] | DataError, original: ImageLike) -> Detections:
        pixels, found = or_raise(result)
        remember_image(found, pixels if stretch_contrast else original)
        return found

    def results(items: Iterable[ImageLike | DataError], originals: Iterable[ImageLike]) -> Iterator[Detections]:
        return map(finish, find(detector, items, lambda each: read(or_raise(each)), search), originals)

    images: Any = image
    if is_one:
        return next(results([image], [image]))
    if not is_stream:
        return [*results(map(decoded, images) if len(images) > 1 else images, images)]
    # The images are read ahead, and a camera may write each frame to the same array.
    frames, failure = _until_failure(
        decoded(np.copy(each) if isinstance(each, np.ndarray) else each) for each in images
    )
    return itertools.chain(results(*itertools.tee(frames)), failure)


def _until_failure(items: Iterator[Any]) -> tuple[Iterator[Any], Iterator[Any]]:
    """Returns the items before the first error, and an empty iterator that raises it, to follow their results."""
    errors = []

    def before() -> Iterator[Any]:
        try:
            yield from items
        except Exception as error:
            errors.append(error)

    def after() -> Iterator[Any]:
        if errors:
            raise errors[0]
        yield from ()

    return before(), after()
