"""The files that describe a data set: Darknet's .data and Ultralytics' data.yaml."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from jdl._base.errors import DataError, closest, quoted, warn
from jdl._base.files import MAX_TEXT_BYTES, checked_name, read_lines, read_text, reading
from jdl._base.skeleton import Skeleton, completed
from jdl.darknet import read_names
from jdl.data._classes import Unnamed
from jdl.data._listing import FolderIndex
from jdl.data._paths import Homes, darknet_homes, locate, split_path
from jdl.data._records import MAX_CLASSES, USUAL_SPLITS, Findings, NameList, Record, Source, Split, number, split_name
from jdl.data._yolo import Places

_SPELLINGS = ("train", "training", "val", "valid", "validation", "test", "testing")
_POSE_KEYS = ("kpt_shape", "flip_idx", "kpt_oks_sigmas")
_MAX_PLACES = 10_000  # in one split


class _Entry(NamedTuple):
    value: Any
    where: str


class _Loader(yaml.BaseLoader):
    """Builds only strings, lists and dicts, so a class called "no" keeps its name."""

    NON_PRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")  # Comments and paths may be in a legacy code page.


def from_data_file(path: Path, files: FolderIndex) -> Source:
    pairs = []
    for index, line in enumerate(read_lines(path, DataError, "a .data file"), 1):
        key, equals, value = (part.strip() for part in line.partition("="))
        if key and key[0] not in "#;":
            if not equals:
                raise DataError(f"{path}, line {index}: expected key = value, found {quoted(key)}")
            pairs.append((key, _Entry(re.split(r"\s#", value)[0].strip(), f"{path}, line {index}")))
    keys = _by_key(pairs, ("classes", "names"), first_wins=True)
    homes = darknet_homes(path)
    count = _class_count(keys["classes"]) if "classes" in keys else None
    names = None if count is None else NameList(Unnamed(count), str(path))
    if "names" in keys:
        text, where = keys["names"]
        if not text or (file := locate([text], homes, files, functools.partial(warn, where))[text]) is None:
            raise DataError(f"{where}: cannot find {quoted(text)}")
        names = NameList(_names_in(file, count, keys), str(file), described=True)
    places = {split: [keys[split]] for split in keys if split in USUAL_SPLITS and keys[split].value}
    return Source("Darknet", _splits(path, places, homes, Places(files, homes.own, has_names="names" in keys), names))


def _names_in(file: Path, count: int | None, keys: dict[str, _Entry]) -> list[str]:
    listed = sum(bool(line.strip()) for line in read_lines(file, DataError, "a list of names"))
    if count not in (None, listed):
        raise DataError(f"{keys['classes'].where}: says {count} classes, but {keys['names'].value} names {listed}")
    return read_names(file, count)


def may_describe_data(path: Path) -> bool:
    """Other YAML files lie in such folders too. One that is too large to read is not passed over in silence."""
    with reading(path, DataError) as file:
        start = file.read(MAX_TEXT_BYTES + 1)
    return len(start) > MAX_TEXT_BYTES or bool(re.search(rb"names|\bnc\b", start.replace(b"\0", b"").lower()))


def from_yaml(path: Path, files: FolderIndex) -> Source:
    """Reads a data.yaml. Its `download` key is never run."""
    keys = _by_key(_yaml_entries(path), ("names", "nc", "path", *_POSE_KEYS), first_wins=False)
    places = {split: found for split in keys if split in USUAL_SPLITS and (found := _yaml_places(keys[split]))}
    root = keys["path"].value if "path" in keys and isinstance(keys["path"].value, str) else ""
    homes = Homes([path.parent])
    if split_path(root) and (stated := files.find(path.parent, *split_path(root))):
        homes = Homes([stated], outside=())
        root = ""
    has_keypoints = not _is_empty(keys["kpt_shape"].value) if "kpt_shape" in keys else None
    skeleton = _skeleton(keys) if has_keypoints and files.task == "pose" else None
    reader = Places(files, homes.own, has_keypoints, skeleton, has_names="names" in keys)
    return Source("YOLO", _splits(path, places, homes, reader, _yaml_names(keys), root))


def _skeleton(keys: dict[str, _Entry]) -> Skeleton:
    def numbers(key: str) -> Any:
        if key not in keys or _is_empty(keys[key].value):
            return None
        if None in (values := tuple(map(number, _texts(keys[key])))) or not isinstance(keys[key].value, list):
            raise DataError(f"{keys[key].where}: {key} must be a list of numbers")
        return values or None

    shape, flip, sigmas = map(numbers, _POSE_KEYS)
    if not shape or len(shape) != 2 or shape[0] % 1 or shape[1] not in (2, 3):
        raise DataError(f"{keys['kpt_shape'].where}: kpt_shape must be [POINTS, 2] or [POINTS, 3]")
    skeleton = completed(Skeleton(int(shape[0]), shape[1] == 3), keys["kpt_shape"].where)
    skeleton = completed(skeleton._replace(flip=flip), keys["flip_idx"].where) if flip else skeleton
    return completed(skeleton._replace(sigmas=sigmas), keys["kpt_oks_sigmas"].where) if sigmas else skeleton


def _yaml_entries(path: Path) -> Iterator[tuple[str, _Entry]]:
    text = read_text(path, DataError, "a data.yaml").replace("\xa0", " ")
    try:
        loader = _Loader(text)
        document = loader.get_single_node()
        if not isinstance(document, yaml.MappingNode):
            raise DataError(f"{path}: must hold the keys train, val and names")
        for key, node in document.value:
            if isinstance(key.value, str):
                where = f"{path}, line {key.start_mark.line + 1}"
                value = loader.construct_object(node, deep=True)
                if key.value.lower() == "names" and isinstance(value, dict) and len(value) < len(node.value):
                    raise DataError(f"{where}: names gives one number twice")
                yield key.value, _Entry(value, where)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DataError(f"{path}{line}: is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path}: is not valid YAML: {' '.join(str(error).split())}") from None


def _by_key(pairs: Iterable[tuple[str, _Entry]], others: Sequence[str], first_wins: bool) -> dict[str, _Entry]:
    """The splits, under their usual names, and the `others`. Letter case does not count."""
    entries: dict[str, _Entry] = {}
    near_misses = []
    for spelling, entry in pairs:
        key = split_name(spelling.strip()).lower()
        if key in USUAL_SPLITS and spelling.lower() != key and _is_setting(entry.value):
            continue
        if key not in (*USUAL_SPLITS, *others):
            if key != "eval" and (meant := closest(key[:40], _SPELLINGS, 0.8)) and not _is_setting(entry.value):
                near_misses.append((meant, entry.where, f"unknown key {quoted(spelling)}; did you mean {meant!r}?"))
        elif key not in entries or _is_empty(entries[key].value):
            entries[key] = entry
        elif not _is_empty(entry.value) and [*map(split_path, _texts(entry))] != [
            *map(split_path, _texts(entries[key]))
        ]:
            again = f"{quoted(spelling)} is given again, with another value than in {entries[key].where}"
            if not first_wins:
                raise DataError(f"{entry.where}: {again}; delete one")
            warn(entry.where, f"{again}; as in Darknet, the first wins")
    for meant, where, message in near_misses:
        if split_name(meant) not in entries:
            raise DataError(f"{where}: {message}")
        warn(where, message)
    return entries


def _is_empty(value: object) -> bool:
    return value in ("", "null", "Null", "NULL", "None", "~")


def _is_setting(value: object) -> bool:
    """Some files also hold a trainer's options, such as a `training:` block or `validation: true`."""
    return isinstance(value, dict) or (isinstance(value, str) and value.lower() in ("true", "false", "yes", "no"))


def _texts(entry: _Entry) -> list[str]:
    """A value's strings. Aliases can make a small file stand for a huge value, so its size is checked first."""
    value = entry.value
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise DataError(f"{entry.where}: must be one piece of text, or a list of them")
    if sum(map(len, items)) > MAX_TEXT_BYTES:
        raise DataError(f"{entry.where}: its aliases stand for over {MAX_TEXT_BYTES >> 20} MiB of text")
    return items


def _yaml_places(entry: _Entry) -> list[_Entry]:
    texts = _texts(entry)
    if isinstance(entry.value, dict) or len(texts) > _MAX_PLACES:
        raise DataError(f"{entry.where}: must be a path, or a list of up to {_MAX_PLACES:,} paths")
    return [_Entry(text, entry.where) for text in texts if not _is_empty(text)]


def _yaml_names(keys: dict[str, _Entry]) -> NameList | None:
    count = _class_count(keys["nc"]) if "nc" in keys and not _is_empty(keys["nc"].value) else None
    if "names" not in keys:
        return None if count is None else NameList(Unnamed(count), keys["nc"].where)
    names, where = keys["names"]
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or None in names or "" in names:
        raise DataError(f"{where}: names must be a list, or map each number from 0 to a name, and none may be empty")
    if count not in (None, len(names)):
        raise DataError(f"{keys['nc'].where}: nc says {count} classes, but names has {len(names)}")
    return NameList([checked_name(name, where) for name in _texts(_Entry(names, where))], where, described=True)


def _class_count(entry: _Entry) -> int:
    count = number(entry.value) if isinstance(entry.value, str) else None
    if count is None or not 1 <= count <= MAX_CLASSES or count % 1:
        raise DataError(f"{entry.where}: the number of classes must be a whole number from 1 to {MAX_CLASSES:,}")
    return int(count)


def _splits(
    path: Path, entries: dict[str, list[_Entry]], homes: Homes, places: Places, names: NameList | None, root: str = ""
) -> dict[str, Split]:
    if not entries:
        raise DataError(f"{path}: names no train, valid or test images")
    texts = [entry.value for split in entries.values() for entry in split]

    def read(split: list[_Entry], report: Findings) -> Iterator[Record]:
        found = _located(texts, root, homes, places.files, path, report)
        for text, where in split:
            if (place := found[text]) is None:
                raise DataError(f"{where}: cannot find {text[:300]!r}, looking from {homes.own[0].absolute()}")
            yield from places.read(place, report, siblings=[each for each in found.values() if each])

    return {name: Split(functools.partial(read, split), names) for name, split in entries.items()}


def _located(
    texts: list[str], root: str, homes: Homes, files: FolderIndex, path: Path, report: Findings
) -> dict[str, Path | None]:
    """`root` is a `path:` that is not on disk. The data set has moved, so it may be shortened or left out."""
    rooted = [text if split_path(text)[:1] == ("/",) or not root else f"{root}/{text}" for text in texts]
    inside = homes._replace(outside=())
    for spellings, where in ((rooted, inside), (texts, inside), (rooted, homes)):
        found = locate(spellings, where, files, functools.partial(report.remark, path))
        if any(found.values()):
            break
    return {text: found[spelling] for text, spelling in zip(texts, spellings, strict=True)}
