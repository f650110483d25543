"""Recognises a data set's format and its splits from what lies where."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jdl._base.errors import DataError
from jdl._images.reading import SUFFIXES
from jdl.data import _coco, _descriptions, _voc, _yolo
from jdl.data._classes import longest
from jdl.data._listing import FolderIndex
from jdl.data._records import USUAL_SPLITS, Findings, NameList, Record, Source, Split, split_name


def recognise(path: Path, task: str = "detect") -> Source:
    files = FolderIndex(task)
    if files.find(path) is None:
        raise DataError(f"{path}: no such file or folder")
    source = _from_folder(path, files, depth=2) if path.is_dir() else _from_file(path, files)
    if source is None:
        raise DataError(
            f"{path}: is not a data set that jdl knows. It reads a Darknet .data file or list of images, YOLO's "
            "images/ and labels/ or data.yaml, Pascal VOC's Annotations/ and JPEGImages/, COCO's JSON, and "
            "DOTA's images/ and labelTxt/"
        )
    return source


def _from_file(path: Path, files: FolderIndex) -> Source | None:
    match path.suffix.lower():
        case ".data":
            return _descriptions.from_data_file(path, files)
        case ".yaml" | ".yml":
            return _descriptions.from_yaml(path, files)
        case ".json":
            return _from_json([path], files)
        case ".txt" | ".list" | ".part":
            folder = path.absolute().parent
            if folder.parent.name.lower() == "imagesets" and (voc := _voc_folder(folder.parent.parent, files)):
                name = split_name(path.stem)
                return Source(voc.format, {name: voc.splits[name]}, voc.splits) if name in voc.splits else None
            return _from_places([path], [path.parent], files)
    return None


def _from_folder(root: Path, files: FolderIndex, depth: int) -> Source | None:
    descriptions = files.within(root, [".data"]) or [
        path for path in files.within(root, [".yaml", ".yml"]) if _descriptions.may_describe_data(path)
    ]
    if len(descriptions) > 1:
        raise DataError(f"{root}: holds {' and '.join(path.name for path in descriptions)}; name the one to use")
    if descriptions:
        return _from_file(descriptions[0], files)
    return (
        _voc_folder(root, files)
        or _coco_folder(root, files)
        or _yolo_folder(root, files)
        or (_from_inner_folders(root, files, depth) if depth else None)
    )


def _voc_folder(root: Path, files: FolderIndex) -> Source | None:
    for annotations in filter(None, (files.find(root, *parts) for parts in (["Annotations"], ["labels"], []))):
        if files.within(annotations, [".xml"]):
            images = files.find(root, "JPEGImages") or files.find(root, "images") or root
            return _voc.from_folders(root, annotations, images, files)
    return None


def _coco_folder(root: Path, files: FolderIndex) -> Source | None:
    folders = filter(None, [files.find(root, "annotations"), root])
    paths = [path for folder in folders for path in files.within(folder, [".json"]) if _coco.looks_like_coco(path)]
    # COCO's keypoints lie beside its boxes, in files of their own.
    paths = [path for path in paths if path.name.startswith("person_keypoints_") == (files.task == "pose")] or paths
    return _from_json(paths, files) if paths else None


def _from_json(paths: list[Path], files: FolderIndex) -> Source:
    def name(path: Path) -> str:
        words = map(split_name, path.stem.replace(".", "_").replace("-", "_").split("_"))
        return next((word for word in words if word in USUAL_SPLITS), path.stem)

    return Source("COCO", _distinct((name(path), path, _coco.CocoSplit(path, files)) for path in paths))


def _yolo_folder(root: Path, files: FolderIndex) -> Source | None:
    images = files.find(root, "images") or files.find(root, "JPEGImages")
    homes = [root, *filter(None, [files.find(root, "labels")])]
    texts = [path for path in files.within(root, [".txt"]) if split_name(path.stem) in USUAL_SPLITS]
    if lists := [path for path in texts if not files.images_called(root, path.stem)]:  # test1.txt may label test1.jpg
        return _from_places(lists, homes, files)
    if images and (folders := [path for path in files.folders(images) if split_name(path.name) in USUAL_SPLITS]):
        unread = [
            path for path in (images, *files.folders(images)) if path not in folders and files.within(path, SUFFIXES)
        ]
        return _from_places(folders, homes, files, unread)
    paths = files.images(images) if images else files.within(root, SUFFIXES)
    if label := next(filter(None, (_yolo.label_file(path, files) for path in paths)), None):
        # The folder may be one split of a data set, whose names lie above it.
        above = [path for path in root.absolute().parents[:2] if files.find(path, "labels")]
        names = _names_of(homes, files) or files.class_names(label.parent, *above)
        return Source("YOLO", {"all": Split(functools.partial(_yolo.Places(files).read, images or root), names)})
    return None


def _from_places(places: list[Path], homes: list[Path], files: FolderIndex, unread: Sequence[Path] = ()) -> Source:
    names = _names_of(homes, files)
    read = functools.partial(_yolo.Places(files).read, siblings=places)
    splits = ((split_name(place.stem), place, Split(functools.partial(read, place), names)) for place in places)
    return Source("YOLO", _distinct(splits), unread=unread)


def _names_of(homes: list[Path], files: FolderIndex) -> NameList | None:
    """labelImg puts a classes.txt in each folder of labels."""
    inner = [folder for home in homes[1:] for folder in files.folders(home)]
    return files.class_names(*homes) or longest(map(files.class_names, inner))


def _from_inner_folders(root: Path, files: FolderIndex, depth: int) -> Source | None:
    """A folder for each split, or one data set inside another folder, as in VOCdevkit/VOC2007."""
    folders = files.folders(root)
    usual = [folder for folder in folders if split_name(folder.name) in USUAL_SPLITS]
    found = {folder: source for folder in usual or folders if (source := _from_folder(folder, files, depth - 1))}
    if not found:
        return None
    first = next(iter(found.values()))
    if not usual and len(found) == 1:
        return first
    if not usual or any(len(source.splits) > 1 for source in found.values()):
        raise DataError(f"{root}: holds several data sets ({', '.join(path.name for path in found)}); name one")
    splits = {folder: split for folder, source in found.items() for split in source.splits.values()}
    if first.format != "COCO":
        names = files.class_names(root) or longest(split.names() for split in splits.values())
        splits = {folder: Split(functools.partial(_with_own_names, split), names) for folder, split in splits.items()}
    others = [folder for folder in folders if folder in usual or files.find(folder, "images")]
    unread = [folder for folder in others if folder not in found and any(files.images(folder))]
    named = ((split_name(folder.name), folder, split) for folder, split in splits.items())
    return Source(first.format, _distinct(named), unread=unread)


def _with_own_names(split: Split, report: Findings) -> Iterator[Record]:
    return (record._replace(own_names=record.own_names or split.names()) for record in split.read(report))


def _distinct(splits: Iterable[tuple[str, Path, Split]]) -> dict[str, Split]:
    """Splits that would share a name, like train2014 and train2017, keep those of their files."""
    splits = list(splits)
    names = [name for name, _, _ in splits]
    return {name if names.count(name) == 1 else path.stem: split for name, path, split in splits}
