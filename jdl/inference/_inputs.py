"""Turns an image's pixels into a detector's input."""

import numpy as np

from jdl._base.ahead import in_parts
from jdl._base.detector import DetectorSpec, normalized
from jdl._images.resizing import check_resize, placement, preprocess, taps
from jdl_kernels import cpu

_MIN_PIXELS = 1 << 17  # that pay for waking a thread


def network_input(pixels: np.ndarray, spec: DetectorSpec, threads: int = 1) -> np.ndarray:
    """Resizes and normalises an image's `pixels` as the detector's `spec` says."""
    shape = spec.input_shape
    check_resize(shape, spec.pad_value, spec.align_corners, spec.cubic)
    if pixels.dtype == np.uint8 and pixels.shape[2] >= shape[2] == 3 and not cpu.unavailable():
        return _in_one_pass(pixels, spec, threads)
    x = preprocess(
        pixels,
        shape,
        letterbox=spec.letterbox,
        pad_value=spec.pad_value,
        align_corners=spec.align_corners,
        cubic=spec.cubic,
    )
    return normalized(x, spec)


def _in_one_pass(pixels: np.ndarray, spec: DetectorSpec, threads: int) -> np.ndarray:
    """Gives the same bits as NumPy does, for colour bytes."""
    top, left, height, width = placement(pixels.shape[:2], spec.input_shape[:2], spec.letterbox)
    x = cpu.aligned_empty(spec.input_shape)
    if (height, width) != x.shape[:2]:
        row = normalized(np.full(x.shape[1:], spec.pad_value, np.float32), spec)
        x[:top] = x[top + height :] = row
        x[:, :left] = row[:left]
        x[:, left + width :] = row[left + width :]
    rows = taps(pixels.shape[0], height, spec.align_corners, spec.cubic)
    columns = taps(pixels.shape[1], width, spec.align_corners, spec.cubic)
    mean, std = (np.full(3, each).tolist() for each in (spec.mean, spec.std))
    write = cpu.resizer(pixels, rows, columns, x[top : top + height, left : left + width], spec.bgr, mean, std)
    parts = max(1, min(threads, height * width // _MIN_PIXELS))
    in_parts(write, [height * part // parts for part in range(parts + 1)])
    return x
