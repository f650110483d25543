"""Masks, keypoints and rotated boxes, from a decoder to results, labels and scores."""

import dataclasses
import json

import cv2
import faster_coco_eval
import jax.numpy as jnp
import numpy as np
import pytest

import jdl
from jdl.data import Dataset, Example
from tests.support import DATA, REFERENCE, assert_close, needs_reference
from tests.tasks import coco_cases

IMAGE = np.zeros((90, 200, 3), np.uint8)  # In an input of 64x80 it is 36 rows high, below 14 of padding.
BOXES = np.array([[0.1, 0.3, 0.6, 0.7], [0.5, 0.25, 0.95, 0.6]], np.float32)


def predictor(task, boxes, scores, *extras, **options):
    """Its decoder gives these arrays whatever the image."""
    arrays = [jnp.asarray(each, np.float32)[None] for each in (boxes, scores, *extras)]
    options = {"input_shape": (64, 80, 3), "letterbox": "centred"} | options
    return jdl.for_inference(jnp.sin, detector_spec=jdl.DetectorSpec(decode=lambda *_: arrays, task=task, **options))


def test_masks_are_in_the_images_pixels_and_an_empty_one_is_dropped():
    prototypes = np.dstack([*np.random.default_rng(0).normal(size=(2, 16, 20)), np.ones((16, 20))]).astype(np.float32)
    coefficients = np.float32([[1, -1, 0], [0.5, 1, 0], [0, 0, -1]])
    model = predictor("segment", [*BOXES, [0, 0.3, 0.2, 0.5]], [[0.9], [0.8], [0.7]], coefficients, prototypes)
    found = jdl.detect(model, IMAGE)
    assert found.mask.shape == (2, 90, 200)
    y, x = np.indices((90, 200))
    for mask, (x1, y1, x2, y2), own in zip(found.mask, found.xyxy, coefficients, strict=False):
        logits = cv2.resize(cv2.resize(prototypes @ own, (40, 32))[7:25], (200, 90))
        np.testing.assert_array_equal(mask, (logits > 0) & (x >= x1) & (x < x2) & (y >= y1) & (y < y2))
    np.testing.assert_array_equal(found[1].mask, found.mask[1:])
    assert found[:0].mask.shape == (0, 90, 200)
    assert (found.keypoints, found.xywhr) == (None, None)
    rle = json.loads(found.to_json())[0]["mask"]
    np.testing.assert_array_equal(faster_coco_eval.mask.decode(rle), found.mask[0])


def test_masks_of_a_large_image_take_only_their_boxes():
    corners = np.random.default_rng(0).uniform(0.3, 0.6, (300, 2))
    model = predictor(
        "segment", np.c_[corners, corners + 0.03], np.ones((300, 1)), np.ones((300, 1)), np.ones((16, 20, 1)), nms=False
    )
    found = jdl.detect(model, np.zeros((2160, 3840, 3), np.uint8))
    assert len(found) == 300
    assert sum(each.pixels.nbytes for each in found.cropped_masks) < 4e6


def test_keypoints_and_rotated_boxes_leave_the_letterbox():
    points = [[[0.5, 0.5, 0.9], [0.25, 14 / 64, 0.1]]] * 2
    found = jdl.detect(predictor("pose", BOXES, [[0.9], [0.1]], points), IMAGE)
    assert_close(found.keypoints, [[[100, 45, 0.9], [50, 0, 0.1]]])
    assert_close(found.to_dicts()[0]["keypoints"], found.keypoints[0])
    found = jdl.detect(predictor("obb", BOXES[:1], [[0.9]], [[40, 32, 8, 20, 2.5]]), IMAGE)
    assert_close(found.xywhr, [[100, 45, 20, 50, 2.5]])
    corners = cv2.boxPoints(((100, 45), (20, 50), np.degrees(2.5)))
    assert_close(found.xyxy[0], [*corners.min(0), *corners.max(0)])


def test_rotated_nms_is_greedy_by_exact_iou():
    scenes = np.load(DATA / "tasks/rotated-nms.npz")
    for boxes, scores, labels, kept in zip(
        *(scenes[key] for key in ("boxes", "scores", "labels", "kept")), strict=True
    ):
        table = (labels[:, None] == np.arange(labels.max() + 1)) * scores[:, None]
        model = predictor("obb", np.zeros((64, 4)), table, boxes, input_shape=(90, 200, 3))
        for threshold, want in zip(scenes["thresholds"], kept, strict=True):
            found = jdl.detect(model, IMAGE, score_threshold=0, iou_threshold=threshold)
            assert_close(np.sort(found.xywhr, 0), np.sort(boxes[want.astype(bool)], 0))


def test_tiles_join_the_pieces_of_a_mask():
    def bright_part(x, size):
        bright = x[..., 0] > 0.5
        spans = [bright.any(axis) for axis in (1, 2)]
        box = [each.argmax(1) / each.shape[1] for each in spans] + [
            1 - each[:, ::-1].argmax(1) / each.shape[1] for each in spans
        ]
        is_near = bright.mean((1, 2)) > 0.1  # so the whole image misses it
        return jnp.stack(box, 1)[:, None], 0.9 * is_near[:, None, None], jnp.ones((len(x), 1, 1)), x[..., :1] - 0.5

    image = np.zeros((400, 600, 3), np.uint8)
    cv2.ellipse(image, (300, 200), (150, 30), 0, 0, 360, (255, 255, 255), -1)
    spec = jdl.DetectorSpec(input_shape=(100, 100, 3), decode=bright_part, task="segment", align_corners=False)
    found = jdl.detect(jdl.for_inference(lambda x: x, detector_spec=spec), image, tile=100, tile_overlap=0.5)
    assert len(found) == 1
    np.testing.assert_array_equal(found.mask[0], image[..., 0] > 0)


@pytest.mark.parametrize(
    ("task", "extras", "message"),
    [("segment", [np.ones((2, 3)), np.ones((4, 5, 2))], "prototypes"), ("detect", [np.ones((2, 5))], "task 'detect'"),
     ("pose", [np.full((2, 1, 3), np.nan)], "NaN"), ("segment", [np.ones((2, 1)), np.full((4, 5, 1), np.nan)], "NaN")],
)  # fmt: skip
def test_a_decoder_that_does_not_fit_its_task_is_refused(task, extras, message):
    with pytest.raises(jdl.JdlError, match=message):
        jdl.detect(predictor(task, BOXES, [[0.9], [0.8]], *extras), IMAGE)


def test_each_task_is_scored_by_its_own_overlap():
    """Every box is right, but only the first object's shape."""
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    boxes = np.array([[10, 10, 50, 50], [100, 20, 160, 80]])
    outlines = [(square * (box[2:] - box[:2]) + box[:2]) / (200, 90) for box in boxes]
    masks = np.zeros((2, 90, 200), bool)
    masks[0, 10:50, 10:40] = masks[1, 20:80, 100:125] = True
    points = np.array([[[20, 20], [40, 40]], [[110, 30], [150, 70]]])
    cases = [
        ({"masks": outlines}, {"mask": masks}),
        ({"keypoints": points / (200, 90)}, {"keypoints": points + np.array([3, 45])[:, None, None]}),
        ({"corners": outlines}, {"xywhr": np.array([[30, 30, 40, 40, 0.2], [130, 50, 70, 15, 0.8]])}),
    ]
    for truths, shapes in cases:
        dataset = Dataset([Example(IMAGE, boxes / ((200, 90) * 2), [0, 0], **truths)], ["a"])
        found = [jdl.Detections(boxes, np.array([0.8, 0.9]), np.zeros(2, int), **shapes)]
        assert jdl.score(found, dataset).map50 == 0.25
        assert jdl.score(found, dataclasses.replace(dataset, task="detect")).map50 == 1
        with pytest.raises(jdl.DataError, match="the detections have none"):
            jdl.score([jdl.Detections(boxes, np.array([0.8, 0.9]), np.zeros(2, int))], dataset)


def test_evaluate_scores_the_models_task_and_equals_score(tmp_path):
    model = predictor(
        "segment", BOXES, [[0.9], [0.8]], [[1], [-1]], np.linspace(1, -1, 20)[None, :, None].repeat(16, 0)
    )
    masks = jdl.detect(model, IMAGE).mask.copy()
    masks[1, :, :170] = False
    dataset = Dataset([Example(IMAGE, jdl.detect(model, IMAGE).xyxy / ((200, 90) * 2), [0, 0], masks=masks)], ["a"])
    result = jdl.evaluate(model, dataset, coco=True, out=tmp_path)
    assert (result.map50, jdl.evaluate(model, dataset, task="detect").map50) == (0.5, 1)
    assert "mask IoU" in result.protocol
    assert jdl.score([jdl.detect(model, IMAGE)], dataset, coco=True) == result
    with pytest.raises(jdl.DataError, match="has no masks"):
        jdl.evaluate(model, dataclasses.replace(dataset, task="detect"))


@pytest.mark.parametrize("task", ["segment", "pose"])
def test_cocos_protocol_equals_pycocotools(task, tmp_path):
    """tests/tasks/coco_cases.py makes the files, and has pycocotools' scores of them."""
    path, found = coco_cases.write(tmp_path, task)
    scores = jdl.score(found, jdl.data.load(path, task=task), coco=True).coco
    assert scores[:3] == pytest.approx(coco_cases.PYCOCOTOOLS[task], abs=1e-9)


@needs_reference
@pytest.mark.parametrize("name", ["yolo11n-seg", "yolo26n-seg"])
def test_masks_are_ultralytics_own(name):
    folder = REFERENCE / "zoo/tasks" / name
    outputs, want = np.load(folder / "expected.npz"), np.load(folder / "masks.npz")["masks"]
    y, classes = outputs["output_0"][0], 3
    if name == "yolo11n-seg":
        boxes, scores, coefficients = np.split(y.T, [4, 4 + classes], 1)
        boxes = np.asarray(jdl.ops.convert_boxes(boxes, "cxcywh", "xyxy"))
    else:
        boxes, scores, coefficients = y[:, :4], (y[:, 5:6] == np.arange(classes)) * y[:, 4:5], y[:, 6:]
    options = {"input_shape": (128, 160, 3), "best_class": True, "nms": name == "yolo11n-seg", "iou_threshold": 0.7}
    model = predictor("segment", boxes / ((160, 128) * 2), scores, coefficients, outputs["prototypes"][0], **options)
    assert (jdl.detect(model, np.zeros((576, 768, 3), np.uint8)).mask != want).sum() <= 10
