"""Other people's trained ONNX and Caffe models, against other runtimes' outputs."""

import contextlib
import json
import re

import jax
import numpy as np
import onnx
import pytest

import jdl
from jdl.inference import compiled_detector, scan
from jdl.models import catalogue
from tests.support import REFERENCE, ROOT, assert_close, needs_reference

pytestmark = [needs_reference, pytest.mark.exhaustive]

ZOO = REFERENCE / "zoo"
CONVENTIONS = {
    "yolox-nano": {"family": "yolox"},
    "yolov5n": {"family": "yolov5"},
    "yolov8n-w8": {},
    "yolo11n-w8": {},
    "yolo26n-w8": {},
    "nanodet-m-416": {"family": "nanodet"},
    "picodet-s-320": {"family": "picodet"},
    "ultraface-rfb-320": {"family": "ultraface"},
    "yunet": {"family": "yunet"},
    "caffe-yuface-ssd": {"mean": (104, 117, 123), "bgr": True},
    "caffe-wechat-qr-ssd": {"std": 255},
}
OTHERS = ["fastestdet", "yolo11n", "yolo11n-dynamic", "ssdlite320-mobilenet-v3"]
PRIORS = {
    "ssd300-voc": 8732,
    "ssd512-coco": 24564,
    "mobilenet-ssd-bn": 1917,
    "mobilenet-ssd-folded": 1917,
    "mobilenetv2-ssdlite-coco": 1917,
    "res10-face-ssd": 8892,
    "faceboxes": 6400,
}


def folder_of(name):
    return next(ZOO.glob(f"*/{name}"))


def loaded(name):
    files = ["model.prototxt", "model.caffemodel"] if name.startswith("caffe") else ["model.onnx"]
    return jdl.load(*(folder_of(name) / file for file in files), **CONVENTIONS.get(name, {}))


def about(name):
    return json.loads((folder_of(name) / "about.json").read_text())


def matched(got, want):
    """Puts rows with nearly equal scores in the order of `want`."""
    return got[(np.abs(got[None] - want[:, None]) / (1 + np.abs(want[:, None]))).max(2).argmin(1)]


def check_outputs(name, model, predictor):
    given = about(name)["input"]
    stored = np.load(folder_of(name) / "expected.npz")
    x = (stored["pixels"][None].astype(np.float32) - np.float32(given["mean"])) / np.float32(given["std"])
    for outputs in (jax.jit(lambda model, x: model(x))(model, x), predictor(x)):
        for index, got in enumerate(map(np.asarray, outputs)):
            want = stored[f"output_{index}"]
            assert_close(matched(got[0], want[0])[None] if name == "yolo26n-w8" else got, want, 3e-4)
    if name.startswith("caffe"):
        rule = about(name)["decode"]
        priors = outputs[2][0, 0].reshape(-1, 4)
        found = jdl.ssd.detection_output(
            outputs[0].reshape(-1, 4),
            outputs[1].reshape(len(priors), -1),
            priors,
            iou_threshold=rule["iou_threshold"],
            top_k=rule["top_k"],
        )
        want = stored["output_3"][0, 0]
        want = want[want[:, 2] > rule["score_threshold"], 1:]
        assert_close(matched(np.column_stack([found.class_id, found.scores, found.boxes]), want), want, 3e-4)


def check_detections(name, predictor):
    """Another JPEG decoder and resizer move scores a little, so boxes near the threshold may come or go."""
    rule = about(name)["decode"]
    image = folder_of(name) / "scene.jpg"
    image = image if image.exists() else REFERENCE / "images" / about(name)["expected"]["image"]
    threshold = rule["score_threshold"]
    found = jdl.detect(predictor, image, score_threshold=threshold - 0.1, iou_threshold=rule["iou_threshold"] or 1)
    wanted = json.loads((folder_of(name) / "detections.json").read_text())["detections"]
    assert wanted
    for each in wanted:
        overlaps = np.asarray(jdl.ops.box_iou(found.xyxy, np.float32([each["box"]])))
        overlaps = overlaps * (found.class_id == each["class"] + predictor.detector_spec.background)
        assert overlaps.max() > 0.8, each
        assert found.confidence[overlaps.argmax()] == pytest.approx(each["score"], abs=0.1)


@pytest.mark.parametrize("name", [*CONVENTIONS, *OTHERS])
def test_outputs_and_detections(name):
    model = loaded(name)
    predictor = jdl.for_inference(model)
    check_outputs(name, model, predictor)
    if name in CONVENTIONS:
        check_detections(name, predictor)


@pytest.mark.parametrize("name", PRIORS)
def test_bare_prototxts(name):
    # FaceBoxes' fork adds priors that its prototxt does not mention.
    with pytest.warns(jdl.JdlWarning, match="1,000 priors") if name == "faceboxes" else contextlib.nullcontext():
        model = jdl.load(ZOO / "caffe-prototxts" / f"{name}.prototxt")
    x = np.random.default_rng(0).random((1, *model.input_shape), np.float32)
    codes, scores, priors = jdl.for_inference(model)(x)
    assert codes.shape == (1, 4 * PRIORS[name])
    assert all(np.isfinite(y).all() for y in (codes, scores))
    if name == "ssd300-voc":
        assert_close(priors[0, 0].reshape(-1, 4), np.load(REFERENCE / "ssd" / "priors.npz")["caffe_ssd300"])


@pytest.mark.parametrize("name", list(CONVENTIONS)[:7])
def test_map_on_coco(name):
    """By the zoo's protocol: each model's own NMS rule, and the best 300 boxes, clipped to the image."""
    wanted = about(name)["coco_val100"]
    rule = wanted["rule"]
    dataset = jdl.data.load(REFERENCE / "datasets" / "coco_val100")
    detector = compiled_detector(jdl.for_inference(loaded(name)))
    rows = []
    results = scan(detector, dataset.examples, lambda each: jdl.data.pixels_of(each, dataset), rule["score_threshold"])
    for _, found in results:
        found = found.best_classes() if rule["classes_per_box"] == "best" else found
        kept = found.select(rule["score_threshold"], rule["iou_threshold"] or 1).in_pixels().take(slice(300))
        size = found.view.image
        rows.append(jdl.Detections(kept.boxes.clip(0, size[::-1] * 2), kept.scores, kept.labels, image_size=size))
    score = jdl.score(rows, dataset).map50_present
    print(f"{name}: {score:.4f}")
    assert score == pytest.approx(wanted["mAP@0.5, all points, 72 classes present"], abs=0.01)


def test_yolox_nano_by_name(tmp_path, monkeypatch):
    """The zoo's export of the same checkpoint stands in for the download."""
    remote, _ = catalogue.PUBLISHED["yolox-nano"]
    upstream = about("yolox-nano")["upstream"]
    assert remote.urls == (upstream["download"],)
    assert f"{remote.sha256[0]} ({remote.max_bytes:,} bytes)" in upstream["checksum"]
    (tmp_path / "coco.names").write_text("".join(f"class {index}\n" for index in range(80)))
    files = folder_of("yolox-nano") / "model.onnx", tmp_path / "coco.names"
    monkeypatch.setattr("jdl.models.sources.fetch", lambda name: files)
    model = jdl.load("yolox-nano")
    assert (model.detector_spec.letterbox, model.class_names[79]) == ("top_left", "class 79")


def test_ultraface_without_its_decoding(tmp_path):
    """Four of its author's files end so. Its decoded export holds the same priors."""
    proto = onnx.load(folder_of("ultraface-rfb-320") / "model.onnx")
    codes = [node for node in proto.graph.node if node.op_type == "Concat" and len(node.input) == 4][-1]
    proto.graph.output[1].name = codes.output[0]
    onnx.save(proto, tmp_path / "encoded.onnx")
    models = jdl.load(tmp_path / "encoded.onnx", family="ultraface"), loaded("ultraface-rfb-320")
    got, want = (jdl.detect(jdl.for_inference(each), REFERENCE / "images" / "faces.jpg") for each in models)
    assert len(want) > 5
    assert_close(got.xyxy, want.xyxy, 1e-4)


@pytest.mark.parametrize("name", [f"yolo{version}n-{task}" for version in (11, 26) for task in ("seg", "pose", "obb")])
def test_the_other_tasks(name):
    """These seeded networks are sensitive to resizing, so the results are decoded from the stored outputs."""
    model = loaded(name)
    stored = np.load(folder_of(name) / "expected.npz")
    outputs = [stored[f"output_{index}"] for index in range(len(model.output_names))]
    for got, want in zip(jdl.for_inference(model)(np.float32(stored["pixels"][None] / 255)), outputs, strict=True):
        got = matched(np.asarray(got[0]), want[0])[None] if "26" in name and want.ndim == 3 else got
        assert_close(got, want, 2e-3 if "pose" in name else 3e-4)
    replay = jdl.for_inference(lambda x: [y + 0 * x.max() for y in outputs], detector_spec=model.detector_spec)
    found = jdl.detect(replay, REFERENCE / "images" / "dog.jpg", iou_threshold=None if "26" in name else 0.7)
    wanted = json.loads((folder_of(name) / "detections.json").read_text())["detections"]
    assert len(found) == (30 if name == "yolo11n-obb" else len(wanted))  # Its rotated NMS is not greedy.
    for each in wanted:
        at = np.abs(found.confidence - each["score"]).argmin()
        assert (found.class_id[at], found.confidence[at]) == (each["class"], pytest.approx(each["score"], abs=1e-5))
        if "obb" in name:
            assert found.xywhr[at] == pytest.approx(each["xywhr"], abs=0.01)
        else:
            assert found.xyxy[at].clip(0, [768, 576] * 2) == pytest.approx(each["box"], abs=0.01)
        if "pose" in name:
            assert np.abs(found.keypoints[at].clip(0, [768, 576, 1]) - each["keypoints"]).max() < 0.01
    if "seg" in name:
        assert (found.mask != np.load(folder_of(name) / "masks.npz")["masks"]).sum() < 50


def test_the_manuals_spec_for_fastestdet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fastestdet.onnx").symlink_to(folder_of("fastestdet") / "model.onnx")
    (tmp_path / "photo.jpg").symlink_to(REFERENCE / "images" / "dog.jpg")
    [example] = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / "onnx.md").read_text("utf-8"), re.M | re.S)
    exec(example, names := {})
    check_detections("fastestdet", jdl.for_inference(names["model"]))
