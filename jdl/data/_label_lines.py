"""The lines of YOLO's label files: boxes, outlines, rotated boxes, and boxes with keypoints."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jdl._base.errors import DataError, quoted
from jdl._tasks.task import Box, Task
from jdl.data._records import MAX_CLASSES, UNREADABLE, Findings, Object, number


class LabelLines:
    """Reads the files of one split. Whether its outlines could be keypoints shows only in all of them together."""

    def __init__(self, report: Findings, task: Task, has_keypoints: bool | None) -> None:
        self._task = task
        self._report = report
        self._has_keypoints = has_keypoints
        self._outlines: set[tuple[int, bool]] = set()  # their lengths, and whether each fits a box with keypoints

    def objects(self, path: Path, lines: Sequence[str]) -> list[Object]:
        texts = {f"{path}, line {index}": line.split("#")[0].strip() for index, line in enumerate(lines, 1)}
        return [self._object(text, where) for where, text in texts.items() if text]

    def finish(self, place: Path) -> None:
        if self._has_keypoints is None and [fits for _, fits in self._outlines] == [True]:
            raise DataError(
                f"{place}: its long lines may be outlines or boxes with keypoints. Say which with --task, or in a "
                "data.yaml, with `kpt_shape: null` or `kpt_shape: [POINTS, 2]`"
            )

    def _object(self, text: str, where: str) -> Object:
        # Splits on spaces if there are any, and otherwise on commas. A comma within a number is a decimal one.
        words = [word.rstrip(",") for word in text.replace(";", " ").split()]
        words = text.rstrip(",").split(",") if len(words) == 1 else words
        values = [value for word in words if (value := number(word)) is not None]
        try:
            box, shape = self._read(values[1:], where) if len(values) == len(words) >= 5 else (None, None)
        except DataError as error:
            self._report.fault(f"{where}: {error}; found {quoted(text)}")
            return UNREADABLE
        if box is None:
            self._report.fault(
                f"{where}: expected the five numbers `class cx cy w h`, or a class and an outline, found {quoted(text)}"
            )
        elif not 0 <= values[0] < MAX_CLASSES or values[0] % 1:
            self._report.fault(
                f"{where}: the class must be a whole number from 0 to {MAX_CLASSES - 1:,}, not {words[0]}"
            )
        else:
            return Object(where, int(values[0]), box, shape=shape)
        return UNREADABLE

    def _read(self, values: Sequence[float], where: str) -> tuple[Box | None, Any]:
        task = self._task
        if not task.example_field:
            return self._box(values, where), None
        if len(values) == 4:
            raise DataError(f"is a plain box, and the task needs {task.noun}. For boxes, use --task detect")
        is_pose = self._has_keypoints or (self._has_keypoints is None and 2 in values[6::3] and max(values) == 2)
        if is_pose and task.name != "pose":
            raise DataError(f"is a box with keypoints, and the task needs {task.noun}")
        return task.from_line(values)

    def _box(self, values: Sequence[float], where: str) -> Box | None:
        (box, _), rest = self._task.from_line(values[:4]), values[4:]
        if len(rest) == 1:
            if rest[0] < 0 or (rest[0] > 1 and rest[0] % 1):  # neither a score nor a track's number, but an angle
                return None
            self._report.remark(where, "has a sixth column, which is ignored; the first five must be `class cx cy w h`")
        elif len(rest) == 2 and not self._has_keypoints and rest[1] > 1 and rest[1] % 1 == 0:
            self._report.remark(
                where, "has a sixth and a seventh column, such as a score and a track, which are ignored"
            )
            return box
        if len(rest) <= 1 or self._has_keypoints or (self._has_keypoints is None and _have_visibilities(box, rest)):
            return box
        if len(values) % 2:
            return None
        self._outlines.add((len(values), _holds(box, rest)))
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def _have_visibilities(box: Box, values: Sequence[float]) -> bool:
    """Keypoints are often (x, y, 0 or 1 or 2). No outline has a 2, nor an odd number of values."""
    flags = set(values[2::3])
    if len(values) % 3 or not flags <= {0, 1, 2}:
        return False
    points = [value for index, value in enumerate(values) if index % 3 != 2]
    return 2 in flags or len(values) % 2 == 1 or _holds(box, points)


def _holds(box: Box, values: Sequence[float]) -> bool:
    """Whether the box is in the image, and every point in the box or unlabelled, at (0, 0)."""
    points = [point for point in zip(values[::2], values[1::2], strict=True) if any(point)]
    return (
        min(box) > -0.01 and max(box) < 1.01 and all(box[0] <= x <= box[2] and box[1] <= y <= box[3] for x, y in points)
    )
