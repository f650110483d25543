"""NMS on boxes with one score each, and across classes, against ONNX Runtime."""

import jax
import numpy as np
import pytest

import jdl
from jdl import ops
from tests.ops.onnx_operator import operator
from tests.support import assert_close

GENERATOR = np.random.default_rng(0)
BOXES = np.sort(GENERATOR.uniform(0, 50, (2, 40, 2, 2)), 2).reshape(2, 40, 4).astype(np.float32)
SCORES = GENERATOR.random((2, 40, 3), np.float32)
LABELS = GENERATOR.integers(-1, 3, (2, 40))
OPTIONS = {"max_detections": 40, "score_threshold": 0.2, "iou_threshold": 0.15}


def assert_selects(selection, scores, labels):
    """`scores` is [N, K, groups], where only the boxes of one group compete."""
    limits = np.array([40]), np.float32([0.15]), np.float32([0.2])
    rows = operator("NonMaxSuppression")(BOXES, scores.transpose(0, 2, 1), *limits)
    for n, got in enumerate(zip(*jax.device_get(selection), strict=True)):
        kept = sorted(rows[rows[:, 0] == n, 2], key=lambda index: -scores[n, index].max())
        assert 3 < len(kept) < (scores[n] > 0.2).sum()
        wanted = BOXES[n, kept], scores[n, kept].max(1), labels[n, kept], kept, [True] * len(kept)
        for field, want, filler in zip(got, wanted, (0, 0, -1, -1, False), strict=True):
            assert_close(field[: len(kept)], want)
            assert (field[len(kept) :] == filler).all()


def test_labelled_boxes_compete_within_their_class_and_padding_is_dropped():
    selection = ops.nms(BOXES, SCORES[..., 0], labels=LABELS, **OPTIONS)
    assert_selects(selection, SCORES[..., :1] * (LABELS[..., None] == np.arange(3)), LABELS)


def test_labelled_boxes_across_classes():
    selection = ops.nms(BOXES, SCORES[..., 0], labels=LABELS, across_classes=True, **OPTIONS)
    assert_selects(selection, SCORES[..., :1] * (LABELS[..., None] >= 0), LABELS)


def test_across_classes_each_box_takes_its_best_class_that_is_a_number():
    scores = np.where(SCORES.min(2, keepdims=True) == SCORES, np.nan, SCORES)
    selection = ops.nms(BOXES, scores, across_classes=True, **OPTIONS)
    assert_selects(selection, SCORES.max(2, keepdims=True), SCORES.argmax(2))


@pytest.mark.exhaustive
def test_one_score_and_no_labels_is_one_class():
    assert_selects(ops.nms(BOXES, SCORES[..., 0], **OPTIONS), SCORES[..., :1], 0 * LABELS)


def test_no_boxes():
    assert ops.nms(BOXES[0, :0], SCORES[0, :0, 0], labels=LABELS[0, :0], max_detections=2).class_id.tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("scores", "labels"), [(SCORES, LABELS), (SCORES[..., 0], LABELS[0]), (SCORES[..., 0], LABELS.astype(float))]
)
def test_mistaken_labels_are_named(scores, labels):
    with pytest.raises(jdl.ShapeError, match=r"need scores and integer labels of shape \(2, 40\)"):
        ops.nms(BOXES, scores, labels=labels)
