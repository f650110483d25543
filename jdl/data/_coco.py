"""COCO's JSON: the pictures, the categories and the boxes, as (x, y, width, height) in pixels."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jdl._errors import DataError
from jdl._files import MOST_LIST_BYTES, read_text, reading
from jdl.data._paths import Files
from jdl.data._records import UNREADABLE, Object, Record, Report, Split, number


class CocoSplit(Split):
    """Parses its file only when asked to: COCO's own training split takes a minute."""

    def __init__(self, path: Path, files: Files) -> None:
        self._path, self._files = path, files

    @functools.cached_property
    def _content(self) -> dict[str, list[dict[str, Any]]]:
        try:
            content = json.loads(read_text(self._path, DataError, "COCO annotations", MOST_LIST_BYTES))
        except json.JSONDecodeError as error:
            raise DataError(f"{self._path}, line {error.lineno}: is not valid JSON: {error.msg}") from None
        except RecursionError:
            raise DataError(f"{self._path}: is nested too deeply to be COCO annotations") from None
        for key, fields in _NEEDED.items():
            entries = content.get(key) if isinstance(content, dict) else None
            if not isinstance(entries, list):
                raise DataError(f"{self._path}: is not in COCO's format: it has no list called {key!r}")
            for index, entry in enumerate(entries):
                if not isinstance(entry, dict) or not all(isinstance(entry.get(f), int | float | str) for f in fields):
                    raise DataError(f"{self._path}, {key}[{index}]: needs {' and '.join(fields)}")
            if "id" in fields and len({_id(entry["id"]) for entry in entries}) < len(entries):
                raise DataError(f"{self._path}: two of its {key} have the same id")
        return content

    def _categories(self) -> dict[float | str, str]:
        named = {_id(each["id"]): str(each["name"]) for each in self._content["categories"]}
        return {key: named[key] for key in sorted(named, key=lambda key: (isinstance(key, str), key))}

    def names(self) -> list[str]:
        return list(self._categories().values())

    def read(self, report: Report) -> Iterator[Record]:
        labels = {key: index for index, key in enumerate(self._categories())}
        objects: dict[Any, list[Object]] = {_id(image["id"]): [] for image in self._content["images"]}
        for index, entry in enumerate(self._content["annotations"]):
            where = f"{self._path}, annotations[{index}]"
            if _id(entry["image_id"]) in objects:
                objects[_id(entry["image_id"])].append(_object(entry, where, labels, report))
            else:
                report.fault(f"{where}: no image has the id {entry['image_id']!r}")
        homes = self._homes()
        for index, image in enumerate(self._content["images"]):
            where, picture = f"{self._path}, images[{index}]", self._files.locate(str(image["file_name"]), homes)
            if picture is None:
                report.fault(f"{where}: cannot find the picture {image['file_name']!r}")
                continue
            width, height = (number(str(image.get(side))) for side in ("width", "height"))
            yield Record(picture, where, objects[_id(image["id"])], True, (width, height) if width and height else None)

    def _homes(self) -> list[Path]:
        """Where the pictures may be, the likeliest first."""
        folder, split = self._path.parent, self._path.stem.split("_")[-1]
        roots = [folder, folder.absolute().parent] if folder.absolute().name.lower() == "annotations" else [folder]
        inner = [(split,), ("images", split), (split, "images"), (), ("images",), ("JPEGImages",), ("data",)]
        return [found for parts in inner for root in roots if (found := self._files.find(root, *parts))]


_NEEDED = {"images": ("id", "file_name"), "categories": ("id", "name"), "annotations": ("image_id", "category_id")}


def _id(value: Any) -> float | str:
    """Some tools write 7 in one place and "7" in another."""
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 30 else value


def _object(entry: dict[str, Any], where: str, labels: dict[Any, int], report: Report) -> Object:
    box = [number(str(value)) for value in entry["bbox"]] if isinstance(entry.get("bbox"), list) else []
    values = [value for value in box if value is not None]
    if len(box) != 4 or len(values) != 4:
        report.fault(f"{where}: bbox must be the four numbers [x, y, width, height]")
    elif _id(entry["category_id"]) not in labels:
        report.fault(f"{where}: no category has the id {entry['category_id']!r}")
    else:
        (x, y, width, height), crowd = values, entry.get("iscrowd") in (1, "1")
        return Object(where, labels[_id(entry["category_id"])], (x, y, x + width, y + height), crowd)
    return UNREADABLE


def looks_like_coco(path: Path) -> bool:
    """Judges by the two ends of the file. Captions and keypoints lie beside COCO's own boxes."""
    with reading(path, DataError) as file:
        start = file.read(1 << 16)
        file.seek(max(file.seek(0, 2) - (1 << 16), 0))
        ends = (start + file.read()).replace(b"\0", b"")
    other = path.name.startswith(("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_"))
    has_keys = any(key in ends for key in (b'"categories"', b'"category_id"'))
    return not other and (has_keys or "instances" in path.name or "coco" in path.name)
