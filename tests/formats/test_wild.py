"""Quantised files from public repositories, against ONNX Runtime's results."""

import json

import jax
import numpy as np
import pytest

import jdl
from tests.support import REFERENCE, needs_reference

pytestmark = [needs_reference, pytest.mark.exhaustive]

WILD = REFERENCE / "wild"


@pytest.mark.parametrize("name", ["fire-dynq", "v10n-dynq", "v11n-face-qdq"])
def test_detections(name):
    """Other runtimes differ from ONNX Runtime by up to 0.06 and 6 pixels on these."""
    wanted = json.loads((WILD / name / "detections.json").read_text())
    image = WILD / name / wanted["image"]
    predictor = jdl.for_inference(jdl.load(WILD / name / "model.onnx"))
    found = jdl.detect(predictor, image if image.exists() else REFERENCE / "images" / image.name, score_threshold=0.44)
    assert 0 < len(wanted["detections"]) <= len(found) <= len(wanted["detections"]) + len(wanted["weaker"])
    for each in wanted["detections"]:
        distances = np.abs(found.xyxy - each["box"]).max(1) + 1e3 * (found.class_id != each["class"])
        assert distances.min() < 6
        assert found.confidence[distances.argmin()] == pytest.approx(each["score"], abs=0.06)


def outputs(model, name, std):
    stored = np.load(WILD / name / "expected.npz")
    results = jax.jit(lambda model, x: model(x))(model, np.float32(stored["pixels"][None]) / std)
    return [(np.asarray(got), stored[f"output_{index}"]) for index, got in enumerate(results)]


@pytest.mark.parametrize(("name", "std"), [("lpd-yunet-qoperator", 1), ("v8n-seg-dynq", 255)])
def test_raw_outputs(name, std):
    for got, want in outputs(jdl.load(WILD / name / "model.onnx"), name, std):
        assert (np.abs(got - want) / (1 + np.abs(want))).mean() < 0.021


def test_a_file_whose_scores_are_all_0_finds_what_its_weights_do_in_floats():
    with pytest.warns(jdl.JdlWarning, match="multiples of 2.71"):
        model = jdl.load(WILD / "v11n-pose-qdq" / "model.onnx")
    [(got, want)] = outputs(model, "v11n-pose-qdq", 255)
    ours, theirs = (y[0, :5, y[0, 4].argmax()] for y in (got, want))
    assert np.abs(ours[:4] - theirs[:4]).max() < 6
    assert ours[4] == pytest.approx(theirs[4], abs=0.06)
