"""Saves detections as a YOLO data set, or as COCO's results."""

import collections
import contextlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jdl
from jdl._base.errors import DataError, JdlError, some, warn
from jdl._base.files import MAX_LIST_BYTES, read_json, writing, writing_folder
from jdl.cli._detections import rows_of
from jdl.cli._images import Input, distinct
from jdl.cli._terminal import say

if TYPE_CHECKING:
    from jdl.inference import CompiledDetector

Saver = Callable[[Input, Sequence[int], "jdl.Detections"], None]  # takes an image, its (height, width), and its objects

_NOTICE = "These labels are a model's detections, written by jdl detect. Nobody has checked them.\n"


def _names(detector: "CompiledDetector") -> list[str]:
    return list(detector.names or map(str, range(detector.classes)))


@contextlib.contextmanager
def as_yolo(folder: Path, images: Sequence[Input], detector: "CompiledDetector") -> Iterator[Saver]:
    """Fills a new folder with images/, labels/ and classes.txt. A data set has no class for an SSD's background."""
    first = int(detector.spec.background)
    labels = dict(zip(images, distinct([image.name.with_suffix(".txt") for image in images]), strict=True))
    with writing_folder(folder) as root:

        def save(image: Input, size: Sequence[int], found: "jdl.Detections") -> None:
            label = root / "labels" / labels[image]
            copy = root / "images" / labels[image].with_suffix(image.name.suffix)
            for path in (label, copy):
                path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(image.path, copy)
            boxes = (found.xyxy / [*size[::-1], *size[::-1]]).clip(0, 1)
            lines = [
                f"{class_id - first} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"
                for class_id, (x1, y1, x2, y2) in zip(found.class_id, boxes, strict=True)
                if min(x2 - x1, y2 - y1) >= 1e-6
            ]
            if len(lines) < len(found):
                warn(image.path, f"{len(found) - len(lines)} of its boxes hold none of it, and get no label")
            label.write_text("".join(lines))

        (root / "classes.txt").write_text("".join(f"{name}\n" for name in _names(detector)[first:]), "utf-8")
        (root / "README.txt").write_text(_NOTICE)
        yield save
    say(f"Wrote the images and their labels to {folder}")


@contextlib.contextmanager
def as_coco(path: Path, ids: str | None, images: Sequence[Input], detector: "CompiledDetector") -> Iterator[Saver]:
    """`ids` is a file of COCO annotations, whose numbers the images and the classes take."""
    if path.exists():
        raise JdlError(f"{path}: is there already; name a new file")
    image_ids, category_ids = _from_annotations(ids, images, detector) if ids else _own_ids(images, detector)
    results = []
    unknown = collections.Counter[str]()

    def save(image: Input, size: Sequence[int], found: "jdl.Detections") -> None:
        for row in rows_of(found):
            if (category := category_ids.get(row["class_id"])) is None:
                unknown[row["name"]] += 1
                continue
            x1, y1, x2, y2 = (min(max(each, 0), size[1 - at % 2]) for at, each in enumerate(row["box"]))
            box = [round(each, 3) for each in (x1, y1, x2 - x1, y2 - y1)]
            results.append({"image_id": image_ids[image], "category_id": category, "bbox": box, "score": row["score"]})

    with writing(path) as file:
        yield save
        file.write(json.dumps(results).encode())
    if unknown:
        warn(ids, f"has no category for {some(list(unknown))}, so {unknown.total():,} detections are not in {path}")
    own = "; its ids are the files' names and the classes' numbers, and --coco-ids takes a data set's instead"
    say(f"Wrote the results to {path}{'' if ids else own}")


def _own_ids(images: Sequence[Input], detector: "CompiledDetector") -> tuple[dict[Input, Any], dict[int, Any]]:
    stems = [image.name.with_suffix("").as_posix() for image in images]
    ids = [*map(int, stems)] if all(stem.isdecimal() for stem in stems) else stems
    if repeated := [each for each, count in collections.Counter(ids).items() if count > 1]:
        raise JdlError(f"--save-coco: several images would have the id {some(repeated)}; give them different names")
    return dict(zip(images, ids, strict=True)), {number: number for number in range(detector.classes)}


def _from_annotations(
    path: str, images: Sequence[Input], detector: "CompiledDetector"
) -> tuple[dict[Input, Any], dict[int, Any]]:
    """Matches the images by the ends of their paths, and the classes by name."""
    content = read_json(path, DataError, "COCO's annotations", MAX_LIST_BYTES)
    listed = collections.defaultdict(list)
    try:
        categories = {each["name"]: each["id"] for each in content["categories"]}
        for each in content["images"]:
            parts = Path(each["file_name"].replace("\\", "/")).parts
            listed[parts[-1]].append((parts, each["id"]))
    except (KeyError, TypeError, AttributeError, IndexError):
        raise DataError(f'{path}: is not COCO\'s annotations, with their "images" and "categories"') from None
    image_ids = {}
    for image in images:
        own = Path(image.path).absolute().parts
        matches = listed[own[-1]]
        if len(matches) > 1:
            matches = [each for each in matches if each[0] == own[-len(each[0]) :]]
        if len(matches) != 1:
            raise DataError(f"{path}: does not list {image.path} exactly once")
        image_ids[image] = matches[0][1]
    category_ids = {at: categories[name] for at, name in enumerate(_names(detector)) if name in categories}
    if not category_ids:
        raise DataError(f"{path}: none of its categories has the name of one of the model's classes; see --names")
    return image_ids, category_ids
