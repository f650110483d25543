"""How each family's outputs become boxes in fractions of the input, and scores."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jdl import ops, ssd

Outputs = Sequence[jax.Array]
Decoded = tuple[jax.Array, jax.Array]
Size = tuple[int, int]


def _fractions(boxes: jax.Array, size: Size) -> jax.Array:
    return boxes / np.array(size[::-1] * 2, np.float32, ndmin=3)


def _without_background(scores: jax.Array) -> jax.Array:
    return scores * (np.arange(scores.shape[2]) > 0).astype(np.float32)[None, None]


def ultralytics(outputs: Outputs, size: Size) -> Decoded:
    """[N, 4 + classes, K], with centres and sizes in pixels."""
    y = outputs[0].swapaxes(1, 2)
    return _fractions(ops.convert_boxes(y[..., :4], "cxcywh", "xyxy"), size), y[..., 4:]


def ultralytics_fractions(outputs: Outputs, size: Size) -> Decoded:
    """Its exports for TensorFlow have centres and sizes in fractions of the input."""
    y = outputs[0].swapaxes(1, 2)
    return ops.convert_boxes(y[..., :4], "cxcywh", "xyxy"), y[..., 4:]


def ultralytics_corners(outputs: Outputs, size: Size) -> Decoded:
    y = outputs[0].swapaxes(1, 2)
    return _fractions(y[..., :4], size), y[..., 4:]


@dataclasses.dataclass(frozen=True)
class EndToEnd:
    """[N, rows, 6]: corners in pixels, a score and a class."""

    classes: int

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        y = outputs[0]
        is_class = y[..., 5:] == np.arange(self.classes, dtype=np.float32)[None, None]
        return _fractions(y[..., :4], size), is_class * y[..., 4:5]


@dataclasses.dataclass(frozen=True)
class Yolov5:
    """[N, K, 5 + classes], with centres and sizes in pixels, and objectness."""

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        y = outputs[0]
        return _fractions(ops.convert_boxes(y[..., :4], "cxcywh", "xyxy"), size), y[..., 4:5] * y[..., 5:]

    def score_bounds(self, outputs: Outputs) -> jax.Array:
        return outputs[0][..., 4]


yolov5 = Yolov5()


@dataclasses.dataclass(frozen=True)
class Yolox:
    """[N, K, 5 + classes], with offsets from the cells' corners and the logarithms of sizes, in strides."""

    strides: tuple[int, ...]

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        y = outputs[0]
        points, steps = ops.grid_points(size, self.strides)
        step = steps[None, :, None].astype(np.float32)
        centred = jnp.concatenate([(y[..., :2] - 0.5) * step + points[None], jnp.exp(y[..., 2:4]) * step], -1)
        return _fractions(ops.convert_boxes(centred, "cxcywh", "xyxy"), size), y[..., 4:5] * y[..., 5:]

    def score_bounds(self, outputs: Outputs) -> jax.Array:
        return outputs[0][..., 4]


@dataclasses.dataclass(frozen=True)
class Distributions:
    """For each stride, one output of scores [N, cells, classes] and one of box logits [N, cells, 4 * bins]."""

    strides: tuple[int, ...]
    scores: tuple[int, ...]
    boxes: tuple[int, ...]

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        scores, logits = (jnp.concatenate([outputs[at] for at in places], 1) for places in (self.scores, self.boxes))
        return ops.decode_anchor_free(logits, scores, size, strides=self.strides)[0].clip(0, 1), scores


def ultraface(outputs: Outputs, size: Size) -> Decoded:
    scores, boxes = outputs
    return boxes, _without_background(scores)


def caffe_ssd(outputs: Outputs, size: Size) -> Decoded:
    """The three inputs of DetectionOutput."""
    codes, probabilities, table = outputs
    priors, variances = table[0].reshape(2, -1, 4)
    boxes = ssd.decode_boxes(codes.reshape(len(codes), -1, 4) * variances[None], priors, variances=(1, 1))
    return boxes, _without_background(probabilities.reshape(*boxes.shape[:2], -1))


def as_they_are(outputs: Outputs, size: Size) -> Decoded:
    boxes, scores = outputs
    return boxes, scores
