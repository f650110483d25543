"""Pascal VOC: an XML file for each image, with boxes in pixels that count from 1."""

import dataclasses
import functools
import io
import re
import xml.sax
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import defusedxml
import defusedxml.sax

from jdl._base.errors import DataError, quoted, some
from jdl._base.files import MAX_LIST_BYTES, as_text, checked_name, read_bytes, read_lines
from jdl._images.reading import SUFFIXES
from jdl.data._listing import FolderIndex, folded
from jdl.data._paths import split_path
from jdl.data._records import (
    UNREADABLE,
    Findings,
    Object,
    Record,
    Source,
    Split,
    flag,
    number,
    pixels,
    plain_name,
    split_name,
    turned_bounds,
)

_OTHER_BYTE = re.compile("[\ud800-\udfff]")


def from_folders(root: Path, annotations: Path, images: Path, files: FolderIndex) -> Source:
    names = files.class_names(root)
    sets = files.find(root, "ImageSets", "Main") or files.find(root, "ImageSets")
    # The other lists there, such as cat_train.txt, are for classification.
    lists = [path for path in files.within(sets, [".txt"]) if not _is_of_one_class(path)] if sets else []
    splits: dict[str, Any] = {split_name(path.stem): functools.partial(_read_list, path) for path in lists}
    splits = splits or {"all": _read_folder}
    readers = {name: functools.partial(read, annotations, images, files) for name, read in splits.items()}
    return Source("Pascal VOC", {name: Split(read, names) for name, read in readers.items()})


def _is_of_one_class(path: Path) -> bool:
    found = re.fullmatch(r".+_(train|val|trainval|test)", path.stem)
    return found is not None and path.with_stem(found[1]).exists()


def _read_list(path: Path, annotations: Path, images: Path, files: FolderIndex, report: Findings) -> Iterator[Record]:
    for index, line in enumerate(read_lines(path, DataError, "a list of images", MAX_LIST_BYTES), 1):
        if parts := split_path(line):
            *folders, name = parts
            inner = files.find(images, *folders) if folders and folders[0] != "/" else None
            if folders and not inner and not folders[0].endswith("/") and folded(folders[-1]) != folded(images.name):
                report.fault(f"{path}, line {index}: {images} has no folder {quoted('/'.join(folders))}")
                continue
            home = inner or images
            named = files.images_called(home, name) or list(filter(None, [files.find(home, name)]))
            stem = named[0].stem if named else name
            xml_file = files.find(annotations, *(folders if inner else ()), f"{stem}.xml")
            yield from _read(xml_file, named, home, f"{path}, line {index}", name, files, report)


def _read_folder(annotations: Path, images: Path, files: FolderIndex, report: Findings) -> Iterator[Record]:
    records = list[Record]()
    claimed = set[Path]()
    for path in files.within(annotations, [".xml"]):
        named = files.images_called(images, path.stem)
        records += _read(path, named, images, str(path), path.stem, files, report)
        claimed.update(named)
    claimed.update(record.image for record in records)
    records += [Record(path, str(path), None) for path in files.within(images, SUFFIXES) if path not in claimed]
    report.pass_over(images, files.strangers(images), "with no image that jdl reads")
    inner = [path for folder in files.folders(images) for path in files.images(folder)]
    report.pass_over(images, inner, "in folders inside it")
    yield from sorted(records, key=lambda record: record.image.stem)


def _read(
    path: Path | None, named: list[Path], home: Path, where: str, stem: str, files: FolderIndex, report: Findings
) -> Iterator[Record]:
    """`named` are the images that have the XML file's stem. Its <filename> is often stale, so it comes second."""
    try:
        root = _Element(0) if path is None else _parse(path)
    except DataError as error:
        report.fault(error)
        return
    stated = next((files.find(home, name) for name in split_path(root.text_at("filename"))[-1:]), None)
    stated = stated if stated and stated.suffix.lower() in SUFFIXES else None
    image = named[0] if len(named) == 1 else stated if stated in named or not named else None
    if image is None and named:
        report.fault(f"{where}: could mean any of {some(named)}; give the XML file's <filename>, or rename them")
    elif image is None:
        report.fault(f"{where}: {home} has no image called {quoted(stem)}")
    elif not named and path and files.find(path.parent, f"{image.stem}.xml"):
        report.fault(f"{path}: has no image of its own name, and its <filename> {image.name} has another XML file")
    elif path is None:
        yield Record(image, where, None)
    else:
        if stated not in (None, image):
            report.remark(path, "its <filename> is another image's, but it is read for the one of its own name")
        for other in set(named) - {image}:
            report.remark(other, "is left out, as the XML file of its name is for another image")
        yield _record(image, path, root, report)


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
    data = read_bytes(path, DataError, "one image's annotation")
    text = as_text(data, path, DataError, "XML")
    # Editors change a file's encoding and leave its declaration, so that counts only if the file is not Unicode.
    declared = re.match(r"\s*<\?xml[^>]*encoding=[\"'](?!utf)([\w-]+)", text, re.IGNORECASE | re.ASCII)
    try:
        text = data.decode(declared[1], "replace") if declared and _OTHER_BYTE.search(text) else text
    except (LookupError, UnicodeError):
        raise DataError(f"{path}, line 1: declares an unknown encoding; save the file as UTF-8") from None
    tree = _TreeWithLines()
    source = xml.sax.InputSource()
    source.setCharacterStream(io.StringIO(_OTHER_BYTE.sub("\ufffd", text.lstrip())))
    try:
        defusedxml.sax.parse(source, tree)
    except xml.sax.SAXParseException as error:
        raise DataError(f"{path}, line {error.getLineNumber()}: is not valid XML: {error.getMessage()}") from None
    except defusedxml.DefusedXmlException:
        raise DataError(f"{path}: declares or refers to XML entities, which jdl does not read") from None
    if "annotation" not in tree.open[0].children:
        raise DataError(f"{path}: is not a Pascal VOC file: it has no <annotation>")
    return tree.open[0].children["annotation"][0]


def _record(image: Path, path: Path, root: _Element, report: Findings) -> Record:
    width, height = (pixels(root.text_at("size", side)) for side in ("width", "height"))
    objects = [_object(each, f"{path}, line {each.line}", report) for each in root.children.get("object", [])]
    return Record(image, str(path), objects, True, (width, height) if width and height else None)


def _object(element: _Element, where: str, report: Findings) -> Object:
    tags = ("xmin", "ymin", "xmax", "ymax")
    name = plain_name(checked_name(element.text_at("name"), where))
    values = [value for tag in tags if (value := pixels(element.text_at("bndbox", tag))) is not None]
    if len(values) < 4 or not name:
        report.fault(f"{where}: an <object> needs a <name>, and a <bndbox> with numbers in {', '.join(tags)}")
        return UNREADABLE
    if (is_difficult := flag(element.text_at("difficult"))) is None:
        report.fault(f"{where}: <difficult> must be 0 or 1, not {quoted(element.text_at('difficult'))}")
        return UNREADABLE
    if len(element.children["bndbox"]) > 1:
        report.fault(f"{where}: an <object> has several <bndbox>; give each its own")
        return UNREADABLE
    x1, y1, x2, y2 = values
    # A box covers the whole of its first pixel. One with min = max is a stray click, and keeps no area.
    box = turned_bounds((x1 - (x1 < x2), y1 - (y1 < y2), x2, y2), _rotation(element))
    return Object(where, name, box, is_difficult)


def _rotation(element: _Element) -> float | None:
    """Returns an object's rotation, which CVAT writes as an attribute."""
    attributes = (
        each for group in element.children.get("attributes", []) for each in group.children.get("attribute", [])
    )
    return next((number(each.text_at("value")) for each in attributes if each.text_at("name") == "rotation"), None)
