"""Refitting keeps what an export computes, and a run's best.onnx can replace the export."""

import ast
import dataclasses
import functools

import jax
import numpy as np
import onnx
import pytest
from flax import nnx

import jdl
from jdl._imported import unfolding
from jdl.models.best_onnx import write_best_onnx
from tests.formats import caffe_files, onnx_files
from tests.formats.onnx_files import METADATA, Builder, runtime
from tests.support import REFERENCE, assert_close, needs_reference, normal

KINDS = ["ultralytics", "end_to_end", "yolox", "caffe"]
SLOW = pytest.mark.exhaustive


def loaded(kind, folder, **options):
    if kind == "caffe":
        return jdl.load(*caffe_files.write(folder), mean=127, std=128, bgr=True)
    b = Builder()
    output = getattr(onnx_files, kind)(b, **options)
    if kind == "yolox":
        return jdl.load(b.save(folder / "model.onnx", output), family="yolox")
    return jdl.load(b.save(folder / "model.onnx", output, **METADATA))


def squares(classes, task="detect", points=(2, 3), names=("red", "green", "blue")):
    generator = np.random.default_rng(0)
    examples = []
    for index in range(24):
        image = generator.integers(0, 60, (64, 96, 3), np.uint8)
        x, y = generator.integers(0, 32, 2)
        image[y : y + 32, x : x + 40, index % classes] = 255
        corners = np.array([[x, y], [x + 40, y], [x + 40, y + 32], [x, y + 32]]) / [96, 64]
        shapes = {
            "segment": {"masks": [corners]},
            "pose": {"keypoints": [np.c_[np.resize(corners, (points[0], 2)), [2] * points[0]][:, : points[1]]]},
            "obb": {"corners": [corners]},
        }
        examples.append(jdl.data.Example(image, [corners[::2].ravel()], [index % classes], **shapes.get(task, {})))
    return jdl.data.Dataset(examples, names[:classes])


def refitted(model, classes, input_size=None):
    return jdl.refit(model, squares(classes), input_size)


def shaken(model):
    """Moves every weight, as training would."""
    for _, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Param):
            variable.set_value(jax.device_put(np.asarray(variable[...]) + normal(1, *variable.shape) / 5))
    return model


def inputs(model, kind="ultralytics"):
    return np.abs(normal(0, 2, *model.detector_spec.input_shape)) * (100 if kind == "yolox" else 0.5)


def metadata(path):
    return {each.key: each.value for each in onnx.load(path).metadata_props}


def test_batch_norm_comes_back_and_changes_nothing(tmp_path):
    """The file is a YOLOX with its decoding inside, in an opset whose operators take their axes as attributes."""
    b = Builder(opset=11)
    offsets, sizes, scores = b.Split(onnx_files.yolox(b), split=[2, 2, 3], axis=2, outputs=3)
    cells, strides = onnx_files.cells()
    y = b.Concat(b.Mul(b.Add(offsets, cells), strides), b.Mul(b.Exp(sizes), strides), scores, axis=2)
    model = refitted(jdl.load(b.save(tmp_path / "model.onnx", y), family="yolox"), 2)
    assert model.layers["Conv_0"].norm is not None
    x = inputs(model, "yolox")
    write_best_onnx(model, tmp_path / "best.onnx")
    assert_close(runtime(tmp_path / "best.onnx", x)[0], runtime(tmp_path / "model.onnx", x)[0], 1e-4)
    # The statistics are the data's, so a batch of it normalises nearly as they do.
    learner = nnx.clone(model.layers["Conv_0"])
    learner.train()
    images = np.stack([jdl.preprocess(each.image, model.detector_spec) for each in squares(2).examples[::2]])
    assert_close(nnx.jit(type(learner).__call__)(learner, images), model.layers["Conv_0"](images), 5e-3)


@pytest.mark.parametrize("kind", KINDS)
@SLOW
def test_new_classes_and_size_in_the_originals_convention(tmp_path, kind):
    original = loaded(kind, tmp_path)
    model = shaken(refitted(original, 3, (64, 96)))
    write_best_onnx(model, path := tmp_path / "best.onnx")
    x = inputs(model, kind)
    want = runtime(path, x)
    shape = {"ultralytics": (2, 7, 126), "end_to_end": (2, 10, 6), "yolox": (2, 126, 8), "caffe": (2, 17 * 25 * 8)}
    assert want[0].shape == shape[kind]
    jdl.save(model, tmp_path / "best.safetensors")
    for again in (jdl.load(tmp_path / "best.safetensors"), jdl.load(path)):
        assert (again.output_names, again.class_names[-3:]) == (original.output_names, ("red", "green", "blue"))
        assert again.detector_spec.bgr == original.detector_spec.bgr
        for ours, theirs in zip(jax.jit(again.__call__)(x), want, strict=True):
            assert_close(ours, theirs, 3e-4)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def in_numpy(model, x, task, values=3):
    """Decodes the model's logits by Ultralytics' rules. Returns rows of centre, size, scores and the task's values."""
    (model := nnx.clone(model)).deterministic = False
    sides, classes, *extras = jax.device_get(jax.jit(model.__call__)(x))
    cells, strides = onnx_files.cells(x.shape[1:3])
    is_direct = sides.shape[2] == 4
    if not is_direct:
        shares = np.exp(sides.reshape(*sides.shape[:2], 4, -1))
        sides = shares @ np.arange(shares.shape[3]) / shares.sum(3)
    offsets, sizes = (sides[..., 2:] - sides[..., :2]) / 2, sides[..., :2] + sides[..., 2:]
    if task == "obb":
        extras = [extras[0] if is_direct else (sigmoid(extras[0]) - 0.25) * np.pi]
        turned = (offsets[..., :1] + 1j * offsets[..., 1:]) * np.exp(1j * extras[0])
        offsets = np.concatenate([turned.real, turned.imag], 2)
    if task == "pose":
        points = extras[0].reshape(*sides.shape[:2], -1, values)
        places = (points[..., :2] + 0.5 if is_direct else 2 * points[..., :2]) + cells[:, None]
        extras = [np.concatenate([places * strides[:, None], sigmoid(points[..., 2:])], 3).reshape(extras[0].shape)]
    return np.concatenate([(cells + 0.5 + offsets) * strides, sizes * strides, sigmoid(classes), *extras[:1]], 2)


def best_rows(table, classes, count, task):
    """The end-to-end form of one image's rows."""
    cells, labels = np.divmod(np.argsort(-table[:, 4 : 4 + classes].ravel())[:count], classes)
    centres, sizes = table[cells, :2], table[cells, 2:4]
    boxes = np.c_[centres, sizes] if task == "obb" else np.c_[centres - sizes / 2, centres + sizes / 2]
    return np.c_[boxes, table[cells, 4 + labels], labels, table[cells, 4 + classes :]]


@pytest.mark.parametrize(
    ("kind", "task"),
    [("ultralytics", "segment"), ("ultralytics", "obb"), ("end_to_end", "pose")],
)
@SLOW
def test_a_plain_detector_gets_a_tasks_head_in_ultralytics_layout(tmp_path, kind, task):
    model = shaken(jdl.refit(loaded(kind, tmp_path), squares(3, task), (64, 96)))
    assert model.layers[f"{task}/cv4.0.0"].norm is not None
    write_best_onnx(model, path := tmp_path / "best.onnx")
    x = inputs(model)
    got, want = runtime(path, x), in_numpy(model, x, task)
    assert want.shape[2] == 7 + {"segment": 32, "pose": 6, "obb": 1}[task]
    want = want.swapaxes(1, 2) if kind == "ultralytics" else [best_rows(each, 3, 10, task) for each in want]
    assert_close(got[0], np.array(want), 3e-4)
    assert [each.shape for each in got[1:]] == [(2, 32, 16, 24)] * (task == "segment")
    facts = metadata(path)
    assert (facts["task"], facts["imgsz"], facts.get("kpt_shape")) == (task, "[64, 96]", {"pose": "[2, 3]"}.get(task))
    again = jdl.load(path)
    assert again.detector_spec.task == task and again.layers.keys() == model.layers.keys()
    decoded = [each.detector_spec.decode(got, (64, 96)) for each in (model, again)]
    jax.tree.map(np.testing.assert_array_equal, *decoded)


@SLOW
def test_an_export_of_a_task_keeps_its_branches_or_changes_them(tmp_path):
    write_best_onnx(shaken(jdl.refit(loaded("ultralytics", tmp_path), squares(3, "pose"))), path := tmp_path / "a.onnx")
    x = inputs(model := jdl.load(path))
    [before] = runtime(path, x)

    def tuned(data):
        write_best_onnx(jdl.refit(model, data, task=data.task), tmp_path / "b.onnx")
        return runtime(tmp_path / "b.onnx", x)[0], metadata(tmp_path / "b.onnx")

    got, _ = tuned(squares(2, "pose", (2, 2), names=("blue", "red")))
    assert_close(got, before[:, [0, 1, 2, 3, 6, 4, 7, 8, 10, 11]], 1e-4)
    got, facts = tuned(squares(3, "pose", (5, 3)))
    assert_close(got[:, :7], before[:, :7], 1e-4)
    assert (got.shape[1], facts["kpt_shape"]) == (22, "[5, 3]")
    got, facts = tuned(squares(3))
    assert_close(got, before[:, :7], 1e-4)
    assert facts["task"] == "detect" and "kpt_shape" not in facts


@SLOW
@needs_reference
@pytest.mark.parametrize("name", ["yolo11n-pose", "yolo11n-obb", "yolo26n-seg"])
def test_a_real_export_of_a_task_is_refitted_without_change(tmp_path, name):
    model = jdl.load(path := REFERENCE / "zoo" / "tasks" / name / "model.onnx")
    points = ast.literal_eval(metadata(path).get("kpt_shape", "[2, 3]"))
    data = squares(len(model.class_names), model.detector_spec.task, points, model.class_names)
    write_best_onnx(jdl.refit(model, data), tmp_path / "best.onnx")
    x = inputs(model)[:1]
    for got, want in zip(runtime(tmp_path / "best.onnx", x), runtime(path, x), strict=True):
        ordered = functools.partial(np.sort, axis=1) if "26" in name else np.asarray  # Close scores may change places.
        assert_close(ordered(got), ordered(want), 1e-3)


def of_any_size(b):
    """Returns [N, 6, K] from one bin a side, with a grid that follows the maps."""
    x, levels = "images", []
    for stride, step, channels in ((8, 8, 3), (16, 2, 6), (32, 2, 6)):
        x = b.silu(b.conv(x, channels, 6, 3, step))
        height, width = (b.Gather(b.Shape(x), axis) for axis in (2, 3))
        index = b.Reshape(b.Range(0, b.Mul(height, width), 1), [1, 1, -1])
        points = b.Add(b.Cast(b.Concat(b.Mod(index, width), b.Div(index, width), axis=1), to=1), 0.5)
        near, far = b.Split(b.Reshape(b.conv(x, 6, 4), [0, 4, -1]), axis=1, outputs=2)
        boxes = b.Concat(b.Add(points, b.Div(b.Sub(far, near), 2.0)), b.Add(near, far), axis=1)
        levels.append(b.Concat(b.Mul(boxes, float(stride)), b.Sigmoid(b.Reshape(b.conv(x, 6, 2), [0, 2, -1])), axis=1))
    return b.Concat(*levels, axis=2)


def test_a_dynamic_export_stays_dynamic(tmp_path):
    b = Builder(("batch", 3, "height", "width"), 12)
    onnx.save(b.model(of_any_size(b), **METADATA), tmp_path / "m.onnx")
    model = shaken(jdl.refit(jdl.load(tmp_path / "m.onnx"), squares(3, "pose"), (64, 96)))
    write_best_onnx(model, path := tmp_path / "best.onnx")
    assert onnx.load(path).opset_import[0].version == 12
    x = np.abs(normal(0, 3, 96, 32, 3))
    assert_close(runtime(path, x, batch=3)[0], in_numpy(model, x, "pose").swapaxes(1, 2), 3e-4)


def test_an_export_with_nms_inside_is_tuned_to_centres(tmp_path):
    b = Builder()
    rows = b.Transpose(onnx_files.ultralytics(b, corners=True), perm=[0, 2, 1])
    boxes, scores = b.Split(rows, [4, 2], axis=2, outputs=2)
    chosen = b.NonMaxSuppression(boxes, b.Transpose(scores, perm=[0, 2, 1]))
    with pytest.warns(jdl.JdlWarning, match="is cut before its NMS"):
        model = jdl.load(b.save(tmp_path / "nms.onnx", chosen, args="{'nms': True}", **METADATA))
    write_best_onnx(refitted(model, 2), path := tmp_path / "best.onnx")
    plain = loaded("ultralytics", tmp_path)
    assert_close(runtime(path, inputs(plain))[0], runtime(tmp_path / "model.onnx", inputs(plain))[0], 1e-4)
    assert "args" not in metadata(path) and jdl.load(path).output_names == ("output0",)


@pytest.mark.parametrize(("family", "task"), [("YOLOv8", "segment"), ("YOLO26", "obb")])
@SLOW
def test_one_of_jdls_own_networks_is_written_in_that_layout(tmp_path, family, task):
    options = {"task": task, "input_size": (32, 64), "features": (8, 8, 16, 16, 32), "rngs": nnx.Rngs(0)}
    (model := shaken(getattr(jdl.yolo, family)(2, **options))).eval()
    model.class_names = ("cat", "dog")
    write_best_onnx(model, path := tmp_path / "best.onnx")
    x = 20 * inputs(model)[:1]
    got, [want] = runtime(path, x), in_numpy(model, x, task)
    if family == "YOLO26":  # Close scores may change places.
        assert_close(np.sort(got[0][0], 0), np.sort(best_rows(want, 2, 42, task), 0), 3e-4)
    else:
        assert_close(got[0][0], want.T, 3e-4)
        assert_close(got[1].transpose(0, 2, 3, 1), jax.jit(model.__call__)(x)[3], 3e-4)
    assert (metadata(path)["names"], jdl.load(path).detector_spec.task) == ("{0: 'cat', 1: 'dog'}", task)


@SLOW
def test_a_loss_that_was_set_after_refitting_is_kept(tmp_path):
    model = refitted(loaded("ultralytics", tmp_path), 2)
    assert refitted(model, 3).detector_spec.loss == model.detector_spec.loss
    model.detector_spec = dataclasses.replace(model.detector_spec, loss=(own := lambda *_: {}))
    assert refitted(model, 3).detector_spec.loss is own
    with pytest.raises(jdl.JdlError, match="own loss is for the task 'detect'"):
        jdl.refit(model, squares(2, "obb"))


def test_a_file_that_fails_its_check_is_not_written(tmp_path, monkeypatch):
    model = refitted(loaded("yolox", tmp_path), 2)
    monkeypatch.setattr(unfolding, "with_norm_folded", lambda kernel, bias, mean, *_: (kernel, mean))
    with pytest.warns(jdl.JdlWarning, match="best.onnx: was not written, as .* differs from jdl's"):
        write_best_onnx(model, tmp_path / "best.onnx")
    assert not (tmp_path / "best.onnx").exists()


def test_heads_and_sizes_that_cannot_be_refitted(tmp_path):
    b = Builder()
    taller = b.Mul(onnx_files.ultralytics(b), [[1.0], [1], [1], [1.2], [1], [1]])
    with pytest.raises(jdl.JdlError, match="its head is not the usual one of 'ultralytics'"):
        refitted(jdl.load(b.save(tmp_path / "taller.onnx", taller, **METADATA)), 2)
    with pytest.raises(jdl.JdlError, match="multiples of 32"):
        refitted(loaded("ultralytics", tmp_path), 2, (48, 64))
