"""The kernels before and after a network. They take NumPy arrays, so that a new size compiles nothing."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from jdl_kernels.cpu.library import library

# For each output, two inputs and the share of the second; or, for a cubic resize, four inputs and their weights.
Taps = tuple[np.ndarray, np.ndarray]

_Index = ctypes.c_int64
_Pointer = ctypes.c_void_p


class _Taps(ctypes.Structure):
    _fields_ = (("count", _Index), ("inputs", _Pointer), ("weights", _Pointer))


class _Resize(ctypes.Structure):
    _fields_ = (
        ("pixels", _Pointer),
        *((name, _Index) for name in ("row_step", "width", "pixel_step", "cubic")),
        ("rows", _Taps),
        ("columns", _Taps),
        ("out", _Pointer),
        ("out_row_step", _Index),
        ("reversed", _Index),
        ("mean", ctypes.c_float * 3),
        ("deviation", ctypes.c_float * 3),
    )


def resizer(
    pixels: np.ndarray,
    rows: Taps,
    columns: Taps,
    out: np.ndarray,
    reverse: bool,
    mean: Sequence[float],
    deviation: Sequence[float],
) -> Callable[[int, int], None]:
    """Returns a function that writes the rows [first, end) of (resized(pixels) / 255 - mean) / deviation to `out`.

    `pixels` is uint8 [H, W, 3 or 4]. `out` is float32 [height, width, 3], and may be a slice.
    With `reverse`, `out` is blue, green and red, and so are `mean` and `deviation`.
    """
    if pixels.strides[1:] not in ((3, 1), (4, 1)):
        pixels = np.ascontiguousarray(pixels)
    tables = [(np.ascontiguousarray(at, np.int64), np.ascontiguousarray(by, np.float32)) for at, by in (rows, columns)]
    cubic = rows[0].shape[1] == 4
    fits = pixels.dtype == np.uint8 and pixels.shape[2] in (3, 4) and out.dtype == np.float32 and out.shape[2] == 3
    for axis, (inputs, weights) in enumerate(tables):
        fits &= (inputs.shape, weights.shape) == (
            (out.shape[axis], 4 if cubic else 2),
            (out.shape[axis], 4 if cubic else 1),
        )
        fits &= bool(inputs.min() >= 0 and inputs.max() < pixels.shape[axis])
    if not fits or out.strides[1:] != (12, 4):
        raise ValueError(f"cannot resize {pixels.dtype}{pixels.shape} to {out.dtype}{out.shape} with these tables")
    taps = (_Taps(len(table[0]), *(each.ctypes.data for each in table)) for table in tables)
    source = pixels.ctypes.data, pixels.strides[0], pixels.shape[1], pixels.strides[1], cubic
    job = _Resize(*source, *taps, out.ctypes.data, out.strides[0] // 4, reverse, (*mean,), (*deviation,))
    job.arrays = pixels, tables, out  # They must live as long as the pointers to them.

    def write(first: int, end: int) -> None:
        if library().functions.jdl_resize(ctypes.byref(job), _Index(max(first, 0)), _Index(min(end, len(out)))):
            raise MemoryError("could not resize an image")

    return write


def suppress(
    boxes: np.ndarray, index: np.ndarray, group: np.ndarray, threshold: float, exponent: float | None
) -> np.ndarray:
    """Says which candidates NMS keeps. Each is an `index` into boxes [K, 4] and a `group`, and they come best first."""
    if len(index) and not (index.min() >= 0 and index.max() < len(boxes) and group.min() >= 0):
        raise ValueError("a candidate's box or group is out of range")
    order = np.argsort(group, kind="stable")
    arrays = np.ascontiguousarray(boxes, np.float32), index[order].astype(np.int64), group[order].astype(np.int64)
    kept = np.empty(len(order), bool)
    pointers = (_Pointer(array.ctypes.data) for array in (*arrays, kept))
    rule = ctypes.c_float(threshold), ctypes.c_float(np.nan if exponent is None else exponent)
    if library().functions.jdl_suppress(*pointers, _Index(arrays[0].size // 4), _Index(len(order)), *rule):
        raise MemoryError("there is not enough memory for NMS")
    kept[order] = kept.copy()
    return kept
