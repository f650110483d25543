import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdl
from jdl.data import Dataset, Example
from tests.support import REFERENCE, assert_close, needs_reference

IMAGE = np.zeros((6, 10), np.uint8)


def detector(rows, classes):
    """Finds these rows of (class, score, x1, y1, x2, y2) in any image."""
    rows = np.array(rows, np.float32)
    scores = rows[:, 1:2] * (rows[:, :1] == np.arange(classes)[None])
    spec = jdl.DetectorSpec(
        input_shape=(4, 4, 1), decode=lambda *_: (jnp.array(rows[None, :, 2:]), jnp.array([scores]))
    )
    return jdl.for_inference(lambda x: x, detector_spec=spec)


def test_both_protocols_on_a_case_worked_by_hand():
    truths = [[0, 0, 0.2, 0.5], [0.4, 0, 0.6, 0.5], [0.8, 0, 1, 0.5]]
    example = Example(IMAGE, truths, [0, 0, 0], ignored=[[0, 0.6, 0.2, 1]], ignored_labels=[0])
    rows = [
        (0, 0.95, 0, 0.6, 0.2, 1),  # ignored
        (0, 0.9, 0, 0, 0.2, 0.5),  # a hit at any IoU
        (0, 0.8, 0.5, 0.6, 0.9, 0.9),  # false
        (0, 0.7, 0.4, 0, 0.6, 0.31),  # IoU 0.62: a hit at three of COCO's ten thresholds
        (0, 0.0009, 0.8, 0, 1, 0.5),  # too weak to count
        (1, 0.9, 0.8, 0, 1, 0.5),  # a class with no objects
    ]
    result = jdl.evaluate(detector(rows, 2), Dataset([example], ["a", "b"]), coco=True)
    assert_close([*result.ap50, result.map50, result.map50_present], [5 / 9, 0, 5 / 18, 5 / 9])
    loose, strict = (34 + 33 * 2 / 3) / 101, 34 / 101
    assert_close(result.coco[:3], [0.3 * loose + 0.7 * strict, loose, strict])
    assert result.coco.ap == (pytest.approx(result.coco.map), None)
    nothing = jdl.evaluate(detector(rows[4:5], 2), Dataset([example], ["a", "b"]), coco=True)
    assert (nothing.map50, nothing.coco.map) == (0, 0)


def test_coco_counts_weaker_scores_closer_boxes_and_clipped_ones_and_darknets_protocol_does_not():
    example = Example(IMAGE, [[0, 0, 0.2, 0.5], [0.5, 0, 0.8, 1], [0.6, 0, 0.9, 1], [0.9, 0.9, 1, 1]], [0, 1, 1, 2])
    rows = [(0, 0.002, 0, 0, 0.2, 0.5), (1, 0.9, 0.5, 0, 0.8, 1), (1, 0.8, 0.6, 0, 0.9, 1), (2, 0.9, 0.9, 0.9, 1.2, 1)]
    result = jdl.evaluate(detector(rows, 3), Dataset([example], "abc"), coco=True)
    assert_close([result.ap50, result.coco.ap], [[0, 0.5, 0], [1, 1, 1]])


def test_every_image_runs_under_the_callers_settings():
    seen, device = [], jax.devices("cpu")[1]

    class Watched(jdl.Predictor):
        def __call__(self, x):
            y = super().__call__(x)
            seen.append((*y.devices(), jax.default_matmul_precision.value))
            return y

    predictor = Watched(jnp.sin, detector_spec=detector([(0, 1, 0, 0, 1, 1)], 1).detector_spec)
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        jdl.evaluate(predictor, Dataset([Example(IMAGE, [[0, 0, 1, 1]], [0])] * 5, ["a"]))
    assert seen == [(device, "highest")] * 5


def test_a_second_claim_on_a_truth_has_no_second_choice():
    example = Example(IMAGE, [[0, 0, 0.5, 1], [0.1, 0, 0.6, 1]], [0, 0])
    found = jdl.Detections(
        np.array([[0, 0, 0.5, 1], [0.02, 0, 0.52, 1]]), np.array([0.9, 0.8]), np.zeros(2, int), image_size=(1, 1)
    )
    assert jdl.score([found], Dataset([example], "a")).ap50 == (0.5,)


@pytest.mark.parametrize(("is_crowd", "false"), [(True, 2), (False, 3)])
def test_a_member_of_a_crowd_is_excused_but_not_a_part_of_a_difficult_object(is_crowd, false):
    example = Example(IMAGE, [[0, 0, 0.2, 0.5]], [0], [[0.5, 0, 1, 1]], [0], [is_crowd])
    rows = [
        (0, 0.9, 0.47, 0.1, 0.57, 0.3),  # 70% of it is in the crowd
        (0, 0.8, 0.43, 0.5, 0.53, 0.7),  # only 30%
        (1, 0.7, 0.7, 0.5, 0.8, 0.7),  # another class
        (0, 0.6, 0, 0, 0.2, 0.5),
    ]
    overall = jdl.evaluate(detector(rows, 2), Dataset([example], "ab")).overall
    assert (overall.hits, overall.false) == (1, false)


def test_a_data_set_in_memory_must_have_the_models_classes():
    def score(*names):
        model = jdl.for_inference(jnp.sin, detector_spec=detector([(1, 1, 0, 0, 1, 1)], 2).detector_spec, names=names)
        return jdl.evaluate(model, Dataset([Example(IMAGE, [[0, 0, 1, 1]], [1])], ["cat", "tv"])).ap50

    assert score("cat", "tvmonitor") == score("0", "1") == (0, 1)
    with pytest.raises(jdl.DataError, match="'tv' is its class 1, but the model has no such class"):
        score("cat", "dog")


def test_other_classes_than_the_models_are_refused():
    with pytest.raises(jdl.DataError, match="has 1 classes, but the model has 2"):
        jdl.evaluate(detector([(0, 1, 0, 0, 1, 1)], 2), Dataset([Example(IMAGE, [[0, 0, 1, 1]], [0])], ["a"]))


def test_a_models_own_names_decide_the_order_of_the_classes(tmp_path):
    model, data = jdl.for_inference(jdl.load("demo")), tmp_path / "scenes"
    jdl.demo.write_scenes(data, 10)
    want = jdl.evaluate(model, data)
    (data / "classes.txt").write_text("triangle\nsquare\ncircle\n")
    for path in data.glob("labels/*/*.txt"):
        path.write_text("".join(f"{2 - int(line[0])}{line[1:]}\n" for line in path.read_text().splitlines()))
    assert jdl.evaluate(model, data) == want
    assert want.map50_present > 0.9
    with pytest.raises(jdl.DataError, match="'triangle' is its class 0, but the model's class 2"):
        jdl.evaluate(model, jdl.data.load(data, "val"))


@needs_reference
def test_darknets_own_detections_give_darknets_ap_for_every_class():
    folder = REFERENCE / "datasets/coco_val100"
    dataset, theirs = jdl.data.load(folder / "val.txt"), dict(np.load(folder / "yolo_fastest_detections.npz"))
    boxes, rows = np.asarray(jdl.ops.convert_boxes(theirs["box"], "cxcywh", "xyxy")), []
    for index in range(len(dataset)):
        own = np.flatnonzero(theirs["image"] == index)
        rows.append(jdl.Detections(boxes[own], theirs["score"][own], theirs["label"][own], image_size=(1, 1)))
    result = jdl.score(rows, dataset)
    want = json.loads((folder / "yolo_fastest_map.json").read_text())["iou0.5_points0"]
    np.testing.assert_allclose(result.ap50, np.divide(want["ap_percent"], 100), rtol=0, atol=5.1e-5)
    assert_close(result.map50, want["mAP"], 1e-6)
