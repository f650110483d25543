"""How an ONNX file's outputs become boxes, and what an export keeps of that."""

import dataclasses
import json
import re

import cv2
import jax
import numpy as np
import onnx
import pytest
from PIL import Image

import jdl
from jdl._base.detector import METADATA_VERSION
from jdl._imported.families import FAMILIES
from tests.cli.running import run
from tests.formats import onnx_files
from tests.formats.family_files import (
    CASES,
    GRID,
    PIXELS,
    SIDES,
    STEP,
    corners,
    decoded_pair,
    padded,
    pose_with_confidence,
    queries,
    rotated,
    segment,
    stretched,
)
from tests.formats.onnx_files import METADATA, Builder, runtime
from tests.support import DATA, assert_close


def rows_of(found):
    return np.column_stack([found.class_id, found.confidence, found.xyxy])


def assert_same_rows(got, want):
    """Cells in the padding have equal scores, so the order cannot be compared."""
    errors = (np.abs(got[:, None] - want) / (1 + np.abs(want))).max(2)
    assert len(got) == len(want)
    assert max(errors.min(0).max(), errors.min(1).max()) < 2e-4


def assert_finds(model, image, boxes, scores, left=0):
    """With NMS all but off, every box of every class above the threshold must be there."""
    spec = dataclasses.replace(model.detector_spec, best_class=False, class_agnostic=False)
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


@pytest.mark.parametrize("make", CASES)
def test_a_family_reads_its_files_and_no_other_family_does(tmp_path, make):
    case = make(b := Builder())
    path = b.save(tmp_path / "m.onnx", *case.outputs)
    fitting = re.findall(r"--family (\w+)", jdl.load(path).model_info().why_no_detector)
    assert sorted(fitting) == sorted([case.family, *case.rivals])
    model = jdl.load(path, family=case.family, **dict(case.options))
    spec = model.detector_spec
    assert spec.task == case.task
    x = jdl.preprocess(PIXELS, spec)
    assert_close(x, case.fed, 1e-4)
    ys = runtime(path, x[None], others=b.inputs)
    want = [*case.decode(*(y[0] if len(y) == 1 else y for y in ys))]
    want[0] = want[0] / SIDES
    if case.task == "pose":
        want[2] = want[2] / [64, 32, 1][: want[2].shape[2]]
    # A DETR's sampling and second input are jdl's to run. The other networks are like those of other tests.
    decode = jax.jit(lambda ys: spec.decode(model(np.stack([x, x])) if case.family == "detr" else ys, (32, 64)))
    for got, expected in zip(decode([np.concatenate([y, y]) for y in ys]), want, strict=True):
        assert len(got) == 2
        assert_close(got[1], expected, 1e-4)


def test_every_family_has_a_case():
    assert {make(Builder()).family for make in CASES} == {*FAMILIES}


@pytest.mark.parametrize(
    ("family", "build", "message"),
    [
        ("ultralytics", lambda b: [onnx_files.ultralytics(b, box_gain=2.0)], "neither in pixels of the input nor"),
        ("ultralytics", lambda b: [b.Mul(onnx_files.ultralytics(b), [[1.0]] * 4 + [[100]] * 2)], "fits no family"),
        ("ultralytics", lambda b: segment(b).outputs[:1], "3 of its columns are neither"),
        ("yolov5", lambda b: [onnx_files.yolox(b)], r"its outputs are \[1, 42, 7\], .* It fits --family yolox \("),
        ("yolox", lambda b: [b.Gather(onnx_files.yolox(b), np.arange(42)[::-1], axis=1)], "do not go by map, row"),
        ("detr", lambda b: queries(b, samples=False), "need a softmax"),
        ("darknet", lambda b: [b.conv(x, 6, 14) for x in b.pyramid()], "give their --anchors"),
    ],
)
def test_a_graph_that_only_looks_like_a_family_is_refused(tmp_path, family, build, message):
    b = Builder()
    with pytest.raises(jdl.JdlError, match=message):
        jdl.load(b.save(tmp_path / "m.onnx", *build(b)), family=family)


def old_yolox(path):
    """Its first convolution expects pixels near 1."""
    b = Builder()
    b.pyramid = lambda gain: Builder.pyramid(b)
    return b.save(path, onnx_files.yolox(b))


def test_pixels_at_the_wrong_scale_are_refused_until_they_are_given(tmp_path):
    with pytest.raises(jdl.JdlError, match="Give its own --mean, --std and --bgr or --rgb"):
        jdl.load(path := old_yolox(tmp_path / "x.onnx"), family="yolox")
    model = jdl.load(path, family="yolox", mean=(10, 20, 30), std=50, bgr=False, resize="centred", pad=7)
    jdl.save(model, tmp_path / "x.safetensors")
    for each in (model, jdl.load(tmp_path / "x.safetensors")):
        assert_close(jdl.preprocess(PIXELS, each.detector_spec), (padded(8, 7) - [10, 20, 30]) / 50)


def test_the_suggested_flags_find_what_was_shown(tmp_path):
    Image.fromarray(PIXELS).save(image := tmp_path / "image.png")
    result = run("detect", path := old_yolox(tmp_path / "x.onnx"), image)
    assert (result.exit_code, result.stdout) == (2, "") and "It fits --family yolox" in result.stderr
    flags, score = re.search(r"^ +(--family yolox .*?)  +\d+  class \d ([\d.]+)", result.stderr, re.M).groups()
    assert "--std 1 " not in result.stderr
    printed = json.loads(run("detect", path, image, *flags.split(), "--json").stdout)
    assert printed["detections"][0]["score"] == pytest.approx(float(score), abs=0.006)


def test_the_pixel_options_serve_darknet_and_tensors(tmp_path):
    jdl.save(jdl.load("demo"), tmp_path / "demo.safetensors")
    image = np.random.default_rng(0).integers(0, 256, (192, 256, 3), np.uint8)
    for source in ("demo", tmp_path / "demo.safetensors"):
        spec = jdl.load(source, mean=(1, 2, 3), std=4, bgr=True).detector_spec
        assert_close(jdl.preprocess(image, spec), (image[..., ::-1] - [1.0, 2, 3]) / 4, 1e-4)


def _bytes_last(b):
    b.shape, b.dtype = (1, 32, 64, 3), onnx.TensorProto.UINT8
    return b.Div(b.Transpose(b.Cast("images", to=1), perm=[0, 3, 1, 2]), 255.0)


def _signed_bytes(b):
    b.dtype = onnx.TensorProto.INT8
    return b.DequantizeLinear("images", 1 / 255, np.int8(-128))


def _resized_and_swapped(b):
    b.shape = (1, 3, "height", "width")
    return b.Mul(b.Gather(b.Resize("images", "", "", [1, 3, 32, 64]), [2, 1, 0], axis=1), 1 / 255)


@pytest.mark.parametrize(
    ("front", "fed"),
    [
        (_bytes_last, padded(8, 114)),
        (_signed_bytes, padded(8, 114) - 128),
        (_resized_and_swapped, stretched()[..., ::-1] * 255),
        (lambda b: b.Div(b.Sub("images", np.full((1, 3, 1, 1), 0.45)), 0.22), padded(8, 114) / 255),
    ],
)
def test_a_graph_that_prepares_its_own_pixels_is_fed_what_it_expects(tmp_path, front, fed):
    b = Builder()
    b.image = front(b)
    spec = jdl.load(b.save(tmp_path / "m.onnx", onnx_files.ultralytics(b)), family="ultralytics").detector_spec
    assert_close(jdl.preprocess(PIXELS, spec), fed, 1e-4)


def test_a_file_that_only_claims_to_take_any_size(tmp_path):
    b = Builder((1, 3, "height", "width"))
    path = b.save(tmp_path / "m.onnx", onnx_files.yolox(b))
    with pytest.raises(jdl.JdlError, match="That was at 640x640; if it needs another size, give --size"):
        jdl.load(path, family="yolox")
    assert jdl.load(path, family="yolox", size=(32, 64)).detector_spec.input_shape == (32, 64, 3)
    Image.fromarray(PIXELS).save(image := tmp_path / "image.png")
    assert run("detect", path, image, "--size", "64x32", "--family", "yolox").exit_code == 0


def test_a_box_gets_only_its_best_class(v8):
    y = outputs(v8, padded(8, 114) / 255)[0].T
    found = jdl.detect(jdl.for_inference(jdl.load(v8)), PIXELS, iou_threshold=1)
    assert (y[:, 4:].min(1) > 0.25).any()
    assert_close(found.confidence, np.sort(y[:, 4:].max(1)[y[:, 4:].max(1) > 0.25])[::-1], 1e-4)


def test_a_detr_from_ultralytics_gives_a_query_only_its_best_class(tmp_path):
    logits, boxes = queries(b := Builder(opset=16))
    path = b.save(tmp_path / "m.onnx", b.Concat(boxes, b.Sigmoid(logits), axis=2), **METADATA | {"names": "[1, 2, 3]"})
    scores = outputs(path, stretched())[0][:, 4:]
    found = jdl.detect(jdl.for_inference(jdl.load(path)), PIXELS)
    assert ((scores > 0.25).sum(1) > 1).any()
    assert_close(found.confidence, np.sort(scores.max(1)[scores.max(1) > 0.25])[::-1], 1e-4)


def test_rows_with_objectness_and_no_axis_for_the_images(tmp_path, monkeypatch):
    monkeypatch.setattr("jdl.inference._compiling._PROMISING", 8)  # Only larger heads have their scores bounded.
    b = Builder()
    path = b.save(tmp_path / "m.onnx", b.Squeeze(onnx_files.yolov5(b), [0]))
    [y] = runtime(path, np.float32(padded(8, 114) / 255)[None])
    assert_finds(jdl.load(path, family="yolov5"), PIXELS, corners(y[:, :2], y[:, 2:4]), y[:, 4:5] * y[:, 5:], 8)


def test_tensorrts_nms_takes_every_class_of_a_box(tmp_path):
    b = Builder()
    rows = b.EfficientNMS_TRT(*decoded_pair(b), score_threshold=0.3, iou_threshold=0.6)
    onnx.save(b.model(rows), path := tmp_path / "m.onnx")
    with pytest.warns(jdl.JdlWarning, match="is cut before its NMS"):
        spec = jdl.load(path, family="rtmdet").detector_spec
    assert (spec.score_threshold, spec.iou_threshold, spec.best_class) == (0.3, 0.6, False)


def test_a_file_keeps_the_rules_of_its_own_nms(tmp_path):
    """As MMDeploy writes it, with a choice of the best cells before the NMS."""
    b = Builder()
    boxes, scores = decoded_pair(b)
    best = b.TopK(b.ReduceMax(scores, axes=[2], keepdims=0), [42], outputs=2)[1]
    boxes, scores = (b.Gather(b.Flatten(each, axis=2), best) for each in (boxes, scores))
    scores = b.Transpose(scores, perm=[0, 2, 1])
    chosen = b.NonMaxSuppression(boxes, scores, [99], [0.1], [0.52])
    path = b.save(tmp_path / "m.onnx", b.GatherND(scores, chosen))
    with pytest.warns(jdl.JdlWarning, match="is cut before its NMS"):
        model = jdl.load(path, family="rtmdet")
    [want] = runtime(path, jdl.preprocess(PIXELS, model.detector_spec)[None])
    assert len(want) > 5
    assert_close(jdl.detect(jdl.for_inference(model), PIXELS).confidence, np.sort(want)[::-1], 1e-4)


@pytest.mark.parametrize(("offset", "picks"), [(None, False), (0.0, False), (1000.0, False), (1000.0, True)])
def test_a_files_nms_runs_across_classes_unless_it_moves_them_apart(tmp_path, offset, picks):
    b = Builder()
    boxes, scores = decoded_pair(b)
    best, labels = b.ReduceMax(scores, axes=[2]), b.Cast(b.ArgMax(scores, axis=2), to=1)
    if picks:
        kept = b.Transpose(b.NonZero(b.Greater(b.Squeeze(best, [2]), 0.3)))
        boxes, best, labels = (b.Unsqueeze(b.GatherND(each, kept), [0]) for each in (boxes, best, labels))
    boxes = boxes if offset is None else b.Add(boxes, b.Mul(labels, offset))
    chosen = b.NonMaxSuppression(boxes, b.Transpose(best, perm=[0, 2, 1]), [99], [0.05], [0.3])
    path = b.save(tmp_path / "m.onnx", b.GatherND(b.Concat(labels, best, axis=2), b.Gather(chosen, [0, 2], axis=1)))
    with pytest.warns(jdl.JdlWarning, match="is cut before its NMS"):
        predictor = jdl.for_inference(jdl.load(path, family="rtmdet"))
    [want] = runtime(path, jdl.preprocess(PIXELS, predictor.detector_spec)[None])
    assert len(set(want[:, 0])) > 1
    assert_close(rows_of(jdl.detect(predictor, PIXELS))[:, :2], want, 1e-4)
    assert len(jdl.detect(predictor, PIXELS, class_agnostic=bool(offset))) != len(want)


def test_original_sizes_that_are_used_only_after_the_nms_are_no_unit(tmp_path):
    b = Builder()
    boxes, scores = decoded_pair(b)
    chosen = b.NonMaxSuppression(boxes, b.Transpose(scores, perm=[0, 2, 1]), [99], [0.5])
    model = b.model(b.Mul(b.Gather(chosen, [0, 2], axis=1), "orig_size"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("orig_size", onnx.TensorProto.INT64, [1, 2]))
    onnx.save(model, path := tmp_path / "m.onnx")
    with pytest.warns(jdl.JdlWarning, match="is cut before its NMS"):
        assert jdl.load(path, family="rtmdet").graph().convention.original_size is None


def test_best_scores_without_their_classes_are_refused(tmp_path):
    b = Builder()
    boxes, scores = decoded_pair(b)
    with pytest.raises(jdl.JdlError, match="but not its class"):
        jdl.load(b.save(tmp_path / "m.onnx", boxes, b.ReduceMax(scores, axes=[2])), family="rtmdet")


def test_a_corner_and_a_size_are_not_read_as_a_centre(tmp_path):
    b = Builder()
    boxes, scores = decoded_pair(b)
    low, high = b.Split(boxes, [2, 2], axis=2, outputs=2)
    path = b.save(tmp_path / "m.onnx", b.Concat(low, b.Sub(high, low), axis=2), scores)
    with pytest.raises(jdl.JdlError, match="a corner and a size"):
        jdl.load(path, family="rtmdet")


@pytest.mark.parametrize("make", [segment, pose_with_confidence, rotated])
def test_a_task_with_nms_inside_and_a_padded_batch(tmp_path, make):
    case = make(b := Builder())
    rows = b.Transpose(case.outputs[0], perm=[0, 2, 1])
    rows = b.Gather(b.Concat(rows, b.ConstantOfShape(b.Shape(rows)), axis=0), 0)
    best = b.ReduceMax(b.Slice(rows, [4], [6], [1]), axes=[1], keepdims=0)
    kept = b.Transpose(b.NonZero(b.Greater(best, 0.3)))
    rows, best = b.GatherND(rows, kept), b.GatherND(best, kept)
    if case.task != "obb":  # Its NMS is spelled out, and follows here.
        boxes = b.Unsqueeze(b.Slice(rows, [0], [4], [1]), [0])
        rows = b.NonMaxSuppression(boxes, b.Unsqueeze(best, [0, 1]), [300], [0.7])
    with pytest.warns(jdl.JdlWarning, match="is cut before its NMS"):
        model = jdl.load(b.save(tmp_path / "m.onnx", rows, *case.outputs[1:], **METADATA | {"task": case.task}))
    spec = model.detector_spec
    assert (model.output_names, spec.task) == (tuple(case.outputs), case.task)
    assert (spec.score_threshold, spec.best_class) == (0.3, True)
    assert spec.iou_threshold == (None if case.task == "obb" else 0.7)


def test_yolov5_by_its_two_keys(tmp_path):
    b = Builder()
    path = b.save(tmp_path / "5.onnx", onnx_files.yolov5(b), stride="32", names="['a', 'b']")
    [y] = outputs(path, padded(8, 114) / 255)
    assert_finds(jdl.load(path), PIXELS, corners(y[:, :2], y[:, 2:4]), y[:, 4:5] * y[:, 5:], 8)


@pytest.mark.parametrize("size", [(13, 70), (50, 21)])
def test_cubic_resizing_is_opencvs(size):
    want = cv2.resize(np.float32(PIXELS / 255), size[::-1], interpolation=cv2.INTER_CUBIC).clip(0, 1)
    np.testing.assert_allclose(jdl.preprocess(PIXELS, (*size, 3), align_corners=False, cubic=True), want, atol=2e-5)


def test_resizing_by_area_is_opencvs(v8):
    image = np.random.default_rng(1).integers(0, 256, (75, 211, 3), np.uint8)
    want = cv2.resize(image, (64, 32), interpolation=cv2.INTER_AREA) / 255
    np.testing.assert_allclose(jdl.preprocess(image, jdl.load(v8, resize="area").detector_spec), want, atol=1.01 / 255)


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
    want = jdl.detect(jdl.for_inference(jdl.load(v8)), np.uint8(padded(8, 114)), score_threshold=0.3, iou_threshold=0.4)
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


@pytest.mark.parametrize("path", sorted((DATA / "onnx_metadata").glob("*-tuned.onnx")), ids=lambda path: path.name)
def test_a_tuned_file_of_each_version_of_the_metadata(path):
    """Each is the best.onnx of a YOLOX, as that version wrote it. Add one whenever the metadata changes."""
    model = jdl.load(path)
    assert json.loads(onnx.load(path).metadata_props[-1].value)["version"] == int(path.name[0])
    [y] = outputs(path, padded(0, 114)[..., ::-1])
    boxes = corners((y[:, :2] + GRID) * STEP, np.exp(y[:, 2:4]) * STEP)
    assert assert_finds(model, PIXELS, boxes, y[:, 4:5] * y[:, 5:]).names == ("red", "green")


def test_the_present_metadata_has_a_fixture():
    assert (DATA / "onnx_metadata" / f"{METADATA_VERSION}-tuned.onnx").exists()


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
