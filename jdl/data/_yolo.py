"""Darknet's and YOLO's format: for each image a text file, with a line `class cx cy w h` for each object."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jdl._base.errors import DataError, some
from jdl._base.files import MAX_LIST_BYTES, read_lines
from jdl._base.skeleton import Skeleton
from jdl._images.reading import SUFFIXES
from jdl._tasks import task_named
from jdl.data import _dota
from jdl.data._label_lines import LabelLines
from jdl.data._listing import NAME_LISTS, FolderIndex, holds_boxes, is_folder
from jdl.data._paths import darknet_homes, locate
from jdl.data._records import UNREADABLE, USUAL_SPLITS, Findings, NameList, Record, split_name


@dataclasses.dataclass(frozen=True)
class Places:
    """Reads folders of images, and text files that list them."""

    files: FolderIndex
    roots: Sequence[Path] = ()  # of the data set, where a list's paths may start too
    has_keypoints: bool | None = None  # None if no data.yaml says
    skeleton: Skeleton | None = None
    has_names: bool = False  # A data.yaml or a .data file names the classes, so other lists are only checked.

    def read(self, place: Path, report: Findings, siblings: Sequence[Path] = ()) -> Iterator[Record]:
        """`siblings` are the places of all the data set's splits."""
        if self.files.task == "pose" and self.skeleton is None:
            raise DataError(
                f"{place}: keypoints need a data.yaml with `kpt_shape: [POINTS, 2]` or `kpt_shape: [POINTS, 3]`. "
                "For boxes, use --task detect"
            )
        task = task_named(self.files.task, self.skeleton)
        reader = LabelLines(report, task, self.has_keypoints)
        named = list(self._in_folder(place) if is_folder(place) else self._in_list(place, siblings, report))
        label_of = {image: label_file(image, self.files) for image, _ in named}
        owners = collections.defaultdict(list)
        for image, path in label_of.items():
            owners[path].append(image)
        for image, where in named:
            if (path := label_of[image]) is None:
                yield Record(image, where, None)
                continue
            if len(owners[path]) > 1:
                report.fault(f"{image}: {path} could belong to any of {some(owners[path])}; rename them")
                yield Record(image, where, [UNREADABLE])
                continue
            is_dota = False
            try:
                lines = read_lines(path, DataError, "a file of labels")
                is_dota = _dota.is_dota(path, lines)
                objects = _dota.objects(path, lines, task, report) if is_dota else reader.objects(path, lines)
            except DataError as error:
                report.fault(error)
                objects = [UNREADABLE]
            yield Record(image, where, objects, is_dota, None, self._own_names(path, image, report), self.skeleton)
        reader.finish(place)
        if is_folder(place):
            self._report_unused(place, filter(None, owners), report)

    def _own_names(self, label: Path, image: Path, report: Findings) -> NameList | None:
        """The list of classes in the folder of labels, in that of the images, or beside a split's labels/."""
        folders = [label.parent, image.parent]
        if label.parent.name.lower() == "labels":
            folders.append(label.parent.parent)
        try:
            return self.files.class_names(*folders)
        except DataError as error:
            if not self.has_names:
                raise
            report.remark(label.parent, f"its list of classes is not read ({error})")
            return None

    def _in_folder(self, folder: Path) -> Iterator[tuple[Path, str]]:
        return ((image, str(image)) for image in self.files.images(folder))

    def _in_list(self, path: Path, siblings: Sequence[Path], report: Findings) -> Iterator[tuple[Path, str]]:
        def relatives() -> Iterator[str]:
            beside = [
                each for each in self.files.within(path.parent, [".txt"]) if split_name(each.stem) in USUAL_SPLITS
            ]
            for other in {*siblings, *beside} - {path}:
                with contextlib.suppress(DataError):  # It is reported when that split is read.
                    yield from _listed(other).values()

        lines = _listed(path)
        homes = darknet_homes(path, *self.roots)
        found = locate(lines.values(), homes, self.files, functools.partial(report.remark, path), relatives)
        for where, line in lines.items():
            if (image := found[line]) is None:
                report.fault(f"{where}: cannot find the image {line[:300]!r}")
            else:
                yield image, where

    def _report_unused(self, place: Path, labels: Iterable[Path], report: Findings) -> None:
        """Reports files of labels with no image, and what may be an image in a format that jdl does not read."""
        files = self.files
        used = {path.absolute() for path in labels}
        mirror = next(_mirrors(place, files), None)
        folders = [*files.walk(place), *(files.walk(mirror) if mirror else ())]
        texts = [path for folder in folders for path in files.within(folder, [".txt"]) if path.absolute() not in used]
        strangers = [
            path for folder in files.walk(place) if files.within(folder, SUFFIXES) for path in files.strangers(folder)
        ]
        texts = [*filter(_may_hold_labels, texts)]
        labelled = {path.stem for path in texts if holds_boxes(path)}
        for path in [path for path in strangers if path.stem in labelled]:
            report.fault(f"{path}: has labels, but is in no format that jdl reads; convert it to JPEG or PNG")
        report.pass_over(place, [*texts, *strangers], "with no image that jdl reads")


def _listed(path: Path) -> dict[str, str]:
    """By their places."""
    lines = enumerate(map(str.strip, read_lines(path, DataError, "a list of images", MAX_LIST_BYTES)), 1)
    return {f"{path}, line {index}": line for index, line in lines if line and not line.startswith("#")}


def _may_hold_labels(path: Path) -> bool:
    stem = path.stem.lower()
    return not (stem in NAME_LISTS or split_name(stem) in USUAL_SPLITS or stem.startswith(("readme", "licen")))


def _mirrors(folder: Path, files: FolderIndex) -> Iterator[Path]:
    """The folders that have labels/ or DOTA's labelTxt/ where this one has images/ or JPEGImages/."""
    for parts in (folder.parts, folder.absolute().parts):
        for at in reversed(range(len(parts))):
            for name in ("labels", _dota.FOLDER) if parts[at].lower() in ("images", "jpegimages") else ():
                if found := files.find(Path(*parts[:at]), name, *parts[at + 1 :]):
                    yield found


def label_file(image: Path, files: FolderIndex) -> Path | None:
    """Finds an image's labels in the labels/ that mirrors its folder, or else beside it."""
    name = f"{image.stem}.txt"
    found = next(filter(None, (files.find(folder, name) for folder in _mirrors(image.parent, files))), None)
    return found or files.find(image.parent, name)
