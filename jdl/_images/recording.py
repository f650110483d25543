"""Writes a copy of a video, of the same size and length, through OpenCV."""

import contextlib
import io
import itertools
import math
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from jdl._base.errors import JdlError
from jdl._base.files import replacing
from jdl._images.video import Video, opencv

_MAX_TICKS = 65535  # in a second of MPEG-4, where a rate is a number of ticks over a power of ten
_MAX_REPEATS = 100  # of the average frame


@contextlib.contextmanager
def recording(path: Path, original: Video, mark: bytes) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yields a function that takes each image and its time. The file, an MP4 with no sound, appears once it is whole.

    OpenCV writes at a constant rate. So where the original's varies, a frame is repeated for as long as it is shown.
    """
    cv2 = opencv()
    times = np.array(original.times())
    is_constant = bool((abs(times - times[:1] - np.arange(len(times)) / original.rate) < 1 / original.rate).all())
    rate = _writable(original.rate if is_constant else _finest_rate(times) or original.rate)
    writer = cv2.VideoWriter()
    count = 0
    start = 0.0
    shown = np.empty(0)

    def write(image: Image.Image, seconds: float) -> None:
        nonlocal count, start, shown
        # OpenCV would crop an odd size, so such frames are given to it as finished JPEGs.
        is_odd = image.width % 2 or image.height % 2
        if not count:
            start = seconds
            codec, settings = ("MJPG", [cv2.VIDEOWRITER_PROP_RAW_VIDEO, 1]) if is_odd else ("mp4v", [])
            if not writer.open(
                str(partial), cv2.CAP_FFMPEG, cv2.VideoWriter_fourcc(*codec), rate, image.size, settings
            ):
                raise JdlError(f"{path}: OpenCV cannot write {image.width}x{image.height} at {rate:g} frames a second")
            writer.set(cv2.VIDEOWRITER_PROP_KEY_FLAG, 1)
        repeats = 0 if is_constant else round((seconds - start) * rate) - count
        frame = _as_jpeg(image) if is_odd else cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR)
        for each in itertools.chain(itertools.repeat(shown, repeats), [frame]):
            writer.write(each)
            count += 1
        shown = frame

    with replacing(path) as partial:
        try:
            yield write
        finally:
            writer.release()
        # OpenCV does not report a failed write.
        if cv2.VideoCapture(str(partial), cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT) != count:
            raise JdlError(f"{path}: cannot be written; is the disk full?")
        with partial.open("ab") as file:
            file.write(struct.pack(">I4s", 8 + len(mark), b"free") + mark)  # a box that players skip


def _finest_rate(times: np.ndarray) -> float | None:
    """A rate at which nearly every frame has a place of its own. The others are shown a little late."""
    gaps = np.diff(np.unique(times))
    return min(1 / np.quantile(gaps, 0.02, method="lower"), _MAX_REPEATS / gaps.mean()) if len(gaps) else None


def _writable(rate: float) -> float:
    rate = min(max(rate, 0.01), _MAX_TICKS)
    return round(rate, min(3, math.floor(math.log10(_MAX_TICKS / rate))))


def _as_jpeg(image: Image.Image) -> np.ndarray:
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return np.frombuffer(file.getvalue(), np.uint8)[None]
