"""How an ONNX file's outputs become boxes, and what an export keeps of that."""

import dataclasses
import json

import cv2
import jax
import numpy as np
import onnx
import pytest
from PIL import Image

import jdl
from tests.cli.running import run
from tests.formats import onnx_files
from tests.formats.onnx_files import METADATA, Builder, cells, runtime

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)  # so a letterbox only pads it
MEAN = np.array([123.675, 116.28, 103.53])
STD = np.array([58.395, 57.12, 57.375])


def padded(left, value):
    return np.pad(PIXELS, ((0, 0), (left, 16 - left), (0, 0)), constant_values=value)


def corners(centres, sizes):
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)


def rows_of(found):
    return np.column_stack([found.class_id, found.confidence, found.xyxy])


def assert_same_rows(got, want):
    """Cells in the padding have equal scores, so the order cannot be compared."""
    errors = (np.abs(got[:, None] - want) / (1 + np.abs(want))).max(2)
    assert len(got) == len(want)
    assert max(errors.min(0).max(), errors.min(1).max()) < 2e-4


def assert_finds(model, image, boxes, scores, left=0):
    """With NMS all but off, every box of every class above the threshold must be there."""
    spec = dataclasses.replace(model.detector_spec, best_class=False)
    found = jdl.detect(jdl.for_inference(model, detector_spec=spec), image, score_threshold=0.2, iou_threshold=1)
    index, labels = np.nonzero(scores > 0.2)
    assert len(index) > 5
    assert_same_rows(
        rows_of(found), np.column_stack([labels, scores[index, labels], boxes[index] - [left, 0, left, 0]])
    )
    return found


def outputs(path, pixels):
    return [y[0] for y in runtime(path, np.float32(pixels)[None])]


@pytest.fixture(scope="module")
def v8(tmp_path_factory):
    b = Builder()
    return b.save(tmp_path_factory.mktemp("v8") / "v8.onnx", onnx_files.ultralytics(b), **METADATA)


def test_ultralytics_by_its_metadata(v8):
    y = outputs(v8, padded(8, 114) / 255)[0].T
    assert assert_finds(jdl.load(v8), PIXELS, corners(y[:, :2], y[:, 2:4]), y[:, 4:], 8).names == ("cat", "dog's")
    with pytest.raises(jdl.JdlError, match="its convention is 'ultralytics', and not 'yolox'"):
        jdl.load(v8, family="yolox")


def test_an_end_to_end_head(tmp_path):
    b = Builder()
    model = jdl.load(path := b.save(tmp_path / "26.onnx", onnx_files.end_to_end(b), **METADATA))
    [y] = outputs(path, padded(8, 114) / 255)
    assert_finds(model, PIXELS, y[:, :4], np.eye(2)[y[:, 5].astype(int)] * y[:, 4:5], 8)
    jdl.save(model, tmp_path / "again.onnx")
    again = jdl.load(tmp_path / "again.onnx")
    assert_finds(again, PIXELS, y[:, :4], np.eye(2)[y[:, 5].astype(int)] * y[:, 4:5], 8)
    assert not model.detector_spec.nms and not again.detector_spec.nms


def test_yolox_is_suggested_and_never_guessed(tmp_path):
    b = Builder()
    path = b.save(tmp_path / "x.onnx", onnx_files.yolox(b))
    [y] = outputs(path, padded(0, 114)[..., ::-1])
    grid, strides = cells()
    boxes = corners((y[:, :2] + grid) * strides, np.exp(y[:, 2:4]) * strides)
    found = assert_finds(jdl.load(path, family="yolox"), PIXELS, boxes, y[:, 4:5] * y[:, 5:])
    with pytest.raises(jdl.JdlError, match=r"outputs \[1, 42, 7\] become boxes. It fits --family yolox \("):
        jdl.detect(jdl.for_inference(jdl.load(path)), PIXELS)
    with pytest.raises(jdl.JdlError, match=r"is not of the family 'yolov5': .* It fits --family yolox"):
        jdl.load(path, family="yolov5")
    Image.fromarray(PIXELS).save(image := tmp_path / "image.png")
    assert "It fits --family yolox" in run("detect", path, image).stderr
    printed = json.loads(
        run("detect", path, image, "--family", "yolox", "--threshold", 0.2, "--iou", 1, "--json").stdout
    )
    assert len(printed["detections"]) == len(found)


def test_yolov5_by_its_two_keys(tmp_path):
    b = Builder()
    path = b.save(tmp_path / "5.onnx", onnx_files.yolov5(b), stride="32", names="['a', 'b']")
    [y] = outputs(path, padded(8, 114) / 255)
    assert_finds(jdl.load(path), PIXELS, corners(y[:, :2], y[:, 2:4]), y[:, 4:5] * y[:, 5:], 8)


@pytest.mark.parametrize("family", ["nanodet", "picodet"])
def test_distributions_in_any_order(tmp_path, family):
    b = Builder()
    heads = [b.Transpose(b.Reshape(b.conv(x, 6, 12), [1, 12, -1]), perm=[0, 2, 1]) for x in b.pyramid() for _ in "ab"]
    path = b.save(tmp_path / "gfl.onnx", *(b.Sigmoid(y) if at % 2 else y for at, y in enumerate(heads)))
    x = (padded(8, 0) - MEAN) / STD
    ys = outputs(path, x[..., ::-1] if family == "nanodet" else x)
    grid, strides = cells()
    shares = np.exp(np.concatenate(ys[::2]).reshape(-1, 4, 3))
    distances = shares @ np.arange(3) / shares.sum(-1)
    boxes = ((np.tile(grid + 0.5, 2) + distances * [-1, -1, 1, 1]) * strides).clip(0, [64, 32, 64, 32])
    image, left = (PIXELS, 8) if family == "nanodet" else (padded(8, 0), 0)
    assert_finds(jdl.load(path, family=family), image, boxes, np.concatenate(ys[1::2]), left)


@pytest.mark.parametrize("size", [(13, 70), (50, 21)])
def test_cubic_resizing_is_opencvs(size):
    want = cv2.resize(np.float32(PIXELS / 255), size[::-1], interpolation=cv2.INTER_CUBIC).clip(0, 1)
    np.testing.assert_allclose(jdl.preprocess(PIXELS, (*size, 3), align_corners=False, cubic=True), want, atol=2e-5)


def test_ultraface(tmp_path):
    b = Builder()
    scores, boxes = (b.rows(b.conv("images", 3, width, 3, 8), width) for width in (2, 4))
    priors = corners(cells()[0][:32] + 0.5, 2) / [8, 4, 8, 4]
    path = b.save(tmp_path / "face.onnx", b.Softmax(scores, axis=2), b.Add(boxes, priors))
    scores, boxes = outputs(path, (padded(0, 0) - 127.0) / 128)
    found = assert_finds(jdl.load(path, family="ultraface"), padded(0, 0), boxes * [64, 32, 64, 32], scores * [0, 1])
    assert found.names[1] == "face"


@pytest.mark.parametrize("has_corners", [False, True])
def test_nms_inside_is_cut_off(tmp_path, v8, has_corners):
    b = Builder()
    rows = b.Gather(b.Transpose(onnx_files.ultralytics(b, corners=has_corners), perm=[0, 2, 1]), 0)
    boxes, scores = b.Split(rows, [4, 2], axis=1, outputs=2)
    best = b.ReduceMax(scores, axes=[1], keepdims=0)
    kept = b.Transpose(b.NonZero(b.Greater(best, 0.25)))
    chosen = b.NonMaxSuppression(b.Unsqueeze(b.GatherND(boxes, kept), [0]), b.Unsqueeze(b.GatherND(best, kept), [0, 1]))
    with pytest.warns(jdl.JdlWarning, match="is cut before its NMS"):
        model = jdl.load(b.save(tmp_path / "nms.onnx", chosen, **METADATA))
    y = outputs(v8, padded(8, 114) / 255)[0].T
    assert_finds(model, PIXELS, corners(y[:, :2], y[:, 2:4]), y[:, 4:], 8)


def test_an_export_with_nms_runs_and_loads_again(tmp_path, v8):
    want = jdl.detect(jdl.for_inference(jdl.load(v8)), padded(8, 114), score_threshold=0.3, iou_threshold=0.4)
    result = run(
        "export", v8, path := tmp_path / "out.onnx", "--nms", "--threshold", 0.3, "--iou", 0.4, "--dynamic-batch"
    )
    assert result.exit_code == 0, result.output
    [rows] = runtime(path, np.float32([padded(0, 0), padded(8, 114)]) / 255, batch=2)
    assert 2 < len(want) < 60
    assert_same_rows(rows[rows[:, 0] == 1, 1:] * [1, 1, 64, 32, 64, 32], rows_of(want))
    assert json.loads(onnx.load(path).metadata_props[0].value)["names"] == ["cat", "dog's"]
    with pytest.warns(jdl.JdlWarning, match="is cut before its NMS"):
        again = jdl.load(path)
    y = outputs(v8, padded(8, 114) / 255)[0].T
    assert assert_finds(again, PIXELS, corners(y[:, :2], y[:, 2:4]), y[:, 4:], 8).names == ("cat", "dog's")


def test_safetensors_keep_the_convention(tmp_path, v8):
    model = jdl.load(v8)
    jdl.save(model, tmp_path / "v8.safetensors")
    again = jdl.load(tmp_path / "v8.safetensors")
    assert (again.detector_spec, again.class_names) == (model.detector_spec, ("cat", "dog's"))
    assert jax.tree.structure(jdl.load(v8)) == jax.tree.structure(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "pose"}, "has the task 'pose', but its outputs are those of 'detect'"),
        ({"names": "__import__('os').getcwd()"}, "'names' in its metadata is not a plain Python literal"),
        ({"names": "['one']"}, "has 1 names, but it has 2 classes"),
        ({"jdl": '{"version": 3}'}, "its metadata has version 3"),
    ],
)
def test_metadata_that_cannot_be_followed(tmp_path, changes, message):
    b = Builder()
    with pytest.raises(jdl.JdlError, match=message):
        jdl.load(b.save(tmp_path / "m.onnx", onnx_files.ultralytics(b), **METADATA | changes), family="ultralytics")
