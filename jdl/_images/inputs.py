"""The one way from an image to a model's input."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jdl._base.ahead import in_parts
from jdl._base.detector import DetectorSpec, InputSpec, Letterbox, normalized
from jdl._base.errors import JdlError, ShapeError
from jdl._images.reading import ImageLike, read_pixels, with_channels
from jdl._images.resizing import Framing, averaged, placement, resized, taps
from jdl_kernels import cpu

_MIN_PIXELS = 1 << 17  # that pay for waking a thread


def preprocess(
    image: ImageLike,
    shape: DetectorSpec | Sequence[int],
    *,
    letterbox: Letterbox = False,
    pad_value: float = 0.5,
    align_corners: bool = True,
    cubic: bool = False,
    stretch_contrast: bool = False,
) -> np.ndarray:
    """Turns an image into a network's input, float32 [height, width, channels].

    With a model's `detector_spec`, this is exactly what `jdl.detect` feeds that model. With a shape, it is RGB or grey
    in [0, 1], resized as Darknet does: bilinear with aligned corners and no antialiasing, except that the last row
    never comes out black.

    Args:
        image: a path, a PIL image, or an array [H, W] or [H, W, C] of uint8, uint16 or floats in [0, 1]. EXIF
            rotation is applied, and alpha is dropped.
        shape: a `DetectorSpec`, which settles all the options; or (height, width, channels).
        letterbox: False stretches the image. The others keep its proportions and pad it: True as Darknet does,
            "centred" as Ultralytics does, and "top_left" as YOLOX does.
        pad_value: the letterbox's grey, from 0 to 1.
        align_corners: False lines up the outer edges of the pixels instead of the centres of the corner pixels, as
            OpenCV and PyTorch do.
        cubic: interpolate as OpenCV's INTER_CUBIC does, instead of bilinearly. It needs `align_corners=False`.
        stretch_contrast: spread the values of a 16-bit image, from its lowest to its highest, over [0, 1].

    Example:
        >>> print(jdl.preprocess(np.array([[0, 255]], np.uint8), (1, 3, 1)).ravel())
        [0.  0.5 1. ]
    """
    options = {"letterbox": letterbox, "pad_value": pad_value, "align_corners": align_corners, "cubic": cubic}
    spec = input_spec("preprocess", shape, **options)
    return network_input(read_pixels(image, stretch_contrast or spec.stretch_contrast), spec)


def input_spec(op: str, given: InputSpec | Sequence[int], **options: Any) -> InputSpec:
    """Takes a spec, or a shape and options. An option that contradicts a spec is refused."""
    if isinstance(given, InputSpec):
        defaults = InputSpec(input_shape=given.input_shape)
        for name, value in options.items():
            if value not in (vars(defaults)[name], vars(given)[name]):
                raise JdlError(f"{op}: the spec has {name}={vars(given)[name]!r}; change it with dataclasses.replace")
        return given
    if not isinstance(given, Sequence | np.ndarray):
        raise JdlError(f"{op}: takes a model's detector_spec or (height, width, channels), not {type(given).__name__}")
    return InputSpec(input_shape=tuple(given), **options)  # type: ignore[arg-type]


def check_spec(op: str, spec: InputSpec) -> None:
    shape = spec.input_shape
    if len(shape) != 3 or min(shape) < 1 or shape[2] > 4:
        raise ShapeError(f"{op}: shape must be (height, width, channels) with 1 to 4 channels, not {shape}")
    if not 0 <= spec.pad_value <= 1:
        raise JdlError(f"{op}: pad_value is a fraction from 0 to 1, such as 114 / 255, not {spec.pad_value!r}")
    if spec.cubic and spec.align_corners:
        raise JdlError(f"{op}: cubic follows OpenCV, so it needs align_corners=False")
    placement((1, 1), (1, 1), spec.letterbox)  # checks its name


def network_input(pixels: np.ndarray, spec: InputSpec, threads: int = 1) -> np.ndarray:
    """Resizes, pads and normalises an image's `pixels`."""
    check_spec("preprocess", spec)
    return rendered(pixels, Framing.of(pixels.shape, spec.input_shape, spec.letterbox), spec, threads)


def rendered(
    pixels: np.ndarray, view: Framing, spec: InputSpec, threads: int = 1, fill: np.ndarray | None = None
) -> np.ndarray:
    """Puts the image in its place, which may reach beyond the canvas. The rest is `fill`, or else the spec's grey."""
    pixels = averaged(pixels, view.place[2:]) if spec.area else pixels
    x = cpu.aligned_empty((*view.canvas, spec.input_shape[2]))
    spans, tables = [], []
    for source, side, start, length in zip(pixels.shape, view.canvas, view.place[:2], view.place[2:], strict=False):
        first, end = (min(max(edge, 0), side) for edge in (start, start + length))
        inputs, weights = taps(source, length, spec.align_corners, spec.cubic)
        spans.append(slice(first, end))
        tables.append((inputs[first - start : end - start], weights[first - start : end - start]))
    rows, columns = spans
    inner = x[rows, columns]
    if inner.shape != x.shape:
        row = normalized(np.full(x.shape[1:], spec.pad_value if fill is None else fill, np.float32), spec)
        x[: rows.start] = x[rows.stop :] = row
        x[:, : columns.start] = row[: columns.start]
        x[:, columns.stop :] = row[columns.stop :]
    if not inner.size:
        return x
    if pixels.dtype == np.uint8 and pixels.shape[2] >= x.shape[2] == 3 and not cpu.unavailable():
        # The kernel gives the same bits as NumPy, in one pass.
        mean, std = (np.full(3, each).tolist() for each in (spec.mean, spec.std))
        write = cpu.resizer(pixels, tables[0], tables[1], inner, spec.bgr, mean, std)
        parts = max(1, min(threads, inner.size // 3 // _MIN_PIXELS))
        in_parts(write, [len(inner) * part // parts for part in range(parts + 1)])
    else:
        inner[...] = normalized(with_channels(resized(pixels, *tables), x.shape[2]), spec)
    return x
