"""Turns whatever images the user has into a model's inputs."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from jdl._base.detector import ModelInfo
from jdl._base.errors import DataError, JdlError, ShapeError
from jdl._base.files import PathLike
from jdl._images.inputs import network_input, preprocess
from jdl._images.reading import SUFFIXES, ImageLike, read_pixels
from jdl.data import Dataset

Images = ImageLike | Iterable[ImageLike] | Dataset


def listed(images: Images) -> list[ImageLike]:
    """Returns the single images, none of which has been read yet."""
    if isinstance(images, Dataset):
        return [example.image for example in images.examples]
    if isinstance(images, str | os.PathLike):
        return _in_folder(images) if Path(images).is_dir() else [images]
    if isinstance(images, Image.Image) or getattr(images, "ndim", None) in (2, 3):
        return [images]
    if not isinstance(images, Iterable):
        raise JdlError(f"quantize: images must be paths, arrays, a folder or a Dataset, not {type(images).__name__}")
    # A camera may write each frame to the same array.
    each_once = images if isinstance(images, Sequence) else map(_copied, images)
    if not (found := [image for each in each_once for image in listed(each)]):
        raise DataError("quantize: there are no images to calibrate on")
    return found


def _copied(image: ImageLike) -> ImageLike:
    return image.copy() if isinstance(image, np.ndarray) else image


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
    pixels = read_pixels(image, stretch_contrast or bool(spec and spec.stretch_contrast))
    sides = pixels, np.ascontiguousarray(pixels[:, ::-1])
    if spec is None:
        shape = info.input_shape or (*pixels.shape[:2], 3 if pixels.shape[2] > 2 else 1)
        return [preprocess(each, shape) for each in sides]
    return [network_input(each, spec) for each in sides]
