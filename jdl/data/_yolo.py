"""Darknet's and YOLO's format: for each picture a text file, with a line `class cx cy w h` for each object."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from jdl._errors import DataError
from jdl._files import MOST_LIST_BYTES, read_lines, read_text
from jdl.darknet import read_names
from jdl.darknet._syntax import quoted
from jdl.data._classes import numbered
from jdl.data._paths import Files
from jdl.data._records import MOST_CLASSES, UNREADABLE, Object, Record, Report, Source, Split, number, split_name


def from_data_file(path: Path, files: Files) -> Source:
    keys: dict[str, tuple[str, str]] = {}
    for index, line in enumerate(read_lines(path, DataError, "a .data file"), 1):
        key, equals, value = (part.strip() for part in line.partition("="))
        if key and key[0] not in "#;":
            if not equals:
                raise DataError(f"{path}, line {index}: expected key = value, found {quoted(key)}")
            keys.setdefault(key.lower(), (value.split(" #")[0].strip(), f"{path}, line {index}"))

    count, names = None, None
    if "classes" in keys:
        count = _class_count(*keys["classes"])
        names = numbered(count)
    if "names" in keys:
        names = read_names(_located(*keys["names"], [path.parent], files))
        if count not in (None, len(names)):
            raise DataError(f"{keys['classes'][1]}: says {count} classes, but {keys['names'][0]} names {len(names)}")
    return _from_entries("Darknet", path, {key: [entry] for key, entry in keys.items()}, [path.parent], names, files)


def from_yaml(path: Path, files: Files) -> Source:
    """Ultralytics' data.yaml. Its `download` key is never run."""
    try:  # BaseLoader builds only strings, lists and dicts, so a class called "no" keeps its name
        keys = yaml.load(read_text(path, DataError, "a data.yaml").replace("\xa0", " "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path}: is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(keys, dict):
        raise DataError(f"{path}: must hold the keys train, val and names")
    names = _yaml_names(keys, path)
    root = files.locate(keys["path"], [path.parent]) if isinstance(keys.get("path"), str) else None
    entries = {
        key: [(each, f"{path}, {key}") for each in (value if isinstance(value, list) else [value])]
        for key, value in keys.items()
    }
    return _from_entries("YOLO", path, entries, [*filter(None, [root]), path.parent], names, files)


def _yaml_names(keys: dict[str, Any], path: Path) -> list[str] | None:
    names, count = keys.get("names"), _class_count(keys["nc"], f"{path}, nc") if keys.get("nc") else None
    if names is None:
        return None if count is None else numbered(count)
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise DataError(f"{path}: names must be a list, or map each number from 0 to a name")
    if count not in (None, len(names)):
        raise DataError(f"{path}: nc says {count} classes, but names has {len(names)}")
    return names


def _class_count(text: Any, where: str) -> int:
    count = number(text) if isinstance(text, str) else None
    if count is None or not 1 <= count <= MOST_CLASSES or count % 1:
        raise DataError(f"{where}: the number of classes must be a whole number from 1 to {MOST_CLASSES:,}")
    return int(count)


def _from_entries(
    format_: str, path: Path, entries: dict[str, Any], homes: list[Path], names: Sequence[str] | None, files: Files
) -> Source:
    def read(places: list[tuple[str, str]], report: Report) -> Iterator[Record]:
        for text, where in places:
            yield from read_place(_located(text, where, homes, files), files, report)

    usual = [key for key in entries if key in ("train", "valid", "val", "test")]
    given = {key: [each for each in entries[key] if each[0] not in ("", "null", "~")] for key in usual}
    splits = {split_name(key): Split(functools.partial(read, given[key]), names) for key in usual if given[key]}
    if not splits:
        raise DataError(f"{path}: names no train, valid or test pictures")
    return Source(format_, splits)


def _located(text: Any, where: str, homes: list[Path], files: Files) -> Path:
    if not isinstance(text, str):
        raise DataError(f"{where}: must be a path, or a list of paths")
    if not text or (found := files.locate(text, homes)) is None:
        raise DataError(f"{where}: cannot find {text!r}")
    return found


def split_at(place: Path, names: Sequence[str] | None, files: Files) -> Split:
    return Split(functools.partial(read_place, place, files), names)


def read_place(place: Path, files: Files, report: Report) -> Iterator[Record]:
    """From a folder of pictures, or from a text file that lists them."""
    if place.is_dir():
        for picture in files.pictures(place):
            yield _record(picture, str(picture), files, report)
        return
    for index, line in enumerate(read_lines(place, DataError, "a list of pictures", MOST_LIST_BYTES), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            where, listed = f"{place}, line {index}", files.locate(line, [place.parent])
            if listed is None:
                report.fault(f"{where}: cannot find the picture {line.strip()[:300]!r}")
            else:
                yield _record(listed, where, files, report)


def label_file(picture: Path, files: Files) -> Path | None:
    """In the labels/ that mirrors the picture's images/ or JPEGImages/, or else beside it."""
    name = f"{picture.stem}.txt"
    for folders in (picture.parent.parts, picture.absolute().parent.parts):
        for at in reversed(range(len(folders))):
            mirrored = folders[at].lower() in ("images", "jpegimages")
            if mirrored and (found := files.find(Path(*folders[:at]), "labels", *folders[at + 1 :], name)):
                return found
    return files.find(picture.parent, name)


def _record(picture: Path, where: str, files: Files, report: Report) -> Record:
    path = label_file(picture, files)
    if path is None:
        return Record(picture, where, None)
    try:
        lines = read_lines(path, DataError, "a file of labels")
    except DataError as error:
        report.fault(error)
        return Record(picture, where, [UNREADABLE])
    texts = {f"{path}, line {index}": line.split("#")[0].strip() for index, line in enumerate(lines, 1)}
    return Record(picture, where, [_object(text, place, report) for place, text in texts.items() if text])


def _object(text: str, where: str, report: Report) -> Object:
    # Commas part the numbers, unless spaces do: then those within a number are decimal commas.
    words = [word.rstrip(",") for word in text.replace(";", " ").split()]
    words = text.split(",") if len(words) == 1 else words
    values = [value for word in words if (value := number(word)) is not None]
    if len(values) != len(words) or len(values) != 5:
        outline = "; jdl does not read outlines or keypoints" if len(values) == len(words) > 6 else ""
        report.fault(f"{where}: expected the five numbers `class cx cy w h`, found {quoted(text)}{outline}")
        return UNREADABLE
    label, x, y, width, height = values
    if not 0 <= label < MOST_CLASSES or label % 1:
        report.fault(f"{where}: the class must be a whole number from 0 to {MOST_CLASSES - 1:,}, not {words[0]}")
        return UNREADABLE
    return Object(where, int(label), (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
