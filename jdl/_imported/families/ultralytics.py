"""Ultralytics' exports from YOLOv5u to YOLO26, for every task, and others with their head, such as YOLOv9's."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jdl._graph.onnx_builder import Editor
from jdl._imported import heads
from jdl._imported.branches import Branches, shared_input
from jdl._imported.columns import Columns
from jdl._imported.evidence import Evidence, MisfitError, Size, expect
from jdl._imported.family import Family, Reading, Refitting
from jdl._imported.graph import Graph
from jdl._imported.tables import BoxForm, Table, Unit, is_from_distances, table_of, with_extras, with_labels
from jdl._imported.tails import CellGrid, HeadLevel, by_cell, with_tail
from jdl._modules.trainable import RARE_OBJECT, Refit
from jdl._tasks.anchor_free import ULTRALYTICS_PIXELS, AnchorFree

_PROTOTYPES = 32
_END_TO_END_ROWS = 300


def read(evidence: Evidence) -> Reading:
    expect(len(evidence.sheets) == 1)
    [sheet] = evidence.sheets
    maps = evidence.maps(sheet.output)
    # An end-to-end head has chosen its best rows, and gives each one score and its class.
    match = re.match("....(s+)" if sheet.grid else "....(s)[ic]", sheet.kinds)
    if not match or not maps or any(level.anchors > 1 for level in sheet.grid):
        raise MisfitError
    table = table_of(evidence, sheet, 0, Columns.of(sheet, *match.span(1)))
    expect(is_from_distances(table, sheet), "its boxes are not made of distances to their sides")
    table = with_extras(evidence, table if sheet.grid else with_labels(table, sheet, 5), sheet, match.end())
    said = evidence.graph.metadata.get("task", table.task)
    expect(said == table.task, f"its metadata has the task {said!r}, but its outputs are those of {table.task!r}")
    spec = {"task": table.task, "nms": bool(sheet.grid)}
    if evidence.is_dynamic:
        return Reading(table, spec | {"pad_to_multiple": max(map(evidence.stride_of, maps))})
    return Reading(table, spec)


@dataclasses.dataclass(frozen=True)
class UltralyticsTail:
    """Lays out what `head` decodes as an export does."""

    head: AnchorFree
    form: BoxForm
    rows: int = 0  # of an end-to-end output
    cells_last: bool = True
    point_unit: Unit = "pixels"

    def __call__(self, logits: Sequence[jax.Array], grid: CellGrid) -> jax.Array:
        decode = dataclasses.replace(self.head, strides=(1,)).decode
        # The decoder only passes the prototypes on, so any array can stand in for them.
        boxes, scores, *extras = by_cell(lambda logits, size: decode([*logits, logits[-1]], size)[:3], logits)
        if self.head.task == "obb":
            [xywhr] = extras
            halves, extras = (grid.in_pixels(xywhr[..., :2]), xywhr[..., 2:4] * grid.strides), [xywhr[..., 4:]]
        else:
            near, far = grid.in_pixels(boxes[..., :2]), grid.in_pixels(boxes[..., 2:])
            halves = (near, far) if self.form.corners else ((near + far) / 2, far - near)
        if self.head.task == "pose":
            points = grid.in_pixels(extras[0][..., :2])
            points = points if self.point_unit == "pixels" else points / grid.extent[:, :, None]
            extras = [jax.lax.collapse(jnp.concatenate([points, extras[0][..., 2:]], 3), 2)]
        boxes = jnp.concatenate([each if self.form.unit == "pixels" else each / grid.extent for each in halves], 2)
        if not self.rows:
            table = jnp.concatenate([boxes, scores, *extras], 2)
            return table.swapaxes(1, 2) if self.cells_last else table
        best, places = (each[..., None] for each in jax.lax.top_k(jax.lax.collapse(scores, 1), self.rows))
        cells = jax.lax.div(places, np.int32(scores.shape[2]))
        boxes, *extras = (jnp.take_along_axis(each, cells, 1, mode="clip") for each in (boxes, *extras))
        return jnp.concatenate([boxes, best, (places - cells * scores.shape[2]).astype(best.dtype), *extras], 2)


def metadata_of(head: AnchorFree) -> dict[str, str]:
    """What Ultralytics' own programs read. The writer fills in the names and the size."""
    metadata = {"task": head.task, "stride": str(max(head.strides)), "names": "", "imgsz": ""}
    return metadata | ({"kpt_shape": str(list(head.keypoints))} if head.task == "pose" else {})


def _head(evidence: Evidence, table: Table) -> AnchorFree:
    head = AnchorFree(table.task, tuple(map(evidence.stride_of, evidence.maps(0))), one_to_one=bool(table.labels))
    if table.task != "pose" or not table.extras:
        return head
    keypoints = table.extras.count // table.point_values, table.point_values
    return dataclasses.replace(head, keypoints=keypoints, sigmas=evidence.graph.convention.sigmas)


def refitted(evidence: Evidence, table: Table, refit: Refit, size: Size) -> Graph:
    graph, old = evidence.graph, _head(evidence, table)
    if table.boxes.output or len(graph.outputs) != 1 + bool(table.prototypes):
        raise heads.not_standard(graph)
    rows = evidence.shapes[0][1] if table.labels else 0
    tail = UltralyticsTail(old, table.form, rows, table.boxes.cells_last, table.point_unit)
    others = (table.classes, table.extras.count) if table.extras else (table.classes,)
    levels = heads.proven_levels(evidence, lambda widths: widths[0] % 4 == 0 and widths[1:] == others, tail)

    head = old.for_task(refit.task, refit.skeleton)
    prototypes = graph.outputs[1:] if head.task == old.task else ()
    editor = heads.resized_body(evidence, levels, size, *prototypes)
    levels = heads.with_filters(editor, levels, 1, refit.kept, RARE_OBJECT)
    if head.task != old.task:
        levels, prototypes = _with_new_branches(editor, evidence, levels, head, refit.seed)
        tail = dataclasses.replace(tail, point_unit=table.form.unit)
    elif head.task == "pose":
        levels = heads.with_filters(editor, levels, 2, _keypoint_filters(old.keypoints, head.keypoints), 0)
    is_nhwc = head.task == old.task and table.prototypes == (1, 3)
    logits = tuple(name if is_nhwc else editor.add("Transpose", name, perm=[0, 2, 3, 1]) for name in prototypes)

    # An export with NMS inside has corners before it, but without NMS only an end-to-end head has them.
    is_cut = graph.convention.is_cut
    corners = head.task != "obb" and (bool(rows) or (table.form.corners and not is_cut))
    rows = min(rows, sum(size[0] * size[1] // stride**2 for stride in head.strides))
    tail = dataclasses.replace(tail, head=head, form=table.form._replace(corners=corners), rows=rows)
    stale = ["args"] * is_cut + ["head"] * (head.task != old.task) + ["kpt_shape"]
    stale += ["kpt_names"] * ((head.task, head.keypoints) != (old.task, old.keypoints) or refit.changes(table.classes))
    metadata = {key: value for key, value in graph.metadata.items() if key not in stale} | metadata_of(head)
    spec = {**graph.convention.spec, "task": head.task}
    convention = graph.convention.replace(spec=spec, is_cut=False, sigmas=head.sigmas)
    changes = {"outputs": prototypes, "logits": logits, "metadata": metadata, "convention": convention}
    body = editor.graph.replace(nodes=tuple(editor.nodes), constants=editor.constants, **changes)
    return with_tail(body, levels, tail, editor.names.new("output0") if is_cut else graph.outputs[0])


def _keypoint_filters(old: tuple[int, int], new: tuple[int, int]) -> list[int | None]:
    """As many points as before are taken to be the same ones. Any other number starts from blank filters."""
    pairs = itertools.product(*map(range, new))
    return [point * old[1] + at if new[0] == old[0] and at < old[1] else None for point, at in pairs]


def _with_new_branches(
    editor: Editor[Graph], evidence: Evidence, levels: Sequence[HeadLevel], head: AnchorFree, seed: int
) -> tuple[list[HeadLevel], tuple[str, ...]]:
    """Replaces any task's branches with fresh ones. Returns the levels, and the name of any prototypes."""
    if head.task == "detect":
        return [HeadLevel(stride, maps[:2], channels[:2]) for stride, maps, channels in levels], ()
    bias = np.zeros({"segment": _PROTOTYPES, "pose": math.prod(head.keypoints), "obb": 1}[head.task])
    if head.task == "obb" and levels[0].channels[0] == 4:
        bias += math.pi / 4  # Angles start in the middle of the labels' range. Under a sigmoid, 0 is there already.
    sources = [shared_input(evidence, level) for level in levels]
    branches = Branches(editor, seed)
    hidden = max(sources[0].channels // 4, len(bias))
    result = []
    for at, (source, (stride, maps, channels)) in enumerate(zip(sources, levels, strict=True)):
        new = branches.branch(f"{head.task}/cv4.{at}", source, hidden, bias)
        result.append(HeadLevel(stride, (*maps[:2], new), (*channels[:2], len(bias))))
    if head.task != "segment":
        return result, ()
    return result, (
        editor.add("Identity", branches.prototypes("segment/proto", sources[0], len(bias)), name="output1"),
    )


class InUltralyticsLayout(nnx.Module):
    """Gives the outputs of one of jdl's own networks as an export has them, but with the prototypes in NHWC."""

    def __init__(self, network: nnx.Module, head: AnchorFree) -> None:
        self.network = network
        self.head = head

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        head, outputs = self.head, self.network(x)
        grid = CellGrid.of((x.shape[1], x.shape[2]), head.strides)
        rows = min(_END_TO_END_ROWS, grid.cells.shape[1]) if head.one_to_one else 0
        tail = UltralyticsTail(head, BoxForm(corners=head.one_to_one and head.task != "obb"), rows)
        return [tail(outputs[: 2 + (head.task != "detect")], grid), *outputs[3 : 3 + (head.task == "segment")]]


FAMILY = Family(
    read,
    "[1, 4 + classes + extras, cells] or [1, rows, 6 + extras], with decoded boxes",
    ULTRALYTICS_PIXELS | {"best_class": True},
    is_named_by=lambda metadata: {"names", "stride"} <= metadata.keys(),
    deviation=(0.03, 100),
    refitting=Refitting(refitted, lambda evidence, table: _head(evidence, table).loss),
)
