"""What a data set's folders hold, whatever the letter case in which its files name them."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from jdl._base.errors import DataError
from jdl._base.files import reading
from jdl._images.reading import SUFFIXES
from jdl.darknet import read_names
from jdl.data._records import NameList

NAME_LISTS = ("classes", "names", "labels")
# What lies beside images in a sound data set.
_COMPANIONS = frozenset(".txt .xml .json .csv .yaml .yml .names .labels .data .cache .md .db .ini".split())


class FolderIndex:
    """A view of the file system that forgives letter case, and lists each folder once. Hidden files are not in it."""

    def __init__(self, task: str = "detect") -> None:
        self.task = task  # whose labels are looked for
        self._listings: dict[Path, dict[str, Path]] = {}
        self._stems: dict[Path, dict[str, list[Path]]] = {}
        self._names: dict[Path, NameList | None] = {}

    def _listing(self, folder: Path) -> dict[str, Path]:
        if folder not in self._listings:
            try:
                names = sorted(entry.name for entry in folder.iterdir())
            except (OSError, ValueError):
                names = []
            shown = [name for name in names if not name.startswith((".", "__MACOSX"))]
            self._listings[folder] = {folded(name): folder / name for name in shown}
            self._listings[folder] |= {name: folder / name for name in shown}
        return self._listings[folder]

    def within(self, folder: Path, suffixes: Collection[str]) -> list[Path]:
        return sorted({path for path in self._listing(folder).values() if path.suffix.lower() in suffixes})

    def folders(self, folder: Path) -> list[Path]:
        return sorted(path for path in set(self._listing(folder).values()) if is_folder(path))

    def strangers(self, folder: Path) -> list[Path]:
        """The files that are neither images that jdl reads nor what usually lies beside them."""
        paths = sorted(set(self._listing(folder).values()))
        return [path for path in paths if path.suffix.lower() not in SUFFIXES | _COMPANIONS and not is_folder(path)]

    def walk(self, folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        """The folder and all those in it. A link that leads back up is not followed."""
        if (real := folder.resolve()) not in above:
            yield folder
            for inner in self.folders(folder):
                yield from self.walk(inner, (*above, real))

    def images(self, folder: Path) -> Iterator[Path]:
        for inner in self.walk(folder):
            yield from self.within(inner, SUFFIXES)

    def images_called(self, folder: Path, stem: str) -> list[Path]:
        if folder not in self._stems:
            self._stems[folder] = {}
            for path in self.within(folder, SUFFIXES):
                self._stems[folder].setdefault(folded(path.stem), []).append(path)
        found = self._stems[folder].get(folded(stem), [])
        return [path for path in found if path.stem == stem] or found

    def find(self, base: Path, *parts: str) -> Path | None:
        if exists(exact := base.joinpath(*parts)):
            return exact
        for part in parts:
            listing = self._listing(base)
            found = base / part if part == ".." else listing.get(part) or listing.get(folded(part))
            if found is None:
                return None
            base = found
        return base if exists(base) else None

    def class_names(self, *folders: Path) -> NameList | None:
        """From the first of the folders that has a file of names."""
        return next(filter(None, map(self._names_in, folders)), None)

    def _names_in(self, folder: Path) -> NameList | None:
        if folder not in self._names:
            # In a folder of labels, labels.txt may belong to labels.jpg.
            stems = [stem for stem in NAME_LISTS if not self.images_called(folder, stem)]
            usual = filter(None, (self.find(folder, f"{stem}.txt") for stem in stems))
            found: Sequence[Path] = self.within(folder, (".names", ".labels")) or list(usual)
            lists = [NameList(read_names(path), str(path)) for path in found if not holds_boxes(path)]
            if any(each.names != lists[0].names for each in lists):
                raise DataError(f"{folder}: {' and '.join(path.name for path in found)} name different classes")
            self._names[folder] = lists[0] if lists else None
        return self._names[folder]


def holds_boxes(path: Path) -> bool:
    """In labels/, a file called labels.txt or names.txt may hold the boxes of the image of that name."""
    with reading(path, DataError) as file:
        return re.match(rb"\s*\d+([ \t]+[\d.]+){4}", file.read(256)) is not None


def folded(name: str) -> str:
    """Folds letter case and Unicode forms. macOS spells an accent as a character of its own."""
    return unicodedata.normalize("NFC", name).casefold()


# Unlike pathlib's, these never raise for a name that is too long or out of reach.
exists = os.path.exists
is_folder = os.path.isdir
