"""The images with the most errors, with their labels beside their detections."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from jdl._base.errors import counted
from jdl._images import fonts
from jdl._images.drawing import draw_boxes
from jdl._images.reading import as_bytes
from jdl.data import pixels_of
from jdl.evaluation._darknet import EXCUSED
from jdl.evaluation._errors import Outcome
from jdl.evaluation._report import Report

_PANEL = 640  # pixels on the longer side
_GAP = 8
_LINE = 30
_TEXT = 16
# These stay apart for the colour-blind. Errors come first, so that they lie on top.
_WRONG, _RIGHT, _IGNORED = range(3)
_COLOURS = ("#ff9500", "#56c8ff", "#c8c8c8")
_LEGEND = ("missed or false", "hit", "difficult or a crowd")

_Box = tuple[int, np.ndarray, str]  # its kind, its corners in fractions, and its label


def draw_worst(report: Report) -> bytes:
    """Returns a JPEG."""
    pairs = [_panels(outcome, report) for outcome in report.worst]
    height = _LINE + _GAP + sum(_LINE + left.height + _GAP for left, _ in pairs)
    sheet = Image.new("RGB", (2 * _PANEL + 3 * _GAP, height), "white")
    pen = ImageDraw.Draw(sheet)
    title = "The images with the most errors" if pairs else "No image has an error"
    fonts.write(pen, (_GAP, _GAP), f"{title} at threshold {report.threshold}", _TEXT, "black")
    right = _PANEL + 2 * _GAP
    x: float = right
    for colour, meaning in zip(_COLOURS, _LEGEND, strict=True):
        pen.rectangle((x, _GAP, x + _TEXT, _GAP + _TEXT), colour)
        fonts.write(pen, (x + _TEXT + 6, _GAP), meaning, _TEXT, "black")
        x += fonts.extent(meaning, _TEXT)[0] + 3 * _TEXT
    y = _LINE + _GAP
    for outcome, panels in zip(report.worst, pairs, strict=True):
        captions = (
            f"Truth in {_name(outcome)}: {counted(len(outcome.missed), 'object')}, {outcome.missed.sum():,} missed",
            f"Prediction: {counted(len(outcome.found), 'detection')}, {outcome.false.sum():,} false",
        )
        for x, caption, panel in zip((_GAP, right), captions, panels, strict=True):
            fonts.write(pen, (x, y + _GAP), caption, _TEXT, "black")
            sheet.paste(panel, (x, y + _LINE))
        y += _LINE + panels[0].height + _GAP
    sheet.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return file.getvalue()


def _name(outcome: Outcome) -> str:
    number = f"image {outcome.position}"
    if not isinstance(outcome.example.image, str | os.PathLike):
        return number
    name = Path(outcome.example.image).name
    return fonts.legible(name if len(name) <= 34 else f"{name[:18]}...{name[-13:]}", number)


def _panels(outcome: Outcome, report: Report) -> tuple[Image.Image, Image.Image]:
    def name(label: int) -> str:
        return fonts.legible(report.dataset.names[label], label)

    example = outcome.example
    found = outcome.found
    kinds = np.where(outcome.missed, _WRONG, _RIGHT)
    truths = list(zip(kinds, example.boxes, map(name, example.labels), strict=True))
    truths += [(_IGNORED, box, name(label)) for box, label in zip(example.ignored, example.ignored_labels, strict=True)]
    kinds = np.select([outcome.false, outcome.matches == EXCUSED], [_WRONG, _IGNORED], _RIGHT)
    labels = [f"{name(label)} {score:.2f}" for label, score in zip(found.class_id, found.confidence, strict=True)]
    image = Image.fromarray(as_bytes(pixels_of(example, report.dataset), 3))
    image = ImageOps.contain(image, (_PANEL, _PANEL))
    return _with_boxes(image, truths), _with_boxes(image, list(zip(kinds, found.xyxy, labels, strict=True)))


def _with_boxes(image: Image.Image, boxes: Sequence[_Box]) -> Image.Image:
    boxes = sorted(boxes, key=lambda box: box[0])
    corners = np.reshape([corners for _, corners, _ in boxes], (-1, 4)) * np.tile(image.size, 2)
    image = image.copy()
    draw_boxes(image, corners, [label for _, _, label in boxes], [_COLOURS[kind] for kind, _, _ in boxes])
    return image
