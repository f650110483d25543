"""The images with the most errors, with their labels beside their detections."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from jdl._base.errors import counted
from jdl._images import fonts
from jdl._images.reading import as_bytes
from jdl._tasks import Instances
from jdl.data import is_path, pixels_of
from jdl.evaluation._darknet import EXCUSED, judge, truths_of
from jdl.evaluation._errors import Outcome
from jdl.evaluation._report import Report

_PANEL = 640  # pixels on the longer side
_GAP = 8
_LINE = 30
_TEXT = 16
# These stay apart for the colour-blind. Errors come first, so that they lie on top.
_WRONG, _RIGHT, _IGNORED = range(3)
_COLOURS = ((255, 149, 0), (86, 200, 255), (200, 200, 200))
_LEGEND = ("missed or false", "hit", "difficult or a crowd")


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
        name = _name(outcome.image.position, report)
        captions = (
            f"Truth in {name}: {counted(len(outcome.missed), 'object')}, {outcome.missed.sum():,} missed",
            f"Prediction: {counted(len(outcome.matches), 'detection')}, {outcome.false.sum():,} false",
        )
        for x, caption, panel in zip((_GAP, right), captions, panels, strict=True):
            fonts.write(pen, (x, y + _GAP), caption, _TEXT, "black")
            sheet.paste(panel, (x, y + _LINE))
        y += _LINE + panels[0].height + _GAP
    sheet.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return file.getvalue()


def _name(position: int, report: Report) -> str:
    number = f"image {position}"
    image = report.dataset.examples[position].image
    if not is_path(image):
        return number
    name = Path(image).name
    return fonts.legible(name if len(name) <= 34 else f"{name[:18]}...{name[-13:]}", number)


def _panels(outcome: Outcome, report: Report) -> tuple[Image.Image, Image.Image]:
    position = outcome.image.position
    example = report.dataset.examples[position]
    whole = Image.fromarray(as_bytes(pixels_of(example, report.dataset), 3))
    left = ImageOps.contain(whole, (_PANEL, _PANEL))
    right = left.copy()

    def draw(panel: Image.Image, objects: Instances, kinds: np.ndarray, has_scores: bool = False) -> None:
        order = np.argsort(kinds, kind="stable")
        objects = objects.take(order).transform(np.divide(panel.size, whole.size))
        names = [fonts.legible(report.dataset.names[label], label) for label in objects.labels.tolist()]
        labels = [f"{name} {score:.2f}" for name, score in zip(names, objects.scores, strict=True)]
        objects.task.draw(panel, objects, labels if has_scores else names, [_COLOURS[kind] for kind in kinds[order]])

    size = whole.height, whole.width
    truths, unscored = truths_of(example, report.task, size)
    found = report.find(position) if report.find else truths.take(slice(0))
    outcome = Outcome.of(judge(position, found, example, report.task, size), report.threshold)
    for others in unscored:
        draw(left, others, np.full(len(others), _IGNORED))
    draw(left, truths, np.where(outcome.missed, _WRONG, _RIGHT))
    kinds = np.select([outcome.false, outcome.matches == EXCUSED], [_WRONG, _IGNORED], _RIGHT)
    draw(right, found.take(slice(len(kinds))), kinds, has_scores=True)
    return left, right
