"""Pascal VOC: an XML file for each picture, with boxes in pixels that count from 1."""

import dataclasses
import functools
import io
import re
import xml.sax
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import defusedxml
import defusedxml.sax

from jdl._errors import DataError
from jdl._files import MOST_LIST_BYTES, MOST_TEXT_BYTES, read_lines, reading
from jdl.darknet._syntax import quoted
from jdl.data._paths import Files
from jdl.data._records import UNREADABLE, Object, Record, Report, Source, Split, number, plain_name, split_name


def from_folders(root: Path, annotations: Path, pictures: Path, files: Files) -> Source:
    names, sets = files.class_names(root), files.find(root, "ImageSets", "Main") or files.find(root, "ImageSets")
    # The other lists there, such as cat_train.txt, are for classification.
    lists = [path for path in files.within(sets, [".txt"]) if not _is_of_one_class(path)] if sets else []
    splits: dict[str, Any] = {split_name(path.stem): functools.partial(_read_list, path) for path in lists}
    splits = splits or {"all": _read_folder}
    readers = {name: functools.partial(read, annotations, pictures, files) for name, read in splits.items()}
    return Source("Pascal VOC", {name: Split(read, names) for name, read in readers.items()})


def _is_of_one_class(path: Path) -> bool:
    found = re.fullmatch(r".+_(train|val|trainval|test)", path.stem)
    return found is not None and path.with_stem(found[1]).exists()


def _read_list(path: Path, annotations: Path, pictures: Path, files: Files, report: Report) -> Iterable[Record]:
    lines = enumerate(read_lines(path, DataError, "a list of pictures", MOST_LIST_BYTES), 1)
    named = [(line.strip(), f"{path}, line {index}") for index, line in lines if line.strip()]
    return _read(named, annotations, pictures, files, report)


def _read_folder(annotations: Path, pictures: Path, files: Files, report: Report) -> Iterable[Record]:
    places = {path.stem: path for path in (*files.pictures(pictures, 0), *files.within(annotations, [".xml"]))}
    return _read([(stem, str(places[stem])) for stem in sorted(places)], annotations, pictures, files, report)


def _read(
    named: Sequence[tuple[str, str]], annotations: Path, pictures: Path, files: Files, report: Report
) -> Iterator[Record]:
    for name, where in named:
        *folders, stem = name.replace("\\", "/").split("/")
        inner = files.find(pictures, *folders) if folders else None
        picture = files.picture(inner or pictures, stem) or files.find(inner or pictures, stem)
        if picture is None:
            report.fault(f"{where}: {pictures} has no picture called {quoted(stem)}")
            continue
        path = files.find(annotations, *(folders if inner else ()), f"{picture.stem}.xml")
        try:
            yield Record(picture, where, None) if path is None else _record(picture, path, report)
        except DataError as error:
            report.fault(error)


@dataclasses.dataclass
class _Element:
    line: int
    text: str = ""
    children: dict[str, list["_Element"]] = dataclasses.field(default_factory=dict)

    def text_at(self, *tags: str) -> str:
        if not tags:
            return self.text.strip()
        return self.children[tags[0]][0].text_at(*tags[1:]) if tags[0] in self.children else ""


class _TreeWithLines(xml.sax.ContentHandler):
    _locator: Any

    def __init__(self) -> None:
        self.open = [_Element(0)]

    def startElement(self, name: str, attrs: Any) -> None:
        element = _Element(self._locator.getLineNumber())
        self.open[-1].children.setdefault(name.lower(), []).append(element)
        self.open.append(element)

    def characters(self, content: str) -> None:
        self.open[-1].text = (self.open[-1].text + content).lstrip()[:1000]

    def endElement(self, name: str) -> None:
        self.open.pop()


def _parse(path: Path) -> _Element:
    with reading(path, DataError) as file:
        data = file.read(MOST_TEXT_BYTES + 1)
    if len(data) > MOST_TEXT_BYTES:
        raise DataError(f"{path}: over {MOST_TEXT_BYTES >> 20} MiB, which is too large for one picture's annotation")
    tree, source = _TreeWithLines(), xml.sax.InputSource()
    source.setCharacterStream(io.StringIO(_text(data).lstrip()))
    try:
        defusedxml.sax.parse(source, tree)
    except xml.sax.SAXParseException as error:
        raise DataError(f"{path}, line {error.getLineNumber()}: is not valid XML: {error.getMessage()}") from None
    except defusedxml.DefusedXmlException:
        raise DataError(f"{path}: declares or refers to XML entities, which jdl does not read") from None
    if "annotation" not in tree.open[0].children:
        raise DataError(f"{path}: is not a Pascal VOC file: it has no <annotation>")
    return tree.open[0].children["annotation"][0]


def _text(data: bytes) -> str:
    """Editors change a file's encoding and leave its declaration, so that counts only if UTF-8 fails."""
    declared = re.search(rb"encoding=[\"']([\w-]+)", data[:100])
    first = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    for encoding in (first, declared[1].decode() if declared else first):
        try:
            return data.decode(encoding)
        except (UnicodeError, LookupError):
            continue
    return data.decode("cp1252", "replace")


def _record(picture: Path, path: Path, report: Report) -> Record:
    root = _parse(path)
    width, height = (number(root.text_at("size", side)) for side in ("width", "height"))
    objects = [_object(each, f"{path}, line {each.line}", report) for each in root.children.get("object", [])]
    return Record(picture, str(path), objects, True, (width, height) if width and height else None)


def _object(element: _Element, where: str, report: Report) -> Object:
    tags, name = ("xmin", "ymin", "xmax", "ymax"), plain_name(element.text_at("name"))
    values = [value for tag in tags if (value := number(element.text_at("bndbox", tag))) is not None]
    if len(values) < 4 or not name:
        report.fault(f"{where}: an <object> needs a <name>, and a <bndbox> with numbers in {', '.join(tags)}")
        return UNREADABLE
    x1, y1, x2, y2 = values
    # A box covers the whole of its first pixel. One with min = max is a stray click, and keeps no area.
    box = (x1 - (x1 < x2), y1 - (y1 < y2), x2, y2)
    return Object(where, name, box, element.text_at("difficult").lower() in ("1", "true"))
