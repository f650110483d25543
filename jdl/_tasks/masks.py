"""Instance segmentation. An object's shape is a `Bitmap`, or `Outlines` as it was labelled."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jdl._backend.overlaps import intersection_and_union
from jdl._base.errors import DataError, NotFiniteError
from jdl._images.drawing import Colour
from jdl._images.resizing import Framing, Size, taps
from jdl._tasks.bitmaps import Bitmap, Outlines, RunLengths, outline_of, union
from jdl._tasks.task import Box, Instances, Pair, Task, extent

_STRIDE = 4  # of the prototypes, and so of the masks that the loss takes
_OPACITY = 110  # of 255


class MaskBatch(NamedTuple):
    images: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    masks: np.ndarray


def as_shapes(masks: Iterable[Bitmap | Outlines]) -> np.ndarray:
    return np.fromiter(masks, object)


class Segmentation(Task):
    name = "segment"
    noun = "masks"
    example_field = "masks"
    result_field = "cropped_masks"
    batch = MaskBatch
    extras = ", coefficients [N, K, M] and prototypes [N, h, w, M]"
    overlap_name = "mask IoU"
    coco_type = "segm"

    def fits(self, extras: Sequence[tuple[int, ...]]) -> bool:
        return [*map(len, extras)] == [1, 3] and extras[0][0] == extras[1][2]

    def decoded(self, found: Instances, shared: Sequence[np.ndarray], view: Framing) -> Instances:
        """Resizes the logits inside each box to the image's pixels. An object whose mask is empty is dropped."""
        [prototypes] = shared
        down, across = _resizers(prototypes.shape[:2], view)
        windows = np.ceil(found.boxes).clip(0, view.image[::-1] * 2).astype(int).tolist()
        masks = []
        for (left, top, right, bottom), coefficients in zip(windows, found.shapes, strict=True):
            # After a matrix product, BLAS's threads would spin, and halve the speed of the next image's network.
            logits = np.einsum("hwm,m->wh", prototypes[down.span(top, bottom), across.span(left, right)], coefficients)
            if not np.isfinite(logits).all():
                raise NotFiniteError
            masks.append(Bitmap(down.resized(across.resized(logits, left, right).T, top, bottom) > 0, left, top))
        return found.replace(shapes=as_shapes(masks)).take(np.array([each.pixels.any() for each in masks], bool))

    def joined(self, pieces: Instances) -> Instances:
        return super().joined(pieces).replace(shapes=as_shapes([union(list(pieces.shapes))]))

    def moved(self, shapes: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> np.ndarray:
        return as_shapes(each.moved(scale, offset) for each in shapes)

    def in_view(self, objects: Instances, size: Size) -> Instances:
        """An object that is cut gets the box of the part that is left."""
        masks = [each.rendered(size) for each in objects.shapes]
        boxes = super().in_view(objects, size).boxes
        for at in np.flatnonzero((np.abs(boxes - objects.boxes) > 0.5).any(1)):
            rows, columns = masks[at].trimmed().window
            boxes[at] = columns.start, rows.start, columns.stop, rows.stop
        return objects.replace(boxes=boxes, shapes=as_shapes(masks))

    def targets(self, objects: Instances, size: Size) -> np.ndarray:
        """A cell is set if at least half of its pixels are."""
        height, width = (-(-side // _STRIDE) for side in size)
        cells = np.zeros((len(objects), height, width), bool)
        for target, mask in zip(cells, objects.shapes, strict=True):
            mask = mask.rendered(size)
            pixels = np.pad(mask.pixels, [(span.start % _STRIDE, -span.stop % _STRIDE) for span in mask.window])
            blocks = pixels.reshape(len(pixels) // _STRIDE, _STRIDE, pixels.shape[1] // _STRIDE, _STRIDE)
            counts = blocks.sum(1, np.uint8).sum(2)
            window = tuple(slice(span.start // _STRIDE, -(-span.stop // _STRIDE)) for span in mask.window)
            target[window] = 2 * counts >= _STRIDE**2
        return cells

    def from_targets(self, targets: np.ndarray, size: Size) -> np.ndarray:
        return as_shapes(Bitmap(each, step=(_STRIDE, _STRIDE)).trimmed() for each in targets)

    def overlaps(self, found: Instances, truths: Instances, size: Size) -> np.ndarray:
        ours, theirs = ([each.rendered(size) for each in objects.shapes] for objects in (found, truths))
        our_areas, their_areas = ([np.count_nonzero(each.pixels) for each in masks] for masks in (ours, theirs))
        result = np.zeros((len(ours), len(theirs)))
        touching, _ = intersection_and_union(_frames(ours)[:, None], _frames(theirs)[None])
        for i, j in np.argwhere(touching > 0).tolist():
            spans = zip(ours[i].window, theirs[j].window, strict=True)
            window = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in spans]
            shared = int(np.count_nonzero(ours[i].within(*window) & theirs[j].within(*window)))
            result[i, j] = shared / max(int(our_areas[i] + their_areas[j]) - shared, 1)
        return result

    def coco_stand_in(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        x, y, width, height = entry["bbox"]
        return {"segmentation": [[x, y, x + width, y, x + width, y + height, x, y + height]]}

    def draw(self, canvas: Image.Image, objects: Instances, labels: Sequence[str], colours: Sequence[Colour]) -> None:
        """Tints each mask and traces its edge. The smaller ones lie on top."""
        masks = [each.rendered(canvas.size[::-1]) for each in objects.shapes]
        width = max(1, round(max(canvas.size) / 640))
        for mask, colour in sorted(zip(masks, colours, strict=True), key=lambda pair: -pair[0].pixels.size):
            padded = np.pad(mask.pixels, width)
            gap = 2 * width
            inner = (padded[gap:] & padded[:-gap])[:, width:-width] & (padded[:, gap:] & padded[:, :-gap])[width:-width]
            opacity = (mask.pixels * np.where(inner, _OPACITY, 255)).astype(np.uint8)
            if opacity.size:
                canvas.paste(colour, (int(mask.left), int(mask.top)), Image.fromarray(opacity))
        super().draw(canvas, objects, labels, colours)

    def from_line(self, values: Sequence[float]) -> tuple[Box, Any]:
        if len(values) < 6 or len(values) % 2:
            raise DataError("a mask needs `class x1 y1 x2 y2 x3 y3 ...`, with at least three points")
        points = np.reshape(values, (-1, 2))
        return extent(points), points

    def from_coco(self, entry: Mapping[str, Any], corners: np.ndarray, size: Pair) -> Any:
        given = entry.get("segmentation")
        if isinstance(given, dict):
            runs = RunLengths.parsed(given.get("counts"), given.get("size"))
            if abs(runs.size[1] / runs.size[0] * size[1] / size[0] - 1) > 0.01:
                raise DataError(f"its mask has the size {list(runs.size)}, which is not its image's [height, width]")
            return runs
        if not given or not isinstance(given, list):
            raise DataError("has no segmentation")
        try:
            parts = [np.array(part, float).reshape(-1, 2) / size for part in given]
        except (ValueError, TypeError):
            raise DataError("segmentation must be a list of polygons, each [x1, y1, x2, y2, ...]") from None
        return _checked([part for part in parts if len(part) > 2] or parts)  # Fewer points enclose nothing.

    def checked(self, shapes: Any) -> Any:
        return tuple(map(_checked, shapes))

    def from_example(self, shapes: Any, size: Size) -> np.ndarray:
        def in_pixels(shape: Any) -> Bitmap | Outlines:
            shape = shape.pixels(size) if isinstance(shape, RunLengths) else shape
            if isinstance(shape, np.ndarray) and shape.dtype == bool:
                return Bitmap(shape, step=(size[1] / shape.shape[1], size[0] / shape.shape[0])).trimmed()
            return Outlines([part * size[::-1] for part in (shape if isinstance(shape, list) else [shape])])

        return as_shapes(map(in_pixels, shapes))

    def to_lines(self, found: Instances, size: Size) -> list[np.ndarray]:
        masks = (each.parts[0] if _is_polygon(each) else outline_of(each.rendered(size)) for each in found.shapes)
        return [(points / size[::-1]).ravel() for points in masks]

    def to_coco(self, shape: Any, size: Size) -> dict[str, Any]:
        if isinstance(shape, Outlines):
            # COCO snaps a polygon to fifths of a pixel, so the error of our division by the size must be rounded off.
            return {"segmentation": [part.round(8).ravel().tolist() for part in shape.parts]}
        return {"segmentation": {"size": list(size), "counts": RunLengths.of(shape.rendered(size), size).text()}}

    def to_json(self, shape: Any, size: Size) -> dict[str, Any]:
        return {"mask": self.to_coco(shape, size)["segmentation"]}


def _is_polygon(shape: Bitmap | Outlines) -> bool:
    return isinstance(shape, Outlines) and len(shape.parts) == 1


def _frames(bitmaps: Sequence[Bitmap]) -> np.ndarray:
    windows = (each.window for each in bitmaps)
    return np.array([(x.start, y.start, x.stop, y.stop) for y, x in windows], float).reshape(-1, 4)


def _checked(shape: Any) -> Any:
    if isinstance(shape, RunLengths):
        return shape
    if isinstance(shape, list | tuple) and len(shape) and np.ndim(shape[0]) == 2:
        return [_checked_outline(part) for part in shape]
    array = np.asarray(shape)
    if array.ndim == 2 and array.size and (array.dtype == bool or (array.dtype.kind in "iu" and array.shape[1] != 2)):
        return array.astype(bool, copy=False)
    return _checked_outline(array)


def _checked_outline(given: Any) -> np.ndarray:
    points = np.array(given, float)
    if points.ndim != 2 or points.shape[1] != 2 or len(points) < 3 or not (np.abs(points - 0.5) < 2).all():
        raise DataError("a mask must be a boolean [H, W], or an outline of three or more (x, y) within the image")
    return points


class _Resizer(NamedTuple):
    """Resizes one axis of the prototypes. Each pixel is a weighted sum of a few neighbouring cells."""

    cells: np.ndarray  # [taps, pixels]
    weights: np.ndarray

    def span(self, start: int, end: int) -> slice:
        """Returns the cells that the pixels [start, end) read."""
        return slice(self.cells[0, start], self.cells[-1, end - 1] + 1) if end > start else slice(0, 0)

    def resized(self, rows: np.ndarray, start: int, end: int) -> np.ndarray:
        """Takes a row for each cell of `span`, and returns one for each pixel."""
        rows = np.ascontiguousarray(rows)
        cells = self.cells[:, start:end] - self.span(start, end).start
        terms = (rows[at] * by[:, None] for at, by in zip(cells, self.weights[:, start:end], strict=True))
        return functools.reduce(np.add, terms)


@functools.lru_cache(8)
def _resizers(cells: tuple[int, ...], view: Framing) -> list[_Resizer]:
    """As in Ultralytics, logits are first enlarged just enough for the padding to be whole cells."""
    axes = list(zip(cells, view.canvas, view.place[:2], view.place[2:], view.image, strict=True))
    edges = [(edge * count, side) for count, side, start, length, _ in axes for edge in (start, start + length)]
    factor = next((each for each in (1, 2) if not any(edge * each % side for edge, side in edges)), None)
    resizers = []
    for count, side, start, length, pixels in axes:
        enlarged = count * factor if factor else side
        weights = _blended(np.eye(count, dtype=np.float32), enlarged)
        weights = _blended(weights[start * enlarged // side : (start + length) * enlarged // side], pixels)
        first, last = (weights > 0).argmax(1), count - 1 - (weights[:, ::-1] > 0).argmax(1)
        used = first + np.arange((last - first).max() + 1)[:, None]
        clipped = np.minimum(used, last)
        resizers.append(_Resizer(clipped, weights[np.arange(pixels), clipped] * (used <= last)))
    return resizers


def _blended(rows: np.ndarray, length: int) -> np.ndarray:
    inputs, share = taps(len(rows), length, False, False)
    return rows[inputs[:, 0]] * (1 - share) + rows[inputs[:, 1]] * share
