"""Refitting keeps what an export computes, and a run's best.onnx can replace the export."""

import jax
import numpy as np
import onnx
import pytest
from flax import nnx

import jdl
from jdl._backend.grids import from_yolox
from jdl._modules.trainable import trainable
from jdl.training._refitting import fitted
from tests.formats import caffe_files, onnx_files
from tests.formats.onnx_files import METADATA, Builder, runtime
from tests.support import assert_close, normal

KINDS = ["ultralytics", "end_to_end", "yolox", "caffe"]


def loaded(kind, folder, **options):
    if kind == "caffe":
        return jdl.load(*caffe_files.write(folder), mean=127, std=128, bgr=True)
    b = Builder()
    output = getattr(onnx_files, kind)(b, **options)
    if kind == "yolox":
        return jdl.load(b.save(folder / "model.onnx", output), family="yolox")
    return jdl.load(b.save(folder / "model.onnx", output, **METADATA))


def squares(classes):
    generator = np.random.default_rng(0)
    examples = []
    for index in range(24):
        image = generator.integers(0, 60, (64, 96, 3), np.uint8)
        x, y = generator.integers(0, 32, 2)
        image[y : y + 32, x : x + 40, index % classes] = 255
        examples.append(jdl.data.Example(image, [[x / 96, y / 64, (x + 40) / 96, (y + 32) / 64]], [index % classes]))
    return jdl.data.Dataset(examples, ["red", "green", "blue"][:classes])


def refitted(model, classes, **settings):
    return fitted(model, squares(classes), jdl.training.Settings(**settings), lambda _: None)


def inputs(model, kind):
    return np.abs(normal(0, 2, *model.input_shape)) * (100 if kind == "yolox" else 0.5)


@pytest.mark.parametrize("kind", ["ultralytics", "yolox"])
def test_batch_norm_comes_back_and_changes_nothing(tmp_path, kind):
    model = refitted(loaded(kind, tmp_path), 2)
    assert model.layers["Conv_0"].norm is not None
    x = inputs(model, kind)
    assert_close(jax.jit(model.__call__)(x)[0], runtime(tmp_path / "model.onnx", x)[0], 1e-4)
    # The statistics are the data's, so a batch of it normalises nearly as they do.
    learner = nnx.clone(model.layers["Conv_0"])
    learner.train()
    spec = model.detector_spec
    images = np.stack([jdl.preprocess(each.image, spec) for each in squares(2).examples[::2]])
    assert_close(nnx.jit(type(learner).__call__)(learner, images), model.layers["Conv_0"](images), 5e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_new_classes_and_size_in_the_originals_convention(tmp_path, kind):
    original = loaded(kind, tmp_path)
    model = refitted(original, 3, input_size=(64, 96))
    for _, variable in nnx.iter_graph(model):  # as training would
        if isinstance(variable, nnx.Param):
            variable.set_value(jax.device_put(np.asarray(variable[...]) + normal(1, *variable.shape) / 5))
    trainable(model).write(tmp_path, "best", 0)
    onnx.checker.check_model(tmp_path / "best.onnx", full_check=True)
    x = inputs(model, kind)
    want = runtime(tmp_path / "best.onnx", x)
    shape = {"ultralytics": (2, 7, 126), "end_to_end": (2, 10, 6), "yolox": (2, 126, 8), "caffe": (2, 17 * 25 * 8)}
    assert want[0].shape == shape[kind]
    for again in (jdl.load(tmp_path), jdl.load(tmp_path / "best.onnx")):
        assert (again.output_names, again.class_names[-3:]) == (original.output_names, ("red", "green", "blue"))
        assert again.detector_spec.bgr == original.detector_spec.bgr
        for ours, theirs in zip(jax.jit(again.__call__)(x), want, strict=True):
            assert_close(ours, theirs, 3e-4)


def test_yolox_logits_decode_as_its_outputs_do():
    codes, objectness, classes = normal(0, 1, 42, 4), 3 * normal(1, 1, 42, 1), 3 * normal(2, 1, 42, 2)
    boxes, scores = jdl.ops.decode_anchor_free(*from_yolox(codes, objectness, classes), onnx_files.SIZE)
    grid, strides = onnx_files.cells()
    assert_close((boxes[0, :, :2] + boxes[0, :, 2:]) / 2, (codes[0, :, :2] + grid) * strides / [64, 32])
    assert_close(boxes[0, :, 2:] - boxes[0, :, :2], np.exp(codes[0, :, 2:]) * strides / [64, 32])
    assert_close(scores, 1 / (1 + np.exp(-objectness)) / (1 + np.exp(-classes)))


def test_heads_and_sizes_that_cannot_be_refitted(tmp_path):
    with pytest.raises(jdl.JdlError, match="its head is not the usual one of 'ultralytics'"):
        refitted(loaded("ultralytics", tmp_path, box_gain=1.2), 2)
    with pytest.raises(jdl.JdlError, match="multiples of 32"):
        refitted(loaded("ultralytics", tmp_path), 2, input_size=(48, 64))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_learns(tmp_path, kind):
    settings = {"steps": 120, "validations": 3, "devices": 1, "learning_rate": 0.02, "log": None}
    result = jdl.train(loaded(kind, tmp_path), squares(3), tmp_path / "run", **settings)
    first, *_, last = (sum(row["loss"].values()) for row in result.history)
    assert last < 0.9 * first
    x = inputs(result.model, kind)
    assert_close(jax.jit(result.model.__call__)(x)[0], runtime(tmp_path / "run" / "best.onnx", x)[0], 3e-4)
