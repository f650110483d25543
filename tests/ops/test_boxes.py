import itertools

import jax
import numpy as np
import pytest

import jdl
from jdl import DetectorSpec, ops
from jdl._images.resizing import Framing
from jdl.inference import Candidates
from tests import oracles
from tests.support import assert_close, normal


def random_boxes(seed, count):
    corner = normal(seed, count, 2)
    return np.concatenate([corner, corner + abs(normal(seed + 1, count, 2)) + 0.5], 1)


def test_every_conversion():
    same = {"xyxy": [1, 2, 7, 4], "xywh": [1, 2, 6, 2], "cxcywh": [4, 3, 6, 2]}
    for source, target in itertools.product(same, same):
        assert_close(ops.convert_boxes(np.array(same[source]), source, target), same[target])


@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "ciou"])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_all_pairs_at_any_scale(kind, scale):
    a, b = random_boxes(0, 5), random_boxes(2, 7)
    want = [[oracles.overlap(p, q, kind) for q in b] for p in a]
    assert_close(ops.box_iou(a[:, None] * scale, b[None] * scale, kind=kind), want)


def test_the_weight_of_ciou_is_constant_to_the_gradient():
    for a, b in zip(random_boxes(0, 6).astype(float), random_boxes(2, 6).astype(float), strict=True):
        alpha = oracles.overlap(a, b, "alpha")
        ends = [[oracles.overlap(a + sign * step, b, "ciou", alpha) for step in 1e-6 * np.eye(4)] for sign in (1, -1)]
        assert_close(jax.grad(ops.box_iou)(a, b, kind="ciou"), np.subtract(*ends) / 2e-6)


@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "ciou"])
def test_empty_and_padded_boxes_have_finite_gradients(kind):
    odd = [
        [0, 0, 0, 0],
        [1, 1, 1, 3],
        [1, 1, 3, 1],
        [3, 3, 1, 1],
        [0, 0, 1e-12, 1e-12],
        [0, 0, 2e-9, 2e-9],
        [0, 0, 2, 2],
    ]
    boxes = np.array(odd, np.float32)
    value, gradients = jax.value_and_grad(lambda a, b: ops.box_iou(a[:, None], b[None], kind=kind).sum(), (0, 1))(
        boxes, boxes
    )
    assert np.isfinite([value, *np.ravel(gradients)]).all()
    assert_close(ops.box_iou(boxes[:4, None], boxes[None]), np.zeros((4, 7)))


@pytest.mark.parametrize("exponent", [None, 0.6, 0.2])
def test_both_kinds_of_nms_match_the_oracle_with_ties_and_tiny_scores(exponent):
    boxes = random_boxes(0, 60)
    scores = (np.round(abs(normal(2, 60, 3)), 1) * 1e-6).astype(np.float32)
    want = oracles.nms(boxes, scores, 0, 0.1, exponent)
    assert 20 < len(want) < (scores > 0).sum()
    spec = DetectorSpec(input_shape=(1, 1, 3), decode=None, distance_exponent=exponent)
    found = Candidates.above(0, (boxes, scores), spec, Framing.of((1, 1), (1, 1), False)).select(0, 0.1).in_pixels()
    np.testing.assert_array_equal(np.c_[found.boxes, found.labels], [[*boxes[at], label] for at, label in want])
    for count in (7, 200):
        kept = ops.nms(
            boxes, scores, max_detections=count, score_threshold=0, iou_threshold=0.1, distance_exponent=exponent
        )
        assert list(zip(kept.box_index[kept.valid], kept.class_id[kept.valid], strict=True)) == want[:count]
        assert (kept.class_id[~kept.valid] == -1).all()


def test_nms_of_no_boxes():
    assert not ops.nms(np.zeros((2, 0, 4)), np.zeros((2, 0, 3))).valid.any()


def test_mistakes_are_named():
    with pytest.raises(jdl.ShapeError, match=r"pass a\[:, None\]"):
        ops.box_iou(np.zeros((3, 4)), np.zeros((5, 4)))
    with pytest.raises(jdl.ShapeError, match=r"scores \[..., K, classes\]"):
        ops.nms(np.zeros((3, 4)), np.zeros(4))
    with pytest.raises(jdl.ShapeError, match=r"2 anchors need 2 \* \(5 \+ classes\) channels, not 15"):
        ops.decode_yolo(np.zeros((1, 2, 2, 15)), [(1, 1), (2, 2)], 32)
