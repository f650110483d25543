"""Turns images into their detections."""

import collections
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.errors import DataError
from jdl._images.reading import ImageLike, read_pixels, snapshot
from jdl._images.video import is_video, read_video
from jdl.inference._compiling import compiled_detector
from jdl.inference._detections import Detections, remember_image
from jdl.inference._finding import Search, find
from jdl.inference._predictor import Predictor
from jdl.inference._scanning import or_raise


def detect(
    predictor: Predictor,
    image: ImageLike | Iterable[ImageLike],
    *,
    score_threshold: float | Mapping[Any, float] | None = None,
    iou_threshold: float | None = None,
    stretch_contrast: bool = False,
    size: Size | None = None,
    classes: Sequence[int | str] | None = None,
    class_agnostic: bool | None = None,
    tile: Size | None = None,
    tile_overlap: float = 0.2,
    best_class: bool | None = None,
    bgr: bool = False,
) -> Any:
    """Finds the objects in an image: resizes it, runs the network, decodes, and applies per-class NMS.

    Every box and class with a score above `score_threshold` takes part; there is no other floor and no cap. Of several
    images, the next ones are read while the network runs, and an accelerator takes them in batches.

    Args:
        predictor: a detector that `jdl.for_inference` has compiled.
        image: a path, a file's bytes, a PIL image, or an RGB or grey array [H, W, C] or [H, W] of uint8, uint16 or
            floats in [0, 1]. Or several: a list or a tuple of those, an array [N, H, W, C], an iterator, or the path
            of a video. OpenCV's frames need `bgr=True`.
        score_threshold: keep only the boxes with a higher score than this, from 0 to 1. By default it is the model's
            own, or else 0.25. A mapping gives one for each of some classes, by name or number.
        iou_threshold: drop a box that overlaps a better one of its class by more than this, from 0 to 1. By default it
            is the model's own, or else 0.45, and a detector that needs no NMS uses it only with `class_agnostic` or
            `tile`.
        stretch_contrast: spread the values of a 16-bit image, from its lowest to its highest, over [0, 1].
            A model that was trained so does it unasked.
        size: the network's input, as one integer or (height, width); by default the model's own.
        classes: the names or numbers of the only classes to look for.
        class_agnostic: let a box suppress those of other classes too, so that each object gets one label. By
            default it is as in the model's own NMS.
        tile: also search overlapping tiles of this size in the image's pixels, as one integer or (height, width). That
            finds objects which would be too small once the whole image is resized.
        tile_overlap: the least part of a side that neighbouring tiles share, from 0 to 0.9. It should be more than the
            small objects take up.
        best_class: give each box only its best class, or else every class above the threshold. By default it is as in
            the model's original.
        bgr: the arrays hold blue, green and red, as OpenCV's do. Read as RGB, they lose most of their objects.

    Returns:
        `Detections` for one image. For several, a list of them; or an iterator, if `image` is an iterator or a video.

    Example:
        >>> predictor = jdl.for_inference(jdl.load("demo"))
        >>> found = jdl.detect(predictor, jdl.demo.scene(3).image)
        >>> sorted(found.names[each] for each in found.class_id)
        ['square', 'triangle', 'triangle']
        >>> [len(each) for each in jdl.detect(predictor, [jdl.demo.scene(3).image] * 2, classes=["triangle"])]
        [2, 2]
    """
    sides = None if tile is None else checks.per_axis("detect", "tile", tile, 2)
    usual, own = (None, score_threshold) if isinstance(score_threshold, Mapping) else (score_threshold, {})
    search = Search(usual, iou_threshold, classes, class_agnostic, sides, tile_overlap, own, best_class)
    detector = compiled_detector(predictor, size)
    stretch_contrast = stretch_contrast or detector.spec.stretch_contrast
    if isinstance(image, str | os.PathLike) and is_video(os.fspath(image)) and not bgr:
        image = read_video(image)
    is_stream = isinstance(image, Iterator) and not isinstance(image, io.IOBase)
    is_one = not (is_stream or isinstance(image, list | tuple) or getattr(image, "ndim", None) == 4)
    originals = collections.deque[Any]()  # of the images that are under way

    def taken(each: ImageLike) -> ImageLike | DataError:
        """Images are read later, in other threads. By then a PIL image's file may be closed, or a frame replaced."""
        later: ImageLike | DataError
        each = _from_bgr(each) if bgr else each
        try:
            if isinstance(each, Image.Image):
                later = read_pixels(each, stretch_contrast)
            else:
                later = snapshot(each) if is_stream else each
        except DataError as error:
            later = error
        originals.append(later if is_stream and not isinstance(each, str | os.PathLike) else each)
        return later

    def finish(result: tuple[np.ndarray, Detections] | DataError) -> Detections:
        original = originals.popleft()
        pixels, found = or_raise(result)
        remember_image(found, pixels if stretch_contrast else original)
        return found

    images: Any = [image] if is_one else image
    # `scan` gives a list of one image all the cores.
    items = [taken(images[0])] if not is_stream and len(images) == 1 else map(taken, images)
    results = map(finish, find(detector, items, lambda each: read_pixels(or_raise(each), stretch_contrast), search))
    return results if is_stream else next(results) if is_one else list(results)


def _from_bgr(image: ImageLike) -> np.ndarray:
    if isinstance(image, Image.Image) or (pixels := np.asarray(image)).ndim < 2:
        raise DataError(f"detect: bgr=True is for arrays; a {type(image).__name__} says itself what its colours are")
    return pixels if pixels.ndim == 2 or pixels.shape[2] < 3 else pixels[..., 2::-1]
