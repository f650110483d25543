"""Real detectors and full-size networks, end to end, against Darknet's own results."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import jdl
from jdl.darknet._network import output_layers
from tests.cli.running import run
from tests.export.runtimes import RUNTIMES
from tests.support import IMPLEMENTATIONS, REFERENCE, assert_close, needs_reference

pytestmark = needs_reference

TRAINED = ["yolo-fastest-1.1", "MobileNetV2-YOLOv3-Nano-voc", "yoloface-500k-v2"]
SEEDED = """yolov2 yolov2-tiny yolov2-pjreddie yolov3 yolov3-tiny yolov3-spp yolov4 yolov4-tiny yolov4-csp yolov7-tiny
    enet-coco darknet19 resnet50""".split()


def assert_layers(outputs, want):
    for name in (name for name in want if name.removeprefix("layer_").isdigit()):
        assert_close(outputs[int(name[6:])], want.get(f"{name}_unflattened", want[name]), 1e-4, name)


def check_model_and_predictor(model, want, implementation=None):
    x = want["input"]
    outputs = nnx.jit(lambda model, x: model.activations(x))(model, x)
    assert_layers(outputs, want)
    # The predictor's raw outputs go through the model's own head layers, to meet Darknet's activated ones.
    raw = dict(
        zip(output_layers(model._config), jdl.for_inference(model, implementation=implementation)(x), strict=True)
    )
    for index, got in raw.items():
        assert_close(got, outputs[index], 1e-4)
    heads = {index + 1: jax.jit(model.layers[index + 1])(got) for index, got in raw.items() if model.detector_spec}
    assert_layers(outputs | raw | heads, want)


def unmatched(got, want, score_tolerance, box_tolerance):
    """How many detections, on the side that has more of them, have no partner."""
    left = list(got)
    for target in want:
        for candidate in left:
            close = np.abs(np.subtract(candidate["box"], target["box"])).max() <= box_tolerance
            if (
                close
                and candidate["class_id"] == target["class"]
                and abs(candidate["score"] - target["score"]) <= score_tolerance
            ):
                left.remove(candidate)
                break
    return len(left) + max(0, len(want) - len(got))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.exhaustive
def test_trained_heads_and_detections_from_the_stored_input(name, implementation):
    folder = REFERENCE / "trained" / name
    model, want = (jdl.darknet.load(folder / "net.cfg", folder / "net.weights"), np.load(folder / "expected.npz"))
    if implementation == "native":
        check_model_and_predictor(model, want)
    record = json.loads((folder / "detections.json").read_text())
    image = record["images"][record["expected_npz_image"]]
    found = jdl.detect(jdl.for_inference(model, implementation=implementation), want["input"][0])
    scale = np.tile([image["width"] / model.input_shape[1], image["height"] / model.input_shape[0]], 2)
    assert found.class_id.tolist() == [row["class"] for row in image["detections"]]
    np.testing.assert_allclose(found.confidence, [row["score"] for row in image["detections"]], 0, 1e-4)
    np.testing.assert_allclose(found.xyxy * scale, [row["box"] for row in image["detections"]], 0, 0.01)


@pytest.mark.parametrize("name", TRAINED)
def test_the_command_gives_darknets_boxes_on_all_six_images(name):
    folder = REFERENCE / "trained" / name
    files = [folder / "net.cfg", folder / "net.weights", REFERENCE / "images", "--names", folder / "names.txt"]
    result = run("detect", "--json", *files)
    assert result.exit_code == 0, result.output
    want = json.loads((folder / "detections.json").read_text())["images"]
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(lines) == len(want) == 6
    for line in lines:
        assert unmatched(line["detections"], want[line["image"].rsplit("/")[-1]]["detections"], 0.03, 2) <= 1


def load_seeded(name, tmp_path):
    folder, weights = REFERENCE / "seeded" / name, tmp_path / "net.weights"
    case = json.loads((folder / "case.json").read_text())
    subprocess.run([sys.executable, REFERENCE / "seeded_weights.py", folder / "segments.json", weights], check=True)
    model = jdl.darknet.load(REFERENCE / case["cfg"], weights, dialect=case["fork"])
    weights.unlink()
    return model, np.load(folder / "expected.npz")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if "tiny" in name else pytest.mark.exhaustive) for name in SEEDED]
)
def test_seeded_network(name, tmp_path):
    check_model_and_predictor(*load_seeded(name, tmp_path))


def check_export(model, want, outputs, path):
    """Darknet's numbers are those of the head layers, so raw outputs go through them. Boxes are held to jdl's."""
    x = want["input"]
    jdl.export_onnx(model, path, outputs=outputs, input_shape=x.shape[1:3], dynamic_batch=outputs == "boxes")
    results = [run(path, x) for run in RUNTIMES]
    path.unlink()
    for result in results:
        if outputs == "boxes":
            decode = jax.jit(model.detector_spec.decode, static_argnums=1)
            for got, expected in zip(result, decode(jdl.for_inference(model)(x), x.shape[1:3]), strict=True):
                assert_close(got, expected, 1e-4)
            continue
        for index, got in zip(output_layers(model._config), result, strict=True):
            if model.detector_spec:
                index, got = index + 1, jax.jit(model.layers[index + 1])(got)
            name = f"layer_{index - (model._config.layers[index].name == 'cost')}"
            assert_close(got, want.get(f"{name}_unflattened", want[name]), 1e-4, name)


@pytest.mark.parametrize(
    ("name", "outputs"),
    [(TRAINED[2], "boxes"), *(pytest.param(name, "raw", marks=pytest.mark.exhaustive) for name in TRAINED)],
)
def test_trained_export(name, outputs, tmp_path):
    folder = REFERENCE / "trained" / name
    model = jdl.darknet.load(folder / "net.cfg", folder / "net.weights")
    check_export(model, np.load(folder / "expected.npz"), outputs, tmp_path / "net.onnx")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["yolov2-tiny", "yolov4-tiny", "yolov7-tiny", "enet-coco", "darknet19"])
def test_seeded_export(name, tmp_path):
    check_export(*load_seeded(name, tmp_path), "raw", tmp_path / "net.onnx")
