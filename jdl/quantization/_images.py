"""Turns whatever images the user has into a model's inputs."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import jax
import numpy as np
from PIL import Image

from jdl._base.detector import ModelInfo
from jdl._base.errors import DataError, JdlError, ShapeError
from jdl._base.files import PathLike
from jdl._images.inputs import network_input, preprocess
from jdl._images.reading import SUFFIXES, ImageLike, read_pixels, snapshot
from jdl.data import Dataset

Images = ImageLike | Iterable[ImageLike] | Dataset

_ONE_IMAGE = (Image.Image, bytes, bytearray, memoryview, io.IOBase)


def chosen_images(images: Images, count: int, stretch_contrast: bool) -> tuple[list[ImageLike], int]:
    """Returns at most `count` images at even intervals, and the number of all. Few more are ever held in memory."""
    if isinstance(images, Dataset):
        return [images.examples[at].image for at in _spread(len(images), count)], len(images)
    is_stream = not isinstance(images, Sequence | os.PathLike | np.ndarray)
    kept: list[ImageLike] = []
    step, total = 1, 0
    for image in _single_images(images):
        if not is_stream:
            kept.append(image)
        elif total % step == 0:  # A camera may write each frame to the same array, PIL image or file.
            kept.append(read_pixels(image, stretch_contrast) if isinstance(image, Image.Image) else snapshot(image))
            if len(kept) > 2 * count:
                kept, step = kept[::2], 2 * step
        total += 1
    if not total:
        raise DataError("quantize: there are no images to calibrate on")
    return [kept[at] for at in _spread(len(kept), count)], total


def _spread(total: int, count: int) -> Sequence[int]:
    return [index * total // count for index in range(count)] if total > count else range(total)


def _single_images(images: Images) -> Iterator[ImageLike]:
    if isinstance(images, Dataset):
        yield from (example.image for example in images.examples)
    elif isinstance(images, str | os.PathLike):
        yield from _in_folder(images) if Path(images).is_dir() else [images]
    elif isinstance(images, _ONE_IMAGE) or getattr(images, "ndim", None) in (2, 3):
        yield cast(ImageLike, images)
    elif isinstance(images, Iterable):
        for each in images:
            yield from _single_images(each)
    else:
        raise JdlError(f"quantize: images must be paths, arrays, a folder or a Dataset, not {type(images).__name__}")


def _in_folder(folder: PathLike) -> list[Path]:
    paths = (path for path in Path(folder).rglob("*") if path.suffix.lower() in SUFFIXES)
    shown = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    if not shown:
        raise DataError(f"{folder}: holds no images")
    return sorted(shown)


def inputs_of(
    info: ModelInfo, images: Sequence[ImageLike], stretch_contrast: bool
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns the model's input for each image, and for its mirror image."""
    pairs = [_both_inputs(info, image, stretch_contrast) for image in images]
    plain, mirrored = ([np.ascontiguousarray(pair[side], np.float32) for pair in pairs] for side in (0, 1))
    if len(shapes := {x.shape for x in plain}) > 1:
        raise ShapeError(
            f"quantize: the model has no detector_spec to resize them by, so the images must have one shape, "
            f"not {' and '.join(map(str, sorted(shapes)[:2]))}"
        )
    if not all(np.isfinite(x).all() for x in plain):
        raise DataError("quantize: an image holds NaN or infinity")
    return plain, mirrored


def _both_inputs(info: ModelInfo, image: ImageLike, stretch_contrast: bool) -> list[np.ndarray]:
    spec = info.spec
    if spec is None and isinstance(image, np.ndarray | jax.Array) and image.dtype.kind == "f" and image.ndim == 3:
        return [np.asarray(image), np.asarray(image)[:, ::-1]]
    if spec is None and (reason := info.why_no_detector):
        raise JdlError(f"{reason}. Or give jdl.quantize float arrays [H, W, C] that are the model's inputs already")
    pixels = read_pixels(image, stretch_contrast)
    sides = pixels, np.ascontiguousarray(pixels[:, ::-1])
    if spec is None:
        shape = info.input_shape or (*pixels.shape[:2], 3 if pixels.shape[2] > 2 else 1)
        return [preprocess(each, shape) for each in sides]
    return [network_input(each, spec) for each in sides]
