"""From records to examples: every image is decoded, and every box is measured against its image."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jdl._base.ahead import ahead
from jdl._base.errors import DataError
from jdl._images.reading import check_image
from jdl._tasks import Task
from jdl.data._example import Example, shape_bytes
from jdl.data._records import UNREADABLE, Findings, Object, Record
from jdl_kernels.threads import thread_count

MAX_OBJECTS = 10_000  # in one image

ClassOf = Callable[[int | str], int | None]


def examples_of(
    records: Sequence[Record], class_of: ClassOf, task: Task, report: Findings, stretch_contrast: bool
) -> Iterator[Example]:
    """Checks records and makes examples of them.

    An image with a faulty label is left out whole, as it would teach that the unlabelled object is background.
    """

    def check(record: Record) -> tuple[int, int]:
        return check_image(record.image, stretch_contrast, report.remark)

    with contextlib.closing(ahead(check, records, min(thread_count(), 8))) as sizes:
        for record, size in zip(records, sizes, strict=True):
            if isinstance(size.exception(), DataError):
                report.fault(size.exception())
            elif example := _example(record, size.result(), class_of, task, report):
                yield example


def _example(
    record: Record, size: tuple[float, ...], class_of: ClassOf, task: Task, report: Findings
) -> Example | None:
    if record.objects is None:
        report.remark(record.image, "has no file of labels, so it counts as empty (an empty file says so for sure)")
    objects = record.objects or ()
    stated = record.stated_size or size
    if len(objects) > MAX_OBJECTS:
        report.fault(f"{record.where}: has {len(objects):,} objects, over the limit of {MAX_OBJECTS:,} in an image")
        return None
    if objects and stated != size:
        if not (min(stated) > 0 and math.isclose(stated[0] / stated[1], size[0] / size[1], rel_tol=0.01)):
            report.fault(
                f"{record.where}: is for an image of {stated[0]:g}x{stated[1]:g}, but {record.image} is "
                f"{size[0]}x{size[1]} when upright; was it turned or cropped after it was labelled?"
            )
            return None
        report.remark(record.where, "states another size than its image has; its boxes are scaled to fit")

    sound = UNREADABLE not in objects
    found: dict[object, Object] = {}
    for each in (each for each in objects if each is not UNREADABLE):
        try:
            if (label := class_of(each.label)) is None:
                continue
            if (box := _fractions(each, stated, record.in_pixels, report, task.may_stick_out)) is None:
                continue
            shape = each.shape(stated) if callable(each.shape) else each.shape
            if task.example_field and shape is None and not each.ignored:
                raise DataError(f"is a plain box, and the task needs {task.noun}. For boxes, use --task detect")
            shape = shape if shape is None else task.checked([shape])[0]
        except DataError as error:
            report.fault(f"{each.where}: {error}")
            sound = False
            continue
        if (key := (each.ignored, label, box, shape_bytes(shape))) in found:
            report.remark(each.where, "repeats an earlier box, and is skipped")
        else:
            found[key] = each._replace(label=label, box=box, shape=shape)
    return _gathered(record, list(found.values()), task, stated) if sound else None


def _gathered(record: Record, objects: Sequence[Object], task: Task, size: tuple[float, ...]) -> Example:
    plain, ignored = ([each for each in objects if each.ignored == kind] for kind in (False, True))
    fields: dict[str, Any] = {"is_crowd": [each.is_crowd for each in ignored]}
    if task.example_field:
        fields[task.example_field] = [each.shape for each in plain]
    if ignored and all(each.shape is not None for each in ignored):
        fields["ignored_shapes"] = [each.shape for each in ignored]
    if objects and all(each.area for each in objects):
        fields["areas"] = np.array([each.area for each in (*plain, *ignored)]) / math.prod(size)
    columns = (column for rows in (plain, ignored) for column in ([x.box for x in rows], [x.label for x in rows]))
    return Example(record.image, *columns, **fields)


def _fractions(
    each: Object, size: tuple[float, ...], in_pixels: bool, report: Findings, may_stick_out: bool
) -> tuple[float, ...] | None:
    width, height = size if in_pixels else (1, 1)
    x1, y1, x2, y2 = (value / side for value, side in zip(each.box, (width, height) * 2, strict=True))
    if not in_pixels and max((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1) > 2:
        raise DataError("these look like pixels; cx, cy, w and h must be fractions of the image, from 0 to 1")
    if not (x2 >= x1 and y2 >= y1 and math.isfinite(x1 + y1 + x2 + y2)):
        raise DataError("the box has a negative width or height")
    if x1 == x2 or y1 == y2:
        report.remark(each.where, "the box has no area, and is skipped")
        return None
    if in_pixels and max(each.box) <= 2 and any(value % 1 for value in each.box) and min(size) > 8:
        raise DataError("these look like fractions; this format needs pixels")
    clipped = tuple(float(np.float32(min(max(value, 0), 1))) for value in (x1, y1, x2, y2))
    if clipped[0] >= clipped[2] or clipped[1] >= clipped[3]:
        raise DataError("the box lies outside the image")
    # Tools differ by a pixel in how they count, and round fractions to a few digits.
    if not may_stick_out and max(max(-x1, x2 - 1) - 1.5 / size[0], max(-y1, y2 - 1) - 1.5 / size[1]) > 0.001:
        report.remark(each.where, "the box reaches beyond the image, and is clipped to it")
    return clipped
