"""COCO's JSON: the images, the categories, and the objects in pixels."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jdl._base.errors import DataError
from jdl._base.files import MAX_LIST_BYTES, checked_name, read_json, reading
from jdl._base.skeleton import Skeleton, completed, flip_by_names
from jdl._tasks import Task, task_named
from jdl.data._listing import FolderIndex
from jdl.data._paths import Homes, locate
from jdl.data._records import (
    UNREADABLE,
    Findings,
    NameList,
    Object,
    Record,
    Split,
    flag,
    number,
    pixels,
    turned_bounds,
    turned_corners,
)


class CocoSplit(Split):
    """Parses its file only when asked to: COCO's own training split takes a minute."""

    def __init__(self, path: Path, files: FolderIndex) -> None:
        self._path = path
        self._files = files

    @functools.cached_property
    def _content(self) -> dict[str, list[dict[str, Any]]]:
        content = read_json(self._path, DataError, "COCO annotations", MAX_LIST_BYTES)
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

    def _categories(self, with_parents: bool = False) -> dict[float | str, str]:
        """Roboflow lists the project's name as an empty parent of the classes. It is no class."""
        categories = self._content["categories"]
        parents = set() if with_parents else {str(each.get("supercategory")) for each in categories}
        used = {_id(each["category_id"]) for each in self._content["annotations"]}
        named = {
            _id(each["id"]): checked_name(str(each["name"]), f"{self._path}, categories[{index}]")
            for index, each in enumerate(categories)
            if _id(each["id"]) in used or str(each["name"]) not in parents or each.get("supercategory") == each["name"]
        }
        return {key: named[key] for key in sorted(named, key=lambda key: (isinstance(key, str), key))}

    def names(self) -> NameList:
        listed = list(self._categories(with_parents=True).values())
        return NameList(list(self._categories().values()), str(self._path), described=True, with_parents=listed)

    def read(self, report: Findings) -> Iterator[Record]:
        labels = {key: index for index, key in enumerate(self._categories())}
        skeleton = self._skeleton() if self._files.task == "pose" else None
        task = task_named(self._files.task, skeleton)
        objects: dict[Any, list[Object]] = {_id(image["id"]): [] for image in self._content["images"]}
        for index, entry in enumerate(self._content["annotations"]):
            where = f"{self._path}, annotations[{index}]"
            if _id(entry["image_id"]) in objects:
                objects[_id(entry["image_id"])].append(_object(entry, where, labels, task, report))
            else:
                report.fault(f"{where}: no image has the id {entry['image_id']!r}")
        texts = self._file_names()
        homes = Homes(self._homes(), [self._path.parent / "..", Path()])
        found = locate(texts, homes, self._files, functools.partial(report.remark, self._path), self._relatives)
        for index, image in enumerate(self._content["images"]):
            where = f"{self._path}, images[{index}]"
            path = found[texts[index]]
            if path is None or not texts[index].strip():
                report.fault(f"{where}: cannot find the image {image['file_name']!r}")
                continue
            width, height = (pixels(str(image.get(side))) for side in ("width", "height"))
            size = (width, height) if width and height else None
            yield Record(path, where, objects[_id(image["id"])], True, size, skeleton=skeleton)

    def _skeleton(self) -> Skeleton:
        lists = [each["keypoints"] for each in self._content["categories"] if isinstance(each.get("keypoints"), list)]
        if not (names := [list(map(str, each)) for each in lists if each]):
            raise DataError(f"{self._path}: none of its categories has keypoints; for its boxes, use --task detect")
        if len(counts := {len(each) for each in names}) > 1:
            raise DataError(f"{self._path}: its categories have {sorted(counts)} keypoints, and a model has one number")
        flips = set(map(flip_by_names, names))
        return completed(Skeleton(len(names[0]), flip=flips.pop() if len(flips) == 1 else None), self._path)

    def _file_names(self) -> list[str]:
        return [str(image["file_name"]) for image in self._content["images"]]

    def _relatives(self) -> Iterator[str]:
        """The paths in the files beside this one, if they look for their images in the same place."""
        for path in self._files.within(self._path.parent, [".json"]):
            other = CocoSplit(path, self._files)
            with contextlib.suppress(DataError):  # It is reported when that split is read.
                if path != self._path and other._homes()[:1] == self._homes()[:1] and looks_like_coco(path):
                    yield from other._file_names()

    def _homes(self) -> list[Path]:
        """Where the images may be, the likeliest first."""
        folder = self._path.parent
        split = self._path.stem.split("_")[-1]
        roots = [folder, folder.absolute().parent] if folder.absolute().name.lower() == "annotations" else [folder]
        inner = [(split,), ("images", split), (split, "images"), (), ("images",), ("JPEGImages",), ("data",)]
        return [found for parts in inner for root in roots if (found := self._files.find(root, *parts))]


_NEEDED = {"images": ("id", "file_name"), "categories": ("id", "name"), "annotations": ("image_id", "category_id")}


def _id(value: Any) -> float | str:
    """Normalises an id. Some tools write 7 in one place and "7" in another."""
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 30 else value


def _object(entry: dict[str, Any], where: str, labels: dict[Any, int], task: Task, report: Findings) -> Object:
    box = [pixels(str(value)) for value in entry["bbox"]] if isinstance(entry.get("bbox"), list) else []
    values = [value for value in box if value is not None]
    if len(box) != 4 or len(values) != 4:
        report.fault(f"{where}: bbox must be the four numbers [x, y, width, height]")
    elif _id(entry["category_id"]) not in labels:
        report.fault(f"{where}: no category has the id {entry['category_id']!r}")
    elif (crowd := flag(str(entry.get("iscrowd")))) is None:
        report.fault(f"{where}: iscrowd must be 0 or 1")
    else:
        x, y, width, height = values
        attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else entry  # CVAT's
        if crowd and _is_brushed(entry, attributes):
            crowd = False
            report.remark(where.rpartition(", ")[0], "CVAT marks every mask as a crowd; each is read as one object")
        upright, degrees = (x, y, x + width, y + height), number(str(attributes.get("rotation")))
        found = Object(where, labels[_id(entry["category_id"])], turned_bounds(upright, degrees), crowd, crowd)
        if not task.example_field:
            return found
        has_shape = not crowd or (task.coco_type == "segm" and entry.get("segmentation"))
        shape = functools.partial(task.from_coco, entry, turned_corners(upright, degrees)) if has_shape else None
        return found._replace(shape=shape, area=max(number(str(entry.get("area"))) or 0, 0))
    return UNREADABLE


def _is_brushed(entry: dict[str, Any], attributes: dict[str, Any]) -> bool:
    """CVAT sets iscrowd on any mask that it writes as run lengths. It gives every object the attribute `occluded`."""
    is_cvat = attributes is not entry and "occluded" in attributes
    return is_cvat and isinstance(entry.get("segmentation"), dict) and not flag(str(attributes.get("is_crowd")))


def looks_like_coco(path: Path) -> bool:
    """Judges by the two ends of the file. Captions lie beside COCO's own boxes."""
    with reading(path, DataError) as file:
        start = file.read(1 << 16)
        file.seek(max(file.seek(0, 2) - (1 << 16), 0))
        ends = (start + file.read()).replace(b"\0", b"")
    other = path.name.startswith(("captions_", "image_info_", "stuff_", "panoptic_"))
    # Label Studio's notes.json has categories alone, and a detector's results are a list.
    has_keys = any(key in ends for key in (b'"file_name"', b'"annotations"')) and b'"categor' in ends
    has_keys |= b'"category_id"' in ends and not ends.lstrip().startswith(b"[")
    return not other and (has_keys or "instances" in path.name or "coco" in path.name)
