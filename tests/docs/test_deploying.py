"""The script in docs/deploying.md finds what `jdl.detect` does."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import jdl
from tests.cli.running import run
from tests.docs.test_examples import DEPLOYS, commands, examples, run_examples

pytestmark = pytest.mark.usefixtures("among_a_users_files")


def assert_the_script_agrees(predictor, sizes=((413, 187), (250, 333))):
    """On a wide image and a tall one. OpenCV rounds the resized pixels to bytes, and jdl does not."""
    detect = run_examples(DEPLOYS)["detect"]
    scene = Image.fromarray(jdl.demo.scene(3).image)
    for size in sizes:
        scene.resize(size).save("scene.png")
        boxes, scores, labels = detect("scene.png")
        wanted = jdl.detect(predictor, "scene.png")
        assert len(wanted) == len(boxes) > 1
        nearest = np.abs(wanted.xyxy[:, None] - boxes).sum(2) + 1000 * (wanted.class_id[:, None] != labels)
        order = nearest.argmin(1)
        np.testing.assert_array_equal(labels[order], wanted.class_id)
        np.testing.assert_allclose(boxes[order], wanted.xyxy, atol=0.25)
        np.testing.assert_allclose(scores[order], wanted.confidence, atol=0.01)


def test_the_script_needs_no_jdl():
    [script] = examples(DEPLOYS)
    assert re.findall(r"(?:import|from) (\w+)", script[1]) == ["json", "cv2", "numpy", "onnxruntime"]


def test_from_an_ultralytics_file_to_boxes():
    assert run(*commands(DEPLOYS)[-1]).exit_code == 0
    assert_the_script_agrees(jdl.for_inference(jdl.load("best.onnx")))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "convention",
    [
        {"letterbox": "top_left", "bgr": True, "mean": (0.1, 0, -0.1), "std": (1, 0.9, 1.1)},
        {"cubic": True},
        {"area": True},
    ],
    ids=["top_left", "cubic", "area"],
)
def test_the_script_follows_the_files_convention(convention):
    model = jdl.load("demo")
    spec = dataclasses.replace(model.detector_spec, align_corners=False, **convention)
    jdl.export_onnx(model, "deploy.onnx", nms=True, detector_spec=spec)
    predictor = jdl.for_inference(model, detector_spec=spec)
    if spec.area:  # jdl and OpenCV average alike only when they shrink an image, as the page says.
        assert_the_script_agrees(predictor, [(413, 207), (270, 333)])
    else:
        assert_the_script_agrees(predictor)


@pytest.mark.exhaustive
def test_threads_may_share_a_predictor():
    predictor, images = jdl.for_inference(jdl.load("demo")), [jdl.demo.scene(seed).image for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda image: jdl.detect(predictor, image), images))
    for image, found in zip(images, results, strict=True):
        np.testing.assert_array_equal(found.xyxy, jdl.detect(predictor, image).xyxy)
