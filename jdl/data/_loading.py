"""From a path to a checked data set."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from jdl._base import checks
from jdl._base.choices import TASKS
from jdl._base.errors import DataError, counted, some, suggestion, warn
from jdl._base.files import PathLike
from jdl._tasks import task_named
from jdl.data._checking import examples_of
from jdl.data._classes import Alphabetical, ClassMap, Unnamed, check_count, longest, names_in, refuse_twins, renumbered
from jdl.data._dataset import Dataset
from jdl.data._layouts import recognise
from jdl.data._records import Findings, Record, Source, plain_name, split_name


def splits(path: PathLike) -> list[str]:
    """The names of a data set's splits. The usual ones are "train", "val" and "test", however it spells them.

    Args:
        path: a data set in any format that `load` reads.

    Example:
        >>> _ = (tmp_path / "pets.data").write_text("train = a.txt\\nvalid = b.txt")
        >>> jdl.data.splits(tmp_path / "pets.data")
        ['train', 'val']
    """
    return list(recognise(Path(path)).splits)


def load(
    path: PathLike,
    split: str | None = None,
    *,
    task: str = "detect",
    names: Sequence[str] | None = None,
    skip_bad: bool = False,
    skip_unknown: bool = False,
    stretch_contrast: bool = False,
) -> Dataset:
    """Reads one split of a data set, and checks every image and every label in it.

    What has one sensible cure is cured, with a `JdlWarning`: a box with no area is skipped, one that reaches
    beyond its image is clipped, and an image with no file of labels counts as empty.

    Args:
        path: a Darknet .data file or list of images; a YOLO folder or data.yaml; a Pascal VOC folder; a COCO JSON
            file or folder; DOTA's images/ and labelTxt/. The format is recognised.
        split: one of `splits(path)`. It may be left out if there is only one.
        task: what to read: "segment" for masks, "pose" for keypoints, "obb" for rotated boxes, or "detect" for the
            upright box of any label.
        names: the classes to number the objects by, such as a model's. By default, the data set's own.
        skip_bad: leave out the images that have a fault, with a warning, instead of raising.
        skip_unknown: leave out the objects of classes that are not in `names`, with a warning, and keep their images.
        stretch_contrast: spread a 16-bit image's values, from its lowest to its highest, over the whole range.

    Raises:
        DataError: with the file, line and cause of the first fault, and those of the others as its notes.

    Example:
        >>> from PIL import Image
        >>> Image.new("RGB", (64, 48)).save(tmp_path / "a.png")
        >>> _ = (tmp_path / "a.txt").write_text("1 0.5 0.5 0.5 0.25")
        >>> print(jdl.data.load(tmp_path).examples[0].boxes)
        [[0.25  0.375 0.75  0.625]]
    """
    return Labels(path, split, task=task).dataset(names, skip_bad, skip_unknown, stretch_contrast)


class Labels:
    """One split as its files give it, before its images are checked.

    Attributes:
        classes: its own, in order.
        with_parents: for COCO's JSON, the classes together with the empty parent categories.
    """

    def __init__(self, path: PathLike, split: str | None, preferred: Sequence[str] = (), task: str = "detect") -> None:
        """With no `split`, it takes the first of `preferred` that the data set has, or else its only one."""
        checks.choice("data.load", "task", task, TASKS)
        self._task = task
        source = recognise(Path(path), task)
        self._all_splits = {**source.siblings, **source.splits}
        self.split = _chosen(source, split or next((name for name in preferred if name in source.splits), None), path)
        self.splits = list(source.splits)
        is_named = len(source.splits) > 1 or self.split == "train"
        self.title = f"{path} ({source.format}{f', {self.split}' if is_named else ''})"
        self._report = Findings()
        declared = source.splits[self.split].names()
        check_count(declared.names if declared else (), self.title)
        records = list(source.splits[self.split].read(self._report))
        if records and not self._report.faults and all(record.objects is None for record in records):
            raise DataError(f"{self.title}: none of its images has a file of labels; the first is {records[0].image}")
        for folder in source.unread:
            self._report.remark(folder, "its images belong to no split that jdl can read, and are passed over")
        self.with_parents = list(map(plain_name, declared.with_parents)) if declared else []
        beside_labels = longest(record.own_names for record in records)
        if declared is None or (isinstance(declared.names, Unnamed) and beside_labels):
            # A bare count says nothing of the order, so every split's lists are brought into one.
            others = self._all_splits.keys() - {self.split} if beside_labels else ()
            everywhere = itertools.chain(records, *map(self._quietly_read, sorted(others)))
            listed = longest(record.own_names for record in everywhere)
            if declared is None or (listed and len(listed.names) == len(declared.names)):
                declared = listed
        self._records = list(renumbered(records, declared, self._report)) if declared else records
        if declared is None or not declared.names:
            # A class may occur in one split only, and must still have the same number in all.
            others = self._all_splits.keys() - {self.split}
            self.classes = names_in(itertools.chain(records, *map(self._quietly_read, others)), self.title)
        else:
            is_unnamed = isinstance(declared.names, Unnamed)
            self.classes = declared.names if is_unnamed else list(map(plain_name, declared.names))

    def _quietly_read(self, split: str) -> list[Record]:
        try:
            return list(self._all_splits[split].read(Findings()))
        except DataError:  # reported when that split is loaded
            return []

    def other_images(self, *but: str) -> dict[str, list[Path]]:
        """Those of the other splits. VOC's trainval is train and val together, so it is not set against them."""
        if self.split == "trainval":
            but += ("train", "val")
        elif "train" in self._all_splits:
            but += ("trainval",)
        names = [name for name in self._all_splits if name not in (self.split, *but)]
        return {f"the split {name}": [each.image for each in self._quietly_read(name)] for name in names}

    def dataset(
        self, names: Sequence[str] | None, skip_bad: bool, skip_unknown: bool, stretch_contrast: bool
    ) -> Dataset:
        if names is None and isinstance(self.classes, Alphabetical):
            refuse_twins(self.classes, self.title)
        wanted = self.classes if names is None else _checked_names(names)
        class_of = ClassMap(self.classes, wanted, self.title, skip_unknown)
        skeletons = {record.skeleton for record in self._records} - {None}
        skeleton = skeletons.pop() if skeletons else None
        task = task_named(self._task, skeleton)
        examples = list(examples_of(self._records, class_of, task, self._report, stretch_contrast))
        advice = ["To leave out only the objects of unknown classes, use --skip-unknown (skip_unknown=True)."]
        self._report.deliver(self.title, skip_bad, advice if class_of.unknown and not skip_unknown else ())
        if class_of.unknown and skip_unknown:
            counts = some([f"{name} ({count:,})" for name, count in class_of.unknown.most_common()], 20)
            warn(self.title, f"left out {counted(class_of.unknown.total(), 'object')} of unknown classes: {counts}")
        return Dataset(examples, wanted, self.title, stretch_contrast, self._task, skeleton)


def _chosen(source: Source, split: str | None, path: PathLike) -> str:
    if split is None:
        if len(source.splits) != 1:
            raise DataError(f"{path}: say which split to read: {', '.join(source.splits)}")
        return next(iter(source.splits))
    for name in (split, split_name(split)):
        if name in source.splits:
            return name
    raise DataError(f"{path}: has no split {split!r}; {suggestion(split, source.splits)}")


def _checked_names(names: Sequence[str]) -> Sequence[str]:
    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise DataError(f"data.load: names must be a list of class names, not {names!r}")
    check_count(names, "data.load")
    return names if isinstance(names, Alphabetical) else list(map(plain_name, names))
