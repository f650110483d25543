"""Where the paths in a data set's files lead. docs/training.md states the rule, under "Paths"."""

import collections
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jdl._base.errors import DataError
from jdl.data._listing import FolderIndex, folded, is_folder

Parts = tuple[str, ...]

_SAMPLE = 200  # The number of paths that decide how all those of one folder are read.
_MAX_DROPPED = 32


class Homes(NamedTuple):
    """Where relative paths may start."""

    own: Sequence[Path]  # The data set's own folders, nearest first.
    outside: Sequence[Path] = (Path(),)  # Used with a warning, and only if no path is found in the own folders.


def darknet_homes(file: Path, *others: Path) -> Homes:
    """Darknet runs in the folder that holds cfg/ and data/, and its paths start there."""
    above = Path(os.path.normpath(file.parent / ".."))
    if file.absolute().parent.name in ("cfg", "data"):
        return Homes([file.parent, above, *others])
    return Homes([file.parent, *others], [above, Path()])


class _Reading(NamedTuple):
    base: Path
    dropped: Parts = ()  # The leading folders that are left out.

    def find(self, parts: Parts, files: FolderIndex) -> Path | None:
        return files.find(self.base, *parts[len(self.dropped) :])


_Found = dict[Parts, tuple[Path, Parts]]  # For each path, where it leads and what was dropped from it.


def locate(
    texts: Iterable[str],
    homes: Homes,
    files: FolderIndex,
    remark: Callable[[str], None],
    relatives: Callable[[], Iterable[str]] = tuple,
) -> dict[str, Path | None]:
    """Finds the paths that one file names. `relatives` lists those in the data set's other files."""
    paths = {text: split_path(text) for text in texts}
    found = _search(paths.values(), homes, files, remark)
    if any(dropped for _, dropped in found.values()):
        others = _search(map(split_path, relatives()), homes, files, lambda _: None)
        for parts in _taken_by_others(others | found):
            found.pop(parts, None)
    return {text: found[parts][0] if parts in found else None for text, parts in paths.items()}


def _search(paths: Iterable[Parts], homes: Homes, files: FolderIndex, remark: Callable[[str], None]) -> _Found:
    """All the paths of one folder are read in the same way, so a missing file never becomes its namesake elsewhere."""
    folders = collections.defaultdict[Parts, list[Parts]](list)
    for parts in dict.fromkeys(paths):
        folders[parts[:-1]].append(parts)
    readings = {folder: _own_reading(inside, homes, files, remark) for folder, inside in folders.items()}
    starts = {(_origin(folder), reading.dropped) for folder, reading in readings.items() if reading}
    origins = {origin for origin, _ in starts}
    found: _Found = {}
    for folder, reading in readings.items():
        origin = _origin(folder)
        if reading is None and origin not in origins:
            reading = _outside_reading(folders[folder], homes, files, remark)
        if reading and not _contradicts(origin, reading.dropped, starts):
            places = {parts: reading.find(parts, files) for parts in folders[folder]}
            found |= {parts: (place, reading.dropped) for parts, place in places.items() if place}
    return found


def _contradicts(origin: str, dropped: Parts, starts: set[tuple[str, Parts]]) -> bool:
    """Where another path shows that /old is this folder, /old/lost/images is missing, and is not images."""
    if origin == ".." and not dropped:
        return (origin, ("..",)) in starts
    return any((origin, dropped[:end]) in starts for end in range(bool(origin), len(dropped)))


def _first_found(reading: _Reading, paths: list[Parts], files: FolderIndex) -> Path | None:
    sample = paths[:: -(-len(paths) // _SAMPLE)]
    return next(filter(None, (reading.find(parts, files) for parts in sample)), None)


def _own_reading(
    paths: list[Parts], homes: Homes, files: FolderIndex, remark: Callable[[str], None]
) -> _Reading | None:
    folder = paths[0][:-1]
    origin = _origin(folder)
    counts = list(range(min(len(folder), _MAX_DROPPED) + 1))
    if origin == "..":  # Roboflow writes ../train/images for the train/images beside the file.
        counts.insert(0, folder.count(".."))
    for reading in (_Reading(base, folder[:count]) for count in counts for base in homes.own):
        if reading.dropped and not origin and files.find(reading.base, folder[0]):
            continue  # The beginning is on disk, so it is the rest that is missing.
        if (place := _first_found(reading, paths, files)) is None:
            continue
        if origin == "..":
            as_written = _first_found(_Reading(reading.base), paths, files)
            if as_written and as_written.resolve() != place.resolve():
                raise DataError(f"{Path(*paths[0])}: could mean {place} or {as_written}; an absolute path settles it")
        is_bare_folder = bool(folder) and reading.dropped == folder and len(paths) == 1 and is_folder(place)
        if is_bare_folder and folded(folder[-1]) not in ("..", folded(reading.base.resolve().name)):
            if not origin.endswith("/"):
                continue  # A lone holdout/images says nothing of the images/ that lies here.
            remark(f"{Path(*paths[0])} is not on this machine, so {place.absolute()} is read")
        return reading
    return None


def _outside_reading(
    paths: list[Parts], homes: Homes, files: FolderIndex, remark: Callable[[str], None]
) -> _Reading | None:
    # From the folder above, a path that starts with ".." would leave for an unrelated place.
    for base in homes.outside[-1:] if _origin(paths[0]) == ".." else homes.outside:
        if place := _first_found(_Reading(base), paths, files):
            remark(f"its paths are not in its own folder, so {place.absolute()} is read")
            return _Reading(base)
    return None


def _taken_by_others(found: _Found) -> Iterator[Parts]:
    """The shortened paths that lead to, into or around a place which another path reaches by dropping no more."""
    places = {parts: Path(os.path.normpath(place.absolute())) for parts, (place, _) in found.items()}
    above = {parts: place.parents if is_folder(place) else () for parts, place in places.items()}
    at = collections.defaultdict[Path, set[Parts]](set)
    within = collections.defaultdict[Path, set[Parts]](set)
    for parts, (_, dropped) in found.items():
        at[places[parts]].add(dropped)
        for parent in above[parts]:
            within[parent].add(dropped)
    for parts, (_, dropped) in found.items():
        rivals = within[places[parts]].union(*(at[place] for place in (places[parts], *above[parts])))
        if dropped and any(len(other) <= len(dropped) for other in rivals - {dropped}):
            yield parts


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
