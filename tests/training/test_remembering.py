"""What a model was trained with comes back through `load` and `restore` alike."""

import dataclasses

import numpy as np
import pytest
from flax import nnx
from PIL import Image

import jdl
from jdl.models.best_onnx import write_best_onnx
from tests.cli.running import run
from tests.formats.test_fine_tuning import loaded
from tests.support import assert_close
from tests.training.scenes import Tiny, scenes, write_cfg
from tests.training.test_known_classes import OPTIONS


@pytest.mark.exhaustive
def test_restore_gives_the_model_that_was_trained_even_with_remat_inside(tmp_path):
    model = Tiny(nnx.remat(lambda block, x: block(x)))
    options = OPTIONS | {"steps": 1, "batch_size": 2, "input_size": (16, 24), "stretch_contrast": True, "freeze": 1}
    trained = jdl.train(model, scenes(3), tmp_path, **options).model
    jdl.training.restore(model := Tiny(classes=2), tmp_path / "best.safetensors")
    assert (model.detector_spec, model.class_names) == (trained.detector_spec, ("red", "blue"))
    assert (model.detector_spec.input_shape, model.detector_spec.stretch_contrast) == ((16, 24, 3), True)
    assert np.abs(model.block.norm.mean[...]).max() > 0
    x = np.random.default_rng(0).random((1, 16, 24, 3), np.float32)
    assert_close(*(nnx.jit(lambda model: model(x)[1])(each) for each in (model, trained)))


@pytest.mark.parametrize("kind", ["jit", "scan"])
def test_a_model_with_other_transforms_inside_can_be_refitted(kind):
    def scanned(block, x):
        step = nnx.scan(
            lambda carry: (carry[0], carry[0](carry[1])), in_axes=(nnx.Carry,), out_axes=nnx.Carry, length=2
        )
        return step((block, x))[1]

    model = Tiny(scanned if kind == "scan" else nnx.jit(lambda block, x: block(x)))
    assert jdl.refit(model, scenes(2)).head.num_classes == 2


def test_a_model_that_was_saved_in_training_mode_goes_on_learning_and_its_bytes_repeat(tmp_path):
    model, contents = Tiny(), set()
    for _ in range(8):
        jdl.save(model, tmp_path / "a.safetensors")
        contents.add((tmp_path / "a.safetensors").read_bytes())
    jdl.training.restore(model, tmp_path / "a.safetensors")
    assert len(contents) == 1 and not model.block.norm.use_running_average


def test_a_spec_that_cannot_take_what_was_saved_is_refused(tmp_path):
    class Derived(nnx.Module):
        def __init__(self, size):
            self.size = size

        def __call__(self, x):
            return x

        detector_spec = property(lambda self: jdl.yolo.detector_spec((self.size, 32, 3)))

    jdl.save(Derived(64), tmp_path / "a.safetensors")
    jdl.training.restore(Derived(64), tmp_path / "a.safetensors")
    with pytest.raises(jdl.WeightsError, match=r"is a property, so it cannot take input_shape=\(64, 32, 3\)"):
        jdl.training.restore(Derived(32), tmp_path / "a.safetensors")


def test_a_darknet_network_takes_the_saved_size_and_refuses_other_anchors(tmp_path):
    text = (cfg := write_cfg(tmp_path)).read_text()
    model = jdl.load(cfg)
    cfg.write_text(text.replace("width=48", "width=64\nletter_box=1"))
    jdl.save(jdl.load(cfg), tmp_path / "a.safetensors")
    jdl.training.restore(model, tmp_path / "a.safetensors")
    assert (model.detector_spec.input_shape, model.detector_spec.letterbox) == ((32, 64, 3), True)
    cfg.write_text(text.replace("anchors=8", "anchors=9"))
    with pytest.raises(jdl.WeightsError, match="other heads, anchors or dialect"):
        jdl.training.restore(jdl.load(cfg), tmp_path / "a.safetensors")


@pytest.mark.parametrize(("dialect", "letterbox"), [("alexeyab", "top_left"), ("pjreddie", False)])
def test_a_darknet_network_keeps_other_pixels_through_refitting_and_in_every_file(tmp_path, dialect, letterbox):
    model, plain = (jdl.load(write_cfg(tmp_path), dialect=dialect) for _ in range(2))
    pixels = {"mean": (0.1, 0.2, 1 / 3), "std": 1e-5, "bgr": True, "letterbox": letterbox, "pad_value": 0.0}
    model.detector_spec = dataclasses.replace(model.detector_spec, align_corners=False, **pixels)
    for name in ("a.safetensors", "b.cfg"):
        jdl.save(model, tmp_path / name)
    jdl.training.restore(plain, tmp_path / "a.safetensors")
    loaded = jdl.load(tmp_path / "a.safetensors"), jdl.load(tmp_path / "b.cfg", dialect=dialect)
    for each in (model, plain, jdl.refit(model, scenes(2)), *loaded):
        assert vars(each.detector_spec).items() >= {**pixels, "align_corners": False}.items()
    with pytest.raises(jdl.JdlError, match="only its input's size and pixels can change, not its nms"):
        model.detector_spec = dataclasses.replace(model.detector_spec, nms=False)


@pytest.mark.exhaustive
def test_a_model_that_was_trained_with_stretched_contrast_stretches_it_unasked(tmp_path):
    examples = []
    for seed in range(3):
        scene = jdl.demo.scene(seed)
        grey = np.asarray(Image.fromarray(np.asarray(scene.image)).convert("L"), np.uint16)
        Image.fromarray(grey * 60).save(tmp_path / f"{seed}.png")
        examples.append(dataclasses.replace(scene, image=tmp_path / f"{seed}.png"))
    data, image = jdl.data.Dataset(examples, jdl.demo.NAMES), examples[0].image
    jdl.train(jdl.load("demo"), data, tmp_path / "run", steps=1, batch_size=2, stretch_contrast=True, **OPTIONS)
    predictor = jdl.for_inference(jdl.load(tmp_path / "run/best.cfg", tmp_path / "run/best.weights"))
    assert jdl.evaluate(predictor, data) == jdl.evaluate(predictor, data, stretch_contrast=True)
    want = jdl.detect(predictor, image, stretch_contrast=True)
    assert len(want) and np.array_equal(jdl.detect(predictor, image).confidence, want.confidence)
    assert len({run("detect", tmp_path / "run", image, *flag).stdout for flag in ([], ["--stretch-contrast"])}) == 1


def test_an_onnx_file_keeps_the_stretching_too(tmp_path):
    data = dataclasses.replace(scenes(2), stretch_contrast=True)
    model = jdl.refit(loaded("ultralytics", tmp_path), data)
    jdl.save(model, tmp_path / "best.safetensors")
    write_best_onnx(model, tmp_path / "best.onnx")
    for name in ("best.onnx", "best.safetensors"):
        assert jdl.load(tmp_path / name).detector_spec.stretch_contrast
