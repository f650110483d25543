"""DOTA's label files: a line `x1 y1 x2 y2 x3 y3 x4 y4 name difficult` in pixels for each object."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jdl._base.errors import DataError, quoted
from jdl._base.files import checked_name
from jdl._tasks import Task
from jdl._tasks.task import extent
from jdl.data._records import UNREADABLE, Findings, Object, number, pixels, plain_name

FOLDER = "labelTxt"
_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)


def is_dota(path: Path, lines: Sequence[str]) -> bool:
    """In any other folder, the first line must be a header, or have a name where YOLO's has a number."""
    first = next((line.split("#")[0].strip() for line in lines if line.split("#")[0].strip()), "")
    numbers = [number(word.rstrip(",;")) is not None for word in first.split()[:9]]
    return (
        FOLDER.lower() in map(str.lower, path.parts[-3:-1])
        or bool(_HEADER.match(first))
        or numbers == [*[True] * 8, False]
    )


def objects(path: Path, lines: Sequence[str], task: Task, report: Findings) -> list[Object]:
    texts = {f"{path}, line {index}": line.strip() for index, line in enumerate(lines, 1)}
    wanted = {where: text for where, text in texts.items() if text and text[0] != "#" and not _HEADER.match(text)}
    return [_object(text, where, task, report) for where, text in wanted.items()]


def _object(text: str, where: str, task: Task, report: Findings) -> Object:
    words = re.split(r"\s+#", text)[0].split()
    values = [value for word in words[:8] if (value := pixels(word)) is not None]
    name = words[8:]
    level = number(name.pop()) if len(name) > 1 and number(name[-1]) is not None else 0
    if len(values) < 8 or not name or level not in (0, 1, 2):
        report.fault(f"{where}: expected `x1 y1 x2 y2 x3 y3 x4 y4 name`, and perhaps 0 or 1, found {quoted(text)}")
        return UNREADABLE
    points = np.reshape(values, (4, 2))
    shape = functools.partial(_shape, task, points) if task.example_field else None
    return Object(where, plain_name(checked_name(" ".join(name), where)), extent(points), bool(level), shape=shape)


def _shape(task: Task, points: np.ndarray, size: Sequence[float]) -> Any:
    if task.name == "pose":
        raise DataError("DOTA's labels have no keypoints")
    return task.from_line((points / size).ravel().tolist())[1]
