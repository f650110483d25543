"""Files from public repositories, from the command line, against other runtimes' results."""

import json

import jax
import numpy as np
import pytest

import jdl
from jdl._tasks.bitmaps import RunLengths
from tests.cli.running import run
from tests.support import REFERENCE, needs_reference

pytestmark = [needs_reference, pytest.mark.exhaustive]

WILD = REFERENCE / "wild"
OLD_YOLOX = "--family yolox --mean 123.675,116.28,103.53 --std 58.395,57.12,57.375 --rgb"
FLAGS = {
    "fire-dynq": "",
    "pothole-obb-w8": "",
    "v8n-seg-dynq": "",
    "v10n-dynq": "",
    "v11n-face-qdq": "",
    "v11n-pose-qdq": "",
    "caffe-yoloface-50k": "--family darknet --anchors 7,12,12,19,22,29 --std 256 --resize area",
    "deimv2-atto": "--family detr",
    "hyperlpr-y5fu": "--family yolov5",
    "mp-face-short": "--family blazeface",
    "person-rpi": "--family yolox",
    "retinaface-mnet": "--family retinaface --size 640x480",
    "rtmdet-nano": "--family rtmdet --size 320",
    "scrfd-500m-mmdet": "--family scrfd",
    "v9n-wholebody-nms": "--family ultralytics",
    "yolo5face-500m": "--family yolov5",
    "yolox-nano-2021": OLD_YOLOX,
    "yunet-dynamic": "--family yunet --size 640x480",
}


def detect(name, flags):
    wanted = json.loads((WILD / name / "detections.json").read_text())
    image = WILD / name / wanted["image"]
    files = sorted((WILD / name).glob("model.*"), reverse=True)
    return run("detect", *files, image if image.exists() else REFERENCE / "images" / image.name, *flags.split()), wanted


@pytest.mark.parametrize("name", FLAGS)
def test_detections(name):
    """Other runtimes differ from ONNX Runtime by up to 0.06 and 6 pixels on the quantised files."""
    score, pixels = (0.06, 6) if name.endswith("q") else (0.01, 1)
    result, wanted = detect(name, f"{FLAGS[name]} --json --threshold {0.5 - score}")
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)["detections"]
    assert 0 < len(wanted["detections"]) <= len(found) <= len(wanted["detections"]) + len(wanted["weaker"])
    for each in wanted["detections"]:
        rivals = [other for other in found if other["class_id"] == each["class"]]
        ours = min(rivals, key=lambda other: np.abs(np.subtract(other["box"], each["box"])).max())
        assert ours["score"] == pytest.approx(each["score"], abs=score)
        assert ours["box"] == pytest.approx(each["box"], abs=pixels)
        if "keypoints" in each:
            assert np.abs(np.subtract(ours["keypoints"], each["keypoints"])).max() < pixels
        if "mask_area" in each:
            mask = RunLengths.parsed(ours["mask"]["counts"], ours["mask"]["size"]).pixels(tuple(ours["mask"]["size"]))
            errors = (np.load(WILD / name / "masks.npz")["masks"] != mask).sum((1, 2))
            assert errors.min() < 0.05 * each["mask_area"]


def test_old_yolox_is_refused_and_its_pixels_are_suggested_first():
    result, _ = detect("yolox-nano-2021", "--family yolox")
    assert result.exit_code == 2 and "Give its own --mean, --std and --bgr or --rgb" in result.stderr
    assert (
        next(line for line in result.stderr.splitlines() if line.strip().startswith("--")).strip().startswith(OLD_YOLOX)
    )


def test_raw_outputs():
    stored = np.load(WILD / "lpd-yunet-qoperator" / "expected.npz")
    model = jdl.load(WILD / "lpd-yunet-qoperator" / "model.onnx")
    for index, got in enumerate(jax.jit(lambda model, x: model(x))(model, np.float32(stored["pixels"][None]))):
        want = stored[f"output_{index}"]
        assert (np.abs(got - want) / (1 + np.abs(want))).mean() < 0.021
