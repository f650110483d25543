"""How closely a rounded model agrees with the original: on its detections, or else on its raw outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.overlaps import plain_iou
from jdl._base.detector import DetectorSpec
from jdl.quantization._shapes import MEASURES, Objects

_COUNTED = 0.1  # Boxes above this score must have a counterpart in the other model.
_KEPT = 0.02  # Boxes above this score can be such a counterpart.
_MAX_BOXES = 1000
_MAX_SHAPES = 32  # An image's masks, keypoints or angles are compared for so many of its best boxes.
_MIN_TOTAL = 1  # of the counted scores in all images
_MAX_SHARE = 0.9  # of all boxes that are counted; an untrained network scores every one


class _Boxes(NamedTuple):
    """An image's best boxes, before NMS."""

    corners: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    rows: np.ndarray  # of the decoder's arrays


class OnDetections:
    """Each box of either model is matched with the other's most similar box of its class.

    Their similarity is the IoU times the ratio of the scores. The agreement is its mean, weighted by score, or the like
    mean of the overlaps of their masks, keypoints or rotated boxes, if that is lower.
    """

    def __init__(self, outputs: Sequence[Any], spec: DetectorSpec) -> None:
        self._spec = spec
        self._measure = MEASURES.get(spec.task)
        self.subject = f"detections and {self._measure.subject}" if self._measure else "detections"
        self._decode = jax.jit(lambda outputs: self._decoded(outputs)[:2])
        self._compare_shapes = jax.jit(self._shape_overlaps)
        self._outputs = outputs
        self._wanted = list(map(self._boxes, outputs))
        scores = [np.asarray(self._decode(each)[1]) for each in outputs]
        self.total = float(sum(each[each > _COUNTED].sum() for each in scores))
        self.finds_nothing = self.total < _MIN_TOTAL
        self.finds_everything = np.mean([each.max(1) > _COUNTED for each in scores]) > _MAX_SHARE

    def _decoded(self, outputs: Any) -> list[jax.Array]:
        decoded = self._spec.decode(outputs, self._spec.input_shape[:2])
        corners, scores, *extras = (jnp.asarray(each[0], np.float32) for each in decoded)
        return [corners, scores[:, int(self._spec.background) :], *extras]

    def _objects(self, decoded: Sequence[jax.Array], rows: jax.Array) -> Objects:
        corners, _, values, *shared = decoded
        return Objects(jax.lax.stop_gradient(corners[rows]), values[rows], shared, self._spec.input_shape[:2])

    def _shape_overlaps(self, wanted: Any, got: Any, rows: jax.Array) -> jax.Array:
        assert self._measure
        return self._measure.overlaps(*map(self._objects, map(self._decoded, (wanted, got)), rows))

    def _boxes(self, outputs: Any) -> _Boxes:
        corners, scores = map(np.asarray, self._decode(outputs))
        rows, classes = np.nonzero(~(scores <= _KEPT))  # with any NaN
        best = np.argsort(-np.nan_to_num(scores[rows, classes], nan=1))[:_MAX_BOXES]
        return _Boxes(corners[rows[best]], scores[rows, classes][best], classes[best], rows[best])

    def errors(self, outputs: Any) -> jax.Array:
        """Relative scores and corners, whose squared changes are weighted by score."""
        corners, scores, *_ = decoded = self._decoded(outputs)
        fixed_corners, fixed = jax.lax.stop_gradient((corners, scores))
        sizes = jnp.tile(jnp.maximum(fixed_corners[:, 2:] - fixed_corners[:, :2], 1e-3), (1, 2))
        weights = jnp.where(fixed > _COUNTED, fixed, 0)
        relative = scores / jnp.maximum(fixed, _COUNTED) * jnp.sqrt(weights)
        errors = [relative, corners / sizes * jnp.sqrt(weights.sum(1))[:, None]]
        if self._measure:
            best, rows = jax.lax.top_k(weights.max(1), min(_MAX_SHAPES, len(weights)))
            shapes = self._measure.errors(self._objects(decoded, rows)).reshape(len(rows), -1)
            errors.append(shapes * jnp.sqrt(best * weights.sum() / (best.sum() + 1e-9))[:, None])
        return jnp.concatenate([each.ravel() for each in errors])

    def error_of(self, outputs: Sequence[Any]) -> float:
        """Returns 1 minus the agreement."""
        sums = np.zeros((2, 2))  # the lost weight and the whole, for the boxes and for their shapes
        for output, original, wanted in zip(outputs, self._outputs, self._wanted, strict=True):
            similarity = _similarity(wanted, got := self._boxes(output))
            for boxes, best in ((wanted, similarity.max(1, initial=0)), (got, similarity.max(0, initial=0))):
                sums[0] += _lost(boxes.scores, best)
            if self._measure and similarity.size:
                count = min(len(similarity), _MAX_SHAPES)
                pairs = np.stack([wanted.rows, got.rows[similarity.argmax(1)]])[:, np.arange(_MAX_SHAPES) % count]
                overlaps = np.asarray(self._compare_shapes(original, output, pairs))
                sums[1] += _lost(wanted.scores[:count], overlaps[:count])
        return float(np.max(sums[:, 0] / np.maximum(sums[:, 1], 1e-9)))


def _lost(scores: np.ndarray, similarity: np.ndarray) -> tuple[float, float]:
    weights = scores * (scores > _COUNTED)
    return weights @ (1 - similarity), weights.sum()


def _similarity(a: _Boxes, b: _Boxes) -> np.ndarray:
    first, second = a.corners[:, None], b.corners[None]
    is_blank = [(each[..., 2:] <= each[..., :2]).any(-1) for each in (first, second)]
    iou = np.where(is_blank[0] & is_blank[1], 1, plain_iou(first, second))
    ratio = np.minimum.outer(a.scores, b.scores) / np.maximum.outer(a.scores, b.scores)
    return iou * ratio * (a.classes[:, None] == b.classes)


class OnOutputs:
    """The error is the root mean square of the outputs' differences, each over the output's standard deviation.

    An output with three axes is a table, whose columns may mix pixels and scores, so each column has its own.
    """

    subject = "raw outputs"

    def __init__(self, outputs: Sequence[Any]) -> None:
        self._wanted = [np.concatenate(each) for each in zip(*map(_floats, outputs), strict=True)]
        self._units = [_unit(each) * np.float32(each[0].size * len(self._wanted)) ** 0.5 for each in self._wanted]
        self.total = float(len(outputs))

    def errors(self, outputs: Any) -> jax.Array:
        return jnp.concatenate([(y / unit).ravel() for y, unit in zip(_floats(outputs), self._units, strict=True)])

    def error_of(self, outputs: Sequence[Any]) -> float:
        triples = zip(zip(*map(_floats, outputs), strict=True), self._wanted, self._units, strict=True)
        squares = sum(np.square((np.concatenate(got) - wanted) / unit).sum() for got, wanted, unit in triples)
        return float(np.sqrt(squares / self.total))


def _floats(outputs: Any) -> list[Any]:
    leaves = jax.tree.leaves(outputs)
    return [each[None].astype(np.float32) for each in leaves if jnp.issubdtype(each.dtype, jnp.floating) and each.size]


def _unit(outputs: np.ndarray) -> np.ndarray:
    """Takes one output for all images, which lie on a new first axis."""
    rows = 2 + int(np.argmax(outputs.shape[2:])) if outputs.ndim == 4 else None
    deviations = outputs.std(rows and (0, 1, rows), keepdims=True)
    return deviations + 1e-4 * np.sqrt(np.square(outputs).mean()) + np.float32(1e-20)
