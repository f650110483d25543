"""The decoder of outputs whose boxes the graph has decoded itself, and the proof of their form and scale."""

import dataclasses
import re
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdl import ops
from jdl._imported.columns import Columns, Decoded, Outputs
from jdl._imported.evidence import Evidence, MisfitError, Sheet, Size, count_rows, expect
from jdl._tasks.anchor_free import within_input

Unit = Literal["pixels", "fractions"] | int  # A number is the length that stands for the whole of either side.


def _extent(unit: Unit, size: Size) -> tuple[int, int]:
    """The input's width and height in that unit."""
    return size[::-1] if unit == "pixels" else (1, 1) if unit == "fractions" else (unit, unit)


class BoxForm(NamedTuple):
    corners: bool  # or else the centre and the size
    unit: Unit = "pixels"
    y_first: bool = False


@dataclasses.dataclass(frozen=True)
class Table:
    """A row for each box. With `labels`, a row has one score and its class, and otherwise a score for each class."""

    boxes: Columns
    form: BoxForm
    scores: Columns
    classes: int
    objectness: Columns | None = None
    labels: Columns | None = None
    has_logits: bool = False  # the scores still need their sigmoid
    has_background: bool = False
    task: str = "detect"
    extras: Columns | None = None  # mask coefficients, keypoints or the angle
    point_values: int = 0  # 2, or 3 with a confidence
    point_unit: Unit = "pixels"
    prototypes: tuple[int, int] | None = None  # their output, and the axis of its channels

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        boxes = self.boxes(outputs, size)
        boxes = boxes[..., np.array([1, 0, 3, 2])] if self.form.y_first else boxes
        extent = np.array(_extent(self.form.unit, size) * 2, np.float32, ndmin=3)
        scores = self._scores(outputs, size)
        if self.task == "obb" and self.extras:
            sides = np.array(size[::-1] * 2, np.float32, ndmin=3)
            rotated = jnp.concatenate([boxes * (sides / extent), self.extras(outputs, size)], -1)
            return ops.rotated_bounds(rotated) / sides, scores, rotated
        boxes = (boxes if self.form.corners else ops.convert_boxes(boxes, "cxcywh", "xyxy")) / extent
        if self.extras is None:
            return boxes, scores
        extras = self.extras(outputs, size)
        if self.prototypes:
            output, axis = self.prototypes
            return boxes, scores, extras, within_input(jnp.moveaxis(outputs[output], axis, -1), size)
        divisors = np.array((*_extent(self.point_unit, size), 1)[: self.point_values], np.float32, ndmin=4)
        return boxes, scores, extras.reshape(*extras.shape[:2], -1, self.point_values) / divisors

    def _scores(self, outputs: Outputs, size: Size) -> jax.Array:
        scores = self.scores(outputs, size)
        scores = jax.nn.sigmoid(scores) if self.has_logits else scores
        if self.labels:
            labels = self.labels(outputs, size)
            return scores * (labels == np.arange(self.classes, dtype=labels.dtype)[None, None]).astype(scores.dtype)
        if self.objectness:
            return self.objectness(outputs, size) * trained_scores(scores)
        return without_background(scores) if self.has_background else scores

    def score_bounds(self, outputs: Outputs) -> jax.Array | None:
        """Rows with no axis for the images cannot be told apart without the input's size."""
        if self.objectness is None or outputs[self.objectness.output].ndim == 2:
            return None
        return self.objectness(outputs)[..., 0]


def trained_scores(scores: jax.Array) -> jax.Array:
    """YOLOv7 never trains the score of a lone class, which stays at 0.5 everywhere. Objectness then counts alone."""
    if scores.shape[2] > 1:
        return scores
    return jnp.where(jnp.abs(scores - 0.5).max(1, keepdims=True) < 0.1, 1, scores)


def without_background(scores: jax.Array) -> jax.Array:
    return scores * (np.arange(scores.shape[2]) > 0).astype(np.float32)[None, None]


def table_of(evidence: Evidence, boxes: Sheet, start: int, scores: Columns, **options: Any) -> Table:
    """The boxes are the four columns of that sheet from `start` on."""
    options = {"classes": scores.count} | options
    return Table(Columns.of(boxes, start, start + 4), _box_form(evidence, boxes, start), scores, **options)


def with_labels(table: Table, sheet: Sheet, column: int) -> Table:
    classes = int(sheet.probes.zero[:, column].max()) + 1
    expect(0 < classes <= 2**16)
    return dataclasses.replace(table, labels=Columns.of(sheet, column, column + 1), classes=classes)


def with_extras(evidence: Evidence, table: Table, sheet: Sheet, start: int, stop: int | None = None) -> Table:
    """Tells the task from the columns that are neither boxes nor scores."""
    kinds = sheet.kinds[start:stop]
    if not kinds:
        return table
    table = dataclasses.replace(table, extras=Columns.of(sheet, start, stop))
    if re.fullmatch("(dd)+|(dds)+", kinds):
        unit = _unit(evidence, sheet, sheet.probes.zero[:, start : start + 2], "keypoints")
        return dataclasses.replace(table, task="pose", point_values=3 if "s" in kinds else 2, point_unit=unit)
    if len(kinds) == 1 and not table.form.corners and any(node.op == "Cos" for node in evidence.tail(sheet.output)):
        return dataclasses.replace(table, task="obb")
    for output, shape in enumerate(evidence.shapes):
        sizes = list(evidence.maps(output))
        if set(kinds) == {"l"} and len(sizes) == 1 and shape[1:] in ((len(kinds), *sizes[0]), (*sizes[0], len(kinds))):
            axis = 1 if shape[2:] == sizes[0] else 3
            return dataclasses.replace(table, task="segment", prototypes=(output, axis))
    raise MisfitError(f"{len(kinds)} of its columns are neither scores, keypoints, an angle nor mask coefficients")


def is_from_distances(table: Table, sheet: Sheet) -> bool:
    """Whether boxes are made of distances to their four sides: equal logits then leave the centres where they are."""
    columns = slice(table.boxes.start, table.boxes.stop)
    zero, high = (_centres(each[:, columns], table.form.corners) for each in (sheet.probes.zero, sheet.probes.high))
    return bool(np.abs(high - zero).max() < 1e-3 * np.abs(zero).max())


def _centres(boxes: np.ndarray, corners: bool) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2 if corners else boxes[:, :2]


def _box_form(evidence: Evidence, sheet: Sheet, start: int) -> BoxForm:
    """With logits of 0, each box lies on its own cell, so together they cover the input evenly."""
    boxes = sheet.probes.zero[:, start : start + 4].astype(float)
    if not sheet.grid and np.ptp(boxes[:, 0]) == 0:  # A DETR's queries may have no places of their own.
        boxes = sheet.probes.noise[:, start : start + 4].astype(float)
    boxes = boxes[np.isfinite(boxes).all(1)]
    expect(len(boxes) > 1 and np.ptp(boxes[:, :2], axis=0).any(), "its boxes are not decoded")
    # The second corner moves with the first, while a size does not depend on the place.
    (variance, covariance), _ = np.cov(boxes[:, 0] - boxes[:, 1], boxes[:, 2] - boxes[:, 3])
    corners = bool(covariance > 0.4 * variance)
    expect(corners or not sheet.grid or not _has_corner_and_size(sheet, start), "its boxes are a corner and a size")
    centres = _centres(boxes, corners)
    # Cells go along the rows of a map, so x changes more often than y.
    changes = (np.abs(np.diff(centres, axis=0)) > 1e-4 * np.ptp(centres)).sum(0)
    y_first = bool(sheet.grid and changes[1] > 1.5 * changes[0] > 0)
    return BoxForm(corners, _unit(evidence, sheet, centres[:, ::-1] if y_first else centres, "boxes"), y_first)


def _has_corner_and_size(sheet: Sheet, start: int) -> bool:
    """Whether boxes that grow move their first two columns back, which a centre would not do."""
    changes = (sheet.probes.noise - sheet.probes.zero)[:, start : start + 4].astype(float)
    changes = changes[np.isfinite(changes).all(1)]
    correlation = np.corrcoef(changes[:, :2].ravel(), changes[:, 2:].ravel())[0, 1]
    return bool(correlation < -max(0.25, 3 / np.sqrt(len(changes))))  # by chance it is near 0


def _unit(evidence: Evidence, sheet: Sheet, points: np.ndarray, what: str) -> Unit:
    """The unit in which these points, one for each row, have their mean in the middle of the input."""
    sides = np.array(evidence.size[::-1])
    if sheet.grid:  # They may lie at the cells' corners or centres, and the last cells may jut out.
        counts = [count_rows((level,), evidence.size) for level in sheet.grid]
        half_cell = np.average([level.stride for level in sheet.grid], weights=counts) / sides / 2
        lowest, highest = 0.48 - half_cell, 0.52 + half_cell * (sides % sheet.grid[-1].stride > 0)
    else:
        lowest, highest = 0.5 + np.array([-1, 1]) * min(0.1 + len(points) ** -0.5, 0.4)
    units: list[Unit | None] = [evidence.graph.convention.original_size, "pixels", "fractions"]
    for unit in filter(None, units):
        middle = points.mean(0) / _extent(unit, evidence.size)
        if ((lowest <= middle) & (middle <= highest)).all():
            return unit
    raise MisfitError(f"its {what} are neither in pixels of the input nor in fractions of it")
