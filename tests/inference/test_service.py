"""What a service needs of `detect`: bytes, OpenCV's frames, videos, and a model's own rules."""

import io

import cv2
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jdl
from tests.support import assert_close


def colour_detector(**options):
    """One box in the middle of the input, whose scores are the mean of each channel."""

    def decode(x, size):
        return jnp.array([[[0.25, 0.25, 0.75, 0.75]]]), x.mean((1, 2))[:, None]

    options = {"input_shape": (32, 48, 3), "decode": decode} | options
    return jdl.for_inference(lambda x: x, detector_spec=jdl.DetectorSpec(**options), names=["red", "green", "blue"])


ORANGE = np.full((20, 60, 3), (255, 102, 0), np.uint8)


def test_bytes_frames_and_videos(tmp_path):
    predictor = colour_detector()
    Image.fromarray(ORANGE).save(file := io.BytesIO(), "PNG")
    frame = cv2.cvtColor(ORANGE, cv2.COLOR_RGB2BGR)
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (60, 20))
    for _ in range(3):
        writer.write(frame)
    writer.release()
    results = [
        jdl.detect(predictor, file.getvalue()),
        jdl.detect(predictor, frame, bgr=True),
        *jdl.detect(predictor, iter([cv2.cvtColor(frame, cv2.COLOR_BGR2BGRA)]), bgr=True),
        *jdl.detect(predictor, tmp_path / "clip.avi"),
    ]
    assert [each.class_id.tolist() for each in results] == [[0, 1]] * 6
    for image in (file.getvalue(), tmp_path / "clip.avi", Image.fromarray(ORANGE)):
        with pytest.raises(jdl.DataError, match="bgr=True is for arrays"):
            jdl.detect(predictor, image, bgr=True)


def test_detections_are_indexed_as_arrays_are():
    found = jdl.detect(colour_detector(), ORANGE)
    green = [{"class_id": 1, "name": "green", "score": pytest.approx(0.4, 1e-4), "box": [15, 5, 45, 15]}]
    for chosen in (-1, [1], slice(1, None), found.confidence < 0.5):
        assert found[chosen].to_dicts() == green
    assert [len(each) for each in found] == [1, 1]
    assert found[[]].to_json() == "[]"


@pytest.mark.parametrize(
    ("own", "given", "classes"),
    [({"best_class": True}, {}, [0]), ({"best_class": True}, {"best_class": False}, [0, 1]),
     ({"best_class": True}, {"classes": ["green"]}, []), ({"score_threshold": 0.5}, {}, [0]),
     ({"score_threshold": 0.5}, {"score_threshold": 0.3}, [0, 1]),
     ({"score_threshold": 0.5}, {"score_threshold": {"blue": 0.1}}, [0]),
     ({"iou_threshold": 1}, {"class_agnostic": True}, [0, 1]), ({}, {"class_agnostic": True}, [0])],
)  # fmt: skip
def test_a_models_own_rules_are_the_defaults(own, given, classes):
    assert jdl.detect(colour_detector(**own), ORANGE, **given).class_id.tolist() == classes


def test_an_image_is_padded_only_to_the_models_multiple():
    predictor = colour_detector(input_shape=(48, 48, 3), letterbox="centred", pad_value=0, pad_to_multiple=8)
    wide, tall = jdl.detect(predictor, [ORANGE[:17], ORANGE.swapaxes(0, 1)])  # 14x48 in 16x48, and 48x16 in itself
    assert_close([wide.confidence[0], tall.confidence[0]], [14 / 16, 1])
    assert_close(wide.xyxy[0], [15, 3 * 17 / 14, 45, 11 * 17 / 14])
    assert_close(jdl.detect(predictor, ORANGE, size=48).confidence[0], 1 / 3)


@pytest.mark.parametrize("convention", [{"std": 0.5}, {"mean": 0.3}])
def test_scores_out_of_range_are_refused(convention):
    with pytest.raises(jdl.JdlError, match="scores must be from 0 to 1"):
        jdl.detect(colour_detector(**convention), ORANGE)
