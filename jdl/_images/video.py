"""Reads a video one frame at a time, through OpenCV."""

import mmap
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import BinaryIO, NamedTuple

import numpy as np

from jdl._base.errors import DataError
from jdl._base.extras import require
from jdl._base.files import PathLike, reading

SUFFIXES = frozenset(".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .wmv".split())

_LOOK_AHEAD = 100  # frames after one that cannot be read, to tell damage from the end
_MP4_MATRIX = re.compile(rb"(?s)tkhd(?:(?<=\0\0\0\x5ctkhd)\0.{39}|(?<=\0\0\0\x68tkhd)\x01.{51})(.{20})")
_MATROSKA_YAW_OF_180 = re.compile(rb"\x76\x73(\x88[\x40\xc0]\x66\x80\0{5}|\x84[\x43\xc3]\x34\0\0)")


def is_video(path: str) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def opencv() -> ModuleType:
    # OpenCV would print its own errors beside jdl's.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    require("pymediainfo", "video")
    return require("cv2", "video")


class Frame(NamedTuple):
    pixels: np.ndarray  # RGB, as a player shows them
    seconds: float


class Video:
    """Iterates over the frames. If the file is damaged or cut short, a `DataError` follows those that can be read."""

    def __init__(self, path: str) -> None:
        self._cv2 = opencv()
        self._path = path
        with reading(path, DataError) as file:  # This rules out a URL, which FFmpeg would fetch.
            self._source = str(Path(path).resolve()), self._cv2.CAP_FFMPEG
            self._capture = self._cv2.VideoCapture(*self._source)
            if not self._capture.isOpened():
                raise DataError(f"{path}: not a video that OpenCV reads, or a damaged one")
            self._is_cut = _is_cut(file)
            self._is_mirrored = _is_mirrored(file)
        self._capture.set(self._cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # OpenCV 4.11 has it off
        self.rate = self._capture.get(self._cv2.CAP_PROP_FPS) or 25.0
        self.length = max(0, int(self._capture.get(self._cv2.CAP_PROP_FRAME_COUNT))) or None

    def times(self) -> list[float]:
        """When each frame is shown, in seconds. This decodes nothing."""
        packets = self._cv2.VideoCapture(*self._source, (self._cv2.CAP_PROP_FORMAT, -1))
        return sorted(packets.get(self._cv2.CAP_PROP_POS_MSEC) / 1000 for _ in iter(packets.grab, False))

    def __iter__(self) -> Iterator[Frame]:
        cv2 = self._cv2
        # OpenCV applies a mirroring matrix as a rotation, which leaves one axis flipped.
        is_sideways = self._capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180 == 90
        count = 0
        try:
            while (pixels := self._capture.read()[1]) is not None:
                count += 1
                pixels = cv2.flip(pixels, int(is_sideways)) if self._is_mirrored else pixels
                yield Frame(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            goes_on = any(self._capture.grab() for _ in range(_LOOK_AHEAD))
        finally:
            self._capture.release()
        if goes_on or not count or (self._is_cut and count != self.length):
            cause = "is cut short" if self._is_cut else "is damaged"
            total = f" of its {self.length}" if self.length else ""
            raise DataError(f"{self._path}: {cause}: only {count}{total} frames could be read")


def read_video(path: PathLike) -> Iterator[np.ndarray]:
    """Yields a video's frames one at a time, as uint8 RGB [H, W, 3], turned and mirrored as a player shows them.

    It needs the `video` extra. If the file is damaged or cut short, a `DataError` follows the frames that can be read.

    Args:
        path: a video file, such as an .mp4, .mov, .avi, .mkv or .webm.

    Example:
        >>> predictor = jdl.for_inference(jdl.load("demo"))
        >>> counts = [len(found) for found in jdl.detect(predictor, jdl.read_video("film.mp4"))]  # doctest: +SKIP
    """
    return (frame.pixels for frame in Video(os.fspath(path)))


def _is_cut(file: BinaryIO) -> bool:
    """OpenCV's count of frames cannot tell, as it includes trimmed frames and any sound after the last one."""
    facts = require("pymediainfo", "video").MediaInfo.parse(file).general_tracks[0]
    if facts.format == "Windows Media":  # MediaInfo reports only the overrun.
        return "more than maximal permitted size" in (facts.general_compliance or "")
    return bool(facts.istruncated)


def _is_mirrored(file: BinaryIO) -> bool:
    """Whether the header tells a player to mirror the frames, which neither OpenCV nor MediaInfo reports."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:4] == b"\x1a\x45\xdf\xa3":
            return bool(_MATROSKA_YAW_OF_180.search(data[: 1 << 16]))
        matrices = [struct.unpack(">ii4xii", each) for each in _MP4_MATRIX.findall(data)]
    return any(a * d < b * c for a, b, c, d in matrices)
