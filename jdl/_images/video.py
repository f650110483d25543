"""Reads and writes videos one frame at a time, through OpenCV."""

import contextlib
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jdl._base.errors import DataError, JdlError, warn
from jdl._base.extras import require
from jdl._base.files import reading, replacing

SUFFIXES = frozenset(".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .wmv".split())

# These containers count their frames. For the others OpenCV guesses from the duration, sound included.
_COUNTED = frozenset(".mp4 .m4v .mov .avi".split())
_SLACK = 0.02  # of the frames: an edit list may hide a few
_RETRIES = 100  # reads after one that failed, to see whether the video goes on


def is_video(path: str) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def opencv() -> Any:
    # Its own messages would come on top of ours.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    return require("cv2", "video")


class Video:
    """Iterates over upright RGB frames."""

    def __init__(self, path: str) -> None:
        self._cv2 = opencv()
        self._path = path
        with reading(path, DataError) as file:  # a file, and so never an address that FFmpeg would open
            self._is_cut = Path(path).suffix.lower() in _COUNTED and _ends_early(file)
            self._capture = self._cv2.VideoCapture(str(Path(path).resolve()), self._cv2.CAP_FFMPEG)
        if not self._capture.isOpened():
            raise DataError(f"{path}: not a video that OpenCV reads, or a damaged one")
        self._capture.set(self._cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # OpenCV 4.11 has it off
        self.rate = self._capture.get(self._cv2.CAP_PROP_FPS) or 25.0
        self.length = max(0, int(self._capture.get(self._cv2.CAP_PROP_FRAME_COUNT))) or None

    def __iter__(self) -> Iterator[Any]:
        count = 0
        try:
            while (frame := self._capture.read()[1]) is not None:
                count += 1
                yield self._cv2.cvtColor(frame, self._cv2.COLOR_BGR2RGB)
            goes_on = any(self._capture.grab() for _ in range(_RETRIES))
        finally:
            self._capture.release()
        promised = self.length if self.length and Path(self._path).suffix.lower() in _COUNTED else 1
        if goes_on or not count or (self._is_cut and count < promised):
            raise DataError(f"{self._path}: only {count} of its {self.length or 0} frames could be read")
        if count < promised * (1 - _SLACK):
            usual = "as is usual in a video that was trimmed or copied without encoding it again"
            warn(self._path, f"has {count} frames where its header counts {promised}, {usual}")


def _ends_early(file: BinaryIO) -> bool:
    """Whether the last of an AVI's chunks, or of an MP4's boxes, is longer than what is left of the file."""
    size = os.fstat(file.fileno()).st_size
    at = 0
    while at + 16 <= size:
        file.seek(at)
        header = file.read(16)
        if header.startswith(b"RIFF"):
            length = 8 + struct.unpack_from("<I", header, 4)[0]
        else:
            short, long = struct.unpack(">I4xQ", header)
            length = long if short == 1 else short
        if length < 8:  # it runs to the end of the file
            return False
        at += length
    return at > size


@contextlib.contextmanager
def recording(path: Path, rate: float, mark: bytes) -> Iterator[Callable[[Any], None]]:
    """Yields a function that takes each RGB image. The file, MPEG-4 with no sound, appears once it is whole."""
    import numpy as np

    cv2 = opencv()
    count = 0
    writer = cv2.VideoWriter()
    codec = cv2.VideoWriter_fourcc(*"mp4v")

    def write(image: Any) -> None:
        nonlocal count
        if not count and not writer.open(str(partial), cv2.CAP_FFMPEG, codec, rate, image.size):
            raise JdlError(f"{path}: cannot be written")
        writer.write(cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR))
        count += 1

    with replacing(path, ".mp4") as partial:  # FFmpeg picks the container by the suffix
        try:
            yield write
        finally:
            writer.release()
        # OpenCV does not report a failed write.
        if cv2.VideoCapture(str(partial), cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT) != count:
            raise JdlError(f"{path}: cannot be written; is the disk full?")
        with partial.open("ab") as file:
            file.write(struct.pack(">I4s", 8 + len(mark), b"free") + mark)  # a box that players skip
