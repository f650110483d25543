"""Saves detections as a YOLO data set, or as COCO's results."""

import collections
import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jdl
from jdl import inference
from jdl._base.errors import DataError, JdlError, some, warn
from jdl._base.files import MAX_LIST_BYTES, name_lines, read_json, writing, writing_folder
from jdl.cli._images import InputFile, distinct
from jdl.cli._terminal import say

if TYPE_CHECKING:
    from jdl.inference import CompiledDetector

# Takes an image, its (height, width), and its objects.
Saver = Callable[[InputFile, tuple[int, int], "jdl.Detections"], None]

_NOTICE = "These labels are a model's detections, written by jdl detect. Nobody has checked them.\n"


def _names(detector: "CompiledDetector") -> list[str]:
    return list(detector.names or map(str, range(detector.classes)))


@contextlib.contextmanager
def as_yolo(folder: Path, images: Sequence[InputFile], detector: "CompiledDetector") -> Iterator[Saver]:
    """Fills a new folder with images/, labels/ and classes.txt. A data set has no class for an SSD's background."""
    first = int(detector.spec.background)
    labels = dict(zip(images, distinct([image.name.with_suffix(".txt") for image in images]), strict=True))
    with writing_folder(folder) as root:

        def save(image: InputFile, size: tuple[int, int], found: "jdl.Detections") -> None:
            label = root / "labels" / labels[image]
            copy = root / "images" / labels[image].with_suffix(image.name.suffix)
            for path in (label, copy):
                path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(image.path, copy)
            objects = inference.instances_of(found)
            inside = objects.task.in_view(objects, size).boxes
            objects = objects.take((inside[:, 2:] - inside[:, :2] >= [1e-6 * side for side in size[::-1]]).all(1))
            rows = zip(objects.labels - first, objects.task.to_lines(objects, size), strict=True)
            lines = [f"{number} {' '.join(f'{value:.6f}' for value in values)}\n" for number, values in rows]
            if found.keypoints is not None:  # Nothing else says how to read such lines.
                import yaml

                content = {"train": "images", "kpt_shape": found.keypoints.shape[1:], "names": _names(detector)[first:]}
                (root / "data.yaml").write_text(yaml.safe_dump(content, default_flow_style=None))
            if len(lines) < len(found):
                warn(image.path, f"{len(found) - len(lines)} of its boxes hold none of it, and get no label")
            label.write_text("".join(lines))

        (root / "classes.txt").write_bytes(name_lines(_names(detector)[first:]))
        (root / "README.txt").write_text(_NOTICE)
        yield save
    say(f"Wrote the images and their labels to {folder}")


@contextlib.contextmanager
def as_coco(
    path: Path, ids: str | None, images: Sequence[InputFile], detector: "CompiledDetector", classes: Sequence[int]
) -> Iterator[Saver]:
    """`ids` is a file of COCO annotations, whose numbers the images and the `classes` that are looked for take."""
    if path.exists():
        raise JdlError(f"{path}: is there already; name a new file")
    image_ids, category_ids = _from_annotations(ids, images, detector, classes) if ids else _own_ids(images, detector)
    results = []

    def save(image: InputFile, size: tuple[int, int], found: "jdl.Detections") -> None:
        objects = inference.instances_of(found)
        for label, score, corners, shape in zip(
            objects.labels.tolist(), objects.scores, objects.boxes, objects.shapes, strict=True
        ):
            if label >= detector.spec.background:
                x1, y1, x2, y2 = corners.clip(0, size[::-1] * 2).tolist()
                box = [round(each, 3) for each in (x1, y1, x2 - x1, y2 - y1)]
                result = {"image_id": image_ids[image], "category_id": category_ids[label], "bbox": box}
                results.append(result | {"score": float(str(score))} | objects.task.to_coco(shape, size))

    with writing(path) as file:
        yield save
        file.write(json.dumps(results).encode())
    own = "; its ids are the files' names and the classes' numbers, and --coco-ids takes a data set's instead"
    say(f"Wrote the results to {path}{'' if ids else own}")


def _own_ids(images: Sequence[InputFile], detector: "CompiledDetector") -> tuple[dict[InputFile, Any], dict[int, Any]]:
    stems = [image.name.with_suffix("").as_posix() for image in images]
    ids = [*map(int, stems)] if all(stem.isdecimal() for stem in stems) else stems
    if repeated := [each for each, count in collections.Counter(ids).items() if count > 1]:
        raise JdlError(f"--save-coco: several images would have the id {some(repeated)}; give them different names")
    return dict(zip(images, ids, strict=True)), {number: number for number in range(detector.classes)}


def _from_annotations(
    path: str, images: Sequence[InputFile], detector: "CompiledDetector", classes: Sequence[int]
) -> tuple[dict[InputFile, Any], dict[int, Any]]:
    """Matches the images by the ends of their paths, and the classes by name."""
    from jdl.data import match_classes

    content = read_json(path, DataError, "COCO's annotations", MAX_LIST_BYTES)
    listed = collections.defaultdict(list)
    try:
        categories = {str(each["name"]): each["id"] for each in content["categories"]}
        for each in content["images"]:
            parts = Path(each["file_name"].replace("\\", "/")).parts
            listed[parts[-1]].append((parts, each["id"]))
    except (KeyError, TypeError, AttributeError, IndexError):
        raise DataError(f'{path}: is not COCO\'s annotations, with their "images" and "categories"') from None
    image_ids = {image: _id_of(image, listed[Path(image.path).name], path) for image in images}
    owners: dict[str, InputFile] = {}
    for image in images:
        if (first := owners.setdefault(repr(image_ids[image]), image)) is not image:
            raise DataError(f"{path}: {first.path} and {image.path} would both have the id {image_ids[image]!r}")
    names = _names(detector)
    places = match_classes(names, list(categories))
    if unknown := [names[at] for at in classes if places[at] is None and at >= detector.spec.background]:
        raise DataError(
            f"{path}: has no category for the model's {some(unknown, 6)}. "
            "Name the model's classes as it does with --names, or look only for the others with --class"
        )
    ids = list(categories.values())
    return image_ids, {at: ids[place] for at, place in enumerate(places) if place is not None}


def _id_of(image: InputFile, namesakes: Sequence[tuple[Sequence[str], Any]], path: str) -> Any:
    """Takes the listed path that ends most like the image's. If it has folders, at least the last must agree."""
    own = Path(os.path.abspath(image.path)).parts[::-1]  # noqa: PTH100, as resolve() would follow links
    by_length = collections.defaultdict(list)
    for parts, image_id in namesakes:
        length = sum(own[:count] == parts[: -count - 1 : -1] for count in range(1, len(parts) + 1))
        if length >= min(len(parts), 2):
            by_length[length].append(image_id)
    if len(matches := by_length[max(by_length, default=0)]) != 1:
        hint = f"; it has {some(['/'.join(parts) for parts, _ in namesakes])}" if namesakes else ""
        raise DataError(f"{path}: does not list {image.path} exactly once{hint}")
    return matches[0]
