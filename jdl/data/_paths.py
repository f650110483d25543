"""Where the paths in a data set's files lead. docs/training.md states the rule, under "Paths".

All the paths of a file are read in one way, so one that is missing is never turned into another that exists.
"""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jdl._base.errors import Remark
from jdl.data._listing import Files, folded, is_folder

Parts = tuple[str, ...]

_SAMPLE = 200  # paths that decide how a long list is read
_MAX_DROPPED = 32


class Homes(NamedTuple):
    """Where relative paths may start."""

    own: Sequence[Path]  # the data set's own folders, the nearest first
    outside: Sequence[Path] = (Path(),)  # used with a warning, and only if no path is found in those


def darknet_homes(file: Path, *others: Path) -> Homes:
    """Darknet runs in the folder that holds cfg/ and data/, and its paths start there."""
    above = Path(os.path.normpath(file.parent / ".."))
    if file.absolute().parent.name in ("cfg", "data"):
        return Homes([file.parent, above, *others])
    return Homes([file.parent, *others], [above, Path()])


class _Reading(NamedTuple):
    base: Path
    dropped: int = 0  # leading parts

    def find(self, parts: Parts, files: Files) -> Path | None:
        return files.find(self.base, *parts[self.dropped :])


class Locator:
    """Finds the `texts` that one file names.

    `relatives` are paths from the data set's other files. A beginning is dropped only if they share it too.
    """

    def __init__(
        self,
        texts: Sequence[str],
        homes: Homes,
        files: Files,
        where: object,
        remark: Remark,
        relatives: Sequence[str] = (),
    ) -> None:
        self._files, self._homes, self._where, self._remark = files, homes, where, remark
        self._groups: dict[str, list[Parts]] = {}
        for parts in map(split_path, texts):
            self._groups.setdefault(_origin(parts), []).append(parts)
        self._relatives = [split_path(text) for text in relatives]
        self._readings = {origin: self._choose(origin, paths) for origin, paths in self._groups.items()}

    def __call__(self, text: str) -> Path | None:
        reading = self._readings[_origin(parts := split_path(text))]
        return reading and reading.find(parts, self._files)

    def _choose(self, origin: str, paths: list[Parts]) -> _Reading | None:
        sample = paths[:: -(-len(paths) // _SAMPLE)]

        def first_found(reading: _Reading) -> Path | None:
            return next(filter(None, (reading.find(parts, self._files) for parts in sample)), None)

        for reading in self._own_readings(origin, paths):
            if found := first_found(reading):
                as_written = first_found(_Reading(reading.base)) if origin == ".." else None
                if as_written and as_written.resolve() != found.resolve():
                    self._remark(self._where, f"{found} is read, and not {as_written}; an absolute path settles it")
                return reading
        # From the folder above, a path that starts with ".." would leave for an unrelated place.
        for base in self._homes.outside[-1:] if origin == ".." else self._homes.outside:
            if found := first_found(_Reading(base)):
                self._remark(self._where, f"its paths are not in its own folder, so {found.absolute()} is read")
                return _Reading(base)
        return None

    def _own_readings(self, origin: str, paths: list[Parts]) -> Iterator[_Reading]:
        kin = [*paths, *(parts for parts in self._relatives if _origin(parts) == origin)]
        levels = itertools.islice(zip(*(parts[:-1] for parts in kin), strict=False), _MAX_DROPPED)
        shared = tuple(
            names[0] for names in itertools.takewhile(lambda names: len(set(map(folded, set(names)))) == 1, levels)
        )
        counts = list(range(len(shared) + 1))
        if origin == "..":  # Roboflow writes ../train/images for the train/images beside the file
            counts.insert(0, shared.count(".."))
        for dropped in counts:
            for base in self._homes.own:
                if not dropped or self._may_drop(shared[:dropped], kin, base):
                    yield _Reading(base, dropped)

    def _may_drop(self, prefix: Parts, paths: list[Parts], base: Path) -> bool:
        if _origin(prefix) == "" and self._files.find(base, prefix[0]):
            return False  # the beginning is on disk, so it is the rest that is missing
        rest = paths[0][len(prefix) :]
        if len(paths) > 1 or len(rest) > 1 or not is_folder(self._files.find(base, *rest) or ""):
            return True
        # A lone holdout/images says nothing of the images/ that lies here.
        return folded(prefix[-1]) == folded(base.resolve().name)


def split_path(text: str) -> Parts:
    """Takes Windows' separators too. An absolute path starts with "/" or with its drive."""
    text = text.strip().strip("\"'").replace("\\", "/")
    parts = tuple(part for part in text.split("/") if part not in ("", "."))
    if parts and re.fullmatch("[A-Za-z]:", parts[0]):
        return (f"{parts[0].upper()}/", *parts[1:])
    return ("/", *parts) if text.startswith("/") else parts


def _origin(parts: Parts) -> str:
    """Where a path starts: at a root or a drive, at "..", or "" in the folder itself."""
    return parts[0] if parts and (parts[0].endswith("/") or parts[0] == "..") else ""
