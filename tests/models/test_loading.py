"""`jdl.load` and `jdl.save`, and the commands on each kind of source."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from PIL import Image

import jdl
from tests.cli.running import run
from tests.support import DATA, assert_close
from tests.training.scenes import scenes, write_cfg, write_scenes

CASE = DATA / "layers" / "conv-bn-pjreddie"


def test_a_darknet_network_comes_back_from_one_file_with_its_dialect(tmp_path):
    jdl.save(jdl.load(CASE / "net.cfg", CASE / "net.weights", dialect="pjreddie"), tmp_path / "a.safetensors")
    model, want = jdl.load(tmp_path / "a.safetensors"), np.load(CASE / "expected.npz")
    assert_close(model(want["input"])[0], want[f"layer_{len(model.layers) - 1}"])
    for name in ("b.cfg", "b.weights"):
        jdl.save(model, tmp_path / name)
    assert (tmp_path / "b.weights").read_bytes()[20:] == (CASE / "net.weights").read_bytes()[20:]
    assert jdl.compare(jdl.load(tmp_path / "b.cfg", tmp_path / "b.weights", dialect="pjreddie"), CASE / "expected.npz")


def test_a_network_that_was_changed_is_not_built_again_as_it_was(tmp_path):
    model = jdl.load("demo")
    model.train()
    jdl.save(model, tmp_path / "a.safetensors")
    assert jdl.load(tmp_path / "a.safetensors").layers[0].activation == "leaky"
    model.layers[0].activation = "relu"
    jdl.save(model, tmp_path / "a.safetensors")
    with pytest.raises(jdl.WeightsError, match="holds weights, but no architecture"):
        jdl.load(tmp_path / "a.safetensors")


def test_names_come_from_the_model_a_list_or_a_file(tmp_path):
    (tmp_path / "a.names").write_text("a\nb\nc")
    assert jdl.load("demo").class_names == jdl.demo.NAMES
    assert jdl.load("demo", names=tmp_path / "a.names").class_names == jdl.load("demo", names=list("abc")).class_names


def test_what_cannot_be_loaded_or_saved_says_why(tmp_path):
    jdl.save(jdl.nn.L2Normalize(2), tmp_path / "own.safetensors")
    for attempt, message in [
        (lambda: jdl.load(tmp_path / "own.safetensors"), r"no architecture .* jdl\.training\.restore"),
        (lambda: jdl.load(tmp_path), "taken for the folder of a run, but it has no best"),
        (lambda: jdl.load("demo", names=["a"]), "1 names, but the model has 3 classes"),
        (lambda: jdl.load("demo", "mine.weights"), "demo has weights of its own"),
        (lambda: jdl.load("demo", family="yolox"), "needs no family"),
        (lambda: jdl.training.restore(abs, tmp_path / "own.safetensors"), "must be an NNX module"),
        (lambda: jdl.load("deno"), "did you mean 'demo'"),
        (lambda: jdl.save(jdl.load("demo"), tmp_path / "a.pt"), "its suffix names no format"),
    ]:
        with pytest.raises(jdl.JdlError, match=message):
            attempt()


def test_save_refuses_what_hides_its_weights_and_keeps_the_earlier_file(tmp_path):
    model, scale = jdl.nn.L2Normalize(2), np.ones(2)
    jdl.save(model, path := tmp_path / "own.safetensors")
    before = path.read_bytes()
    for hiding, message in [
        (jdl.for_inference(model), "a Predictor has no variables"),
        (lambda x: x * scale, "a function has no variables"),
        (jax.jit(lambda x: model(x)), "closes over|has no variables"),
        (lambda x: model(x), "closes over 'model'"),
        (nnx.Sequential(jdl.nn.L2Normalize(2), lambda x: model(x)), "closes over 'model'"),
    ]:
        with pytest.raises(jdl.JdlError, match=message):
            jdl.save(hiding, path)
    assert path.read_bytes() == before


@pytest.mark.exhaustive
def test_a_runs_folder_is_its_best_model_with_its_names_and_its_dialect(tmp_path):
    start, options = jdl.load(write_cfg(tmp_path), dialect="pjreddie"), {"validations": 1, "devices": 1, "log": None}
    want = jdl.train(start, scenes(4), tmp_path / "run", validation=scenes(1, 1), steps=1, **options).model
    model = jdl.load(tmp_path / "run")
    assert (model.class_names, model.detector_spec.letterbox) == (("red", "blue"), True)
    jax.tree.map(np.testing.assert_array_equal, *(jax.tree.leaves(nnx.state(each)) for each in (model, want)))
    data = write_scenes(tmp_path / "data", train=2, val=1)
    assert json.loads(run("eval", tmp_path / "run", data, "--json").stdout)["map50"] == jdl.evaluate(want, data).map50
    assert (
        "would replace the file that it starts from"
        in run("train", tmp_path / "run", data, "--out", tmp_path / "run").stderr
    )


@pytest.mark.exhaustive
def test_an_ssd_works_in_every_command(tmp_path):
    model, path = jdl.ssd.SSD300(4, variant="torchvision", rngs=nnx.Rngs(0)), tmp_path / "ssd.safetensors"
    model.class_names = ("background", "a", "b", "c")
    jdl.save(model, path)
    Image.fromarray(jdl.demo.scene(0).image).save(photo := tmp_path / "photo.png")
    want = jdl.detect(jdl.for_inference(model), photo, score_threshold=0.26)
    rows = json.loads(run("detect", path, photo, "--json", "--threshold", 0.26).stdout)["detections"]
    assert [row["name"] for row in rows] == [want.names[each] for each in want.class_id] != []

    summary = json.loads(run("summary", path, "--json").stdout)
    assert summary["weights_floats"] == sum(each.size for each in safetensors.numpy.load_file(path).values())
    assert (summary["layers"][0]["name"], summary["layers"][0]["flops"]) == ("stages.0.layers.0", 2 * 27 * 64 * 300**2)
    x = np.random.default_rng(0).random((1, 300, 300, 3), np.float32)
    np.savez(tmp_path / "dump.npz", input=x, **{"stages.0.layers.0": model.stages[0].layers[0](x[..., ::-1])})
    assert (
        "Layer stages.0.layers.0: it matches with the input's channels"
        in run("compare", path, tmp_path / "dump.npz").stdout
    )
    assert "with the background first" in run("export", path, tmp_path / "ssd.onnx").stdout

    data, out = write_scenes(tmp_path / "data", train=1, val=1), tmp_path / "run"
    options = ["--steps", 1, "--batch-size", 1, "--devices", 1, "--freeze", "stages", "--freeze", "normalize"]
    assert "best.safetensors, names.txt" in run("train", path, data, "--out", out, *options).stdout
    trained = jdl.load(out)
    assert trained.class_names == ("background", "red", "blue")
    same = [
        np.array_equal(*(pick(each).kernel[...] for each in (model, trained)))
        for pick in (lambda m: m.stages[5].layers[1], lambda m: m.head.code_layers[0])
    ]
    assert same == [True, False]
    assert run("eval", out, data).exit_code == 0
