"""What every format's reader yields before anything is checked, and where it reports what is wrong."""

import collections
import dataclasses
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jdl._backend.rotated import corners_of
from jdl._base.errors import DataError, JdlWarning, counted, some
from jdl._base.skeleton import Skeleton
from jdl._tasks.task import extent

MAX_CLASSES = 50_000
USUAL_SPLITS = ("train", "val", "test")
_MAX_SHOWN = 20  # of each kind

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)


class Object(NamedTuple):
    where: str
    label: int | str  # a number or a name
    box: tuple[float, ...]  # corners
    ignored: bool = False
    is_crowd: bool = False
    shape: Any = None  # the task's, in fractions of the image. Or a function that makes it from (width, height).
    area: float | None = None  # in the unit of the box


UNREADABLE = Object("", 0, ())  # stands for one whose fault has been reported


class NameList(NamedTuple):
    """Class names in order, and the file that gives them."""

    names: Sequence[str]
    where: str
    described: bool = False  # by a data.yaml or a .data file, and not merely found beside the labels
    with_parents: Sequence[str] = ()  # COCO's categories with the empty parents, which other trainers count


class Record(NamedTuple):
    image: Path
    where: str  # what named the image
    objects: Sequence[Object] | None  # None if its labels are missing
    in_pixels: bool = False
    stated_size: tuple[float, float] | None = None  # (width, height)
    own_names: NameList | None = None  # of its own folder, by which its labels are numbered
    skeleton: Skeleton | None = None


class Findings:
    """Gathers everything that is wrong, so that one run shows it all."""

    def __init__(self) -> None:
        self.faults: list[str] = []
        self._remarks: dict[str, dict[str, None]] = collections.defaultdict(dict)

    def fault(self, message: object) -> None:
        """Records a fault that cannot be mended without guessing. What it names is left out."""
        self.faults.append(str(message))

    def remark(self, where: object, what: str) -> None:
        """Records something that was mended."""
        self._remarks[what][str(where)] = None

    def pass_over(self, folder: Path, paths: Sequence[Path], what: str) -> None:
        """Files that are not used, in one line."""
        if paths:
            self.remark(folder, f"passed over {counted(len(paths), 'file')} {what}: {some([p.name for p in paths])}")

    def deliver(self, source: str, skip_bad: bool, advice: Sequence[str] = ()) -> None:
        for what, places in self._remarks.items():
            for message in _abridged([f"{place}: {what}" for place in places], source):
                warnings.warn(message, JdlWarning, stacklevel=3)
        messages = _abridged(self.faults, source)
        if messages and not skip_bad:
            error = DataError(messages[0])
            mend = "Mend the data, or leave out what is faulty with --skip-bad (skip_bad=True)."
            for note in (*messages[1:], mend, *advice):
                error.add_note(note)
            raise error
        for message in messages:
            warnings.warn(f"left out: {message}", JdlWarning, stacklevel=3)


def _abridged(messages: list[str], source: str) -> list[str]:
    rest = len(messages) - _MAX_SHOWN
    return messages if rest < 2 else [*messages[:_MAX_SHOWN], f"{source}: and {rest:,} more like these"]


class Split:
    def __init__(self, read: Callable[[Findings], Iterable[Record]], names: NameList | None) -> None:
        self._read = read
        self._names = names

    def read(self, report: Findings) -> Iterable[Record]:
        return self._read(report)

    def names(self) -> NameList | None:
        """Its classes in order, if it declares them."""
        return self._names


@dataclasses.dataclass(frozen=True)
class Source:
    format: str
    splits: Mapping[str, Split]
    # Splits that were not asked for, but share its classes.
    siblings: Mapping[str, Split] = dataclasses.field(default_factory=dict)
    unread: Sequence[Path] = ()  # folders that hold images, and belong to no split


def number(text: str) -> float | None:
    """Parses a number. It may have a decimal comma, which labelling tools write in many locales."""
    text = text.strip()
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def pixels(text: str) -> float | None:
    """Parses a place in an image. In 1,200 the comma may be a decimal one or mark thousands, so that is no number."""
    return None if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text.strip()) else number(text)


def flag(text: str) -> bool | None:
    """Parses yes or no, in any usual spelling. What is left out means no."""
    word = text.strip().lower()
    if word in ("true", "yes") or number(word) == 1:
        return True
    return False if word in ("", "none", "null", "unspecified", "false", "no") or number(word) == 0 else None


def turned_corners(box: tuple[float, ...], degrees: float | None) -> np.ndarray:
    """The corners [4, 2] of a box, in pixels, that is turned about its centre."""
    x1, y1, x2, y2 = box
    angle = degrees if degrees and math.isfinite(degrees) else 0
    with np.errstate(invalid="ignore", over="ignore"):
        return corners_of(np.array([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, math.radians(angle)]))


def turned_bounds(box: tuple[float, ...], degrees: float | None) -> tuple[float, ...]:
    return extent(turned_corners(box, degrees)) if degrees and box[2] > box[0] and box[3] > box[1] else box


def plain_name(text: object) -> str:
    """One spelling for names that look the same."""
    return unicodedata.normalize("NFC", " ".join(str(text).split()))


def split_name(text: str) -> str:
    """One name for each usual split: valid, validation and val2017 are all "val"."""
    words = {"train": "train", "training": "train", "test": "test", "testing": "test"}
    words |= dict.fromkeys(["val", "valid", "validation"], "val")
    return words.get(text.lower().rstrip("0123456789_-"), text)
