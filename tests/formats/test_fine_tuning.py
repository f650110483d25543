"""Refitting keeps what an export computes, and a run's best.onnx can replace the export."""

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
from tests.support import assert_close, normal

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


@pytest.mark.parametrize("kind", ["ultralytics", "yolox"])
def test_batch_norm_comes_back_and_changes_nothing(tmp_path, kind):
    model = refitted(loaded(kind, tmp_path), 2)
    assert model.layers["Conv_0"].norm is not None
    x = inputs(model, kind)
    assert_close(jax.jit(model.__call__)(x)[0], runtime(tmp_path / "model.onnx", x)[0], 1e-4)
    # The statistics are the data's, so a batch of it normalises nearly as they do.
    learner = nnx.clone(model.layers["Conv_0"])
    learner.train()
    images = np.stack([jdl.preprocess(each.image, model.detector_spec) for each in squares(2).examples[::2]])
    assert_close(nnx.jit(type(learner).__call__)(learner, images), model.layers["Conv_0"](images), 5e-3)


@pytest.mark.parametrize("kind", KINDS)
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
