"""Reads a dump's arrays as NHWC."""

import math

import numpy as np

from jdl._base import checks
from jdl._base.errors import DataError, JdlError
from jdl.comparison._dump import Dump

LAYOUTS = ("NHWC", "NCHW")


def axes_of(layout: str) -> list[int]:
    return ["NHWC".index(letter) for letter in layout]


def _in_layout(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in axes_of(layout))


def read_as(array: np.ndarray, shape: tuple[int, ...], layout: str) -> np.ndarray:
    """The array's numbers, taken to be in `layout` whatever its own shape."""
    return array.reshape(_in_layout(shape, layout)).transpose(np.argsort(axes_of(layout)))


def arranged(array: np.ndarray, shape: tuple[int, ...], layout: str) -> np.ndarray | None:
    """The array in the NHWC `shape`; None if it has another. `layout` decides where its own shape does not."""
    if array.size != math.prod(shape):
        return None
    if len(shape) != 4:  # no map, so it has no layout
        return array.reshape(shape) if array.ndim == 1 or array.shape in (shape, shape[1:]) else None
    for each in (layout, *LAYOUTS):
        if array.shape in (_in_layout(shape, each), _in_layout(shape, each)[1:]):
            return read_as(array, shape, each)
    return read_as(array, shape, layout) if array.ndim <= 2 else None


def input_shapes(dump: Dump, x: np.ndarray, own: tuple[int, ...] | None) -> dict[str, tuple[int, ...]]:
    """The NHWC shape of the input in each layout that it may have, the likelier first. `own` is the model's."""
    name = dump.input.name
    channels = own[2] if own else dump.channels
    if x.ndim in (3, 4):
        lengths = (1, *x.shape)[-4:]
        shapes = {each: tuple(lengths[each.index(letter)] for letter in "NHWC") for each in LAYOUTS}
        shapes = {layout: shape for layout, shape in shapes.items() if channels in (shape[3], None)}
        if not shapes:
            raise DataError(f"{name}: its shape {list(x.shape)} is neither NHWC nor NCHW with {channels} channels")
    elif channels is None or (size := dump.size or own) is None:
        raise DataError(f"{name}: has no shape, and the model does not give one; save it as .npy")
    else:
        height, width = size[:2]
        batch, extra = divmod(x.size, height * width * channels)
        if extra:
            raise DataError(
                f"{name}: has {x.size:,} values, and an image of {height}x{width}x{channels} has "
                f"{height * width * channels:,}. Give the cfg the height and width that the dump was made with"
            )
        shapes = dict.fromkeys(LAYOUTS[::-1], (batch, height, width, channels))
    try:
        for shape in shapes.values():
            checks.image_shape("the input", shape[1:])
    except JdlError as error:
        raise DataError(f"{name}: {error}") from None
    return shapes
