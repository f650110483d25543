"""What a model already knows is kept, measured, and not trained away."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import jdl
from jdl.training._familiarity import Knowledge
from jdl.training._refitting import kept_classes
from tests.cli.running import run
from tests.formats.test_fine_tuning import loaded
from tests.support import assert_close, randomised
from tests.training.scenes import Tiny, TinySsd, scenes, write_cfg
from tests.training.test_train import values

OPTIONS = {"validations": 1, "devices": 1, "log": None}


def named(names):
    return jdl.data.Dataset(scenes(2).examples, names)


def shapes(seeds, names=jdl.demo.NAMES):
    return jdl.data.Dataset([jdl.demo.scene(seed) for seed in seeds], names)


def decoded(model):
    spec = model.detector_spec
    x = np.random.default_rng(0).random((1, *spec.input_shape), np.float32)
    return jax.device_get(jax.jit(lambda x: spec.decode(model(x), spec.input_shape[:2]))(x))


@pytest.mark.parametrize("kind", ["darknet", "anchor_free", "ssd", "ultralytics", "yolox", "caffe"])
@pytest.mark.exhaustive
def test_classes_keep_their_filters_by_name_in_any_order_and_beside_new_ones(tmp_path, kind):
    own = {"darknet": lambda: jdl.darknet.load(write_cfg(tmp_path)), "anchor_free": Tiny, "ssd": lambda: TinySsd(4)}
    old = randomised(own[kind]()) if kind in own else loaded(kind, tmp_path)
    old.fresh_layers = ()
    old.eval()
    old_boxes, before = decoded(old)
    first = int(old.detector_spec.background)
    count = before.shape[2] - first
    old.class_names = ("background", "tvmonitor", *["dog"] * (count - 2), "cat")[1 - first :]
    boxes, after = decoded(jdl.refit(old, named(["cat", "new", "tv"])))
    assert_close(boxes, old_boxes, 1e-4)
    if first:  # A softmax keeps the ratios of what it keeps.
        before, after = (each[..., 1:] / each[..., -1:] for each in (before[..., [0, 1, -1, 1]], after))
        assert_close(after[..., 0], before[..., 1], 1e-4)
    else:
        assert_close(after[..., [0, 2]], before[..., [-1, 0]], 1e-4)
        assert after[..., 1].max() < 0.02


@pytest.mark.parametrize(
    ("own", "names", "listed", "want"),
    [
        (None, "xy", "", (None, None)),
        (None, "xyz", "", (0, 1, 2)),
        (None, "zx", "xyz", (2, 0)),
        ("abc", "xyz", "xyz", (0, 1, 2)),
        ("abc", "cyz", "cyz", (2, None, None)),
        ("abc", "zx", "xyz", (None, None)),
    ],
)
def test_without_names_only_an_equal_number_of_classes_is_kept(own, names, listed, want):
    model = jdl.load("demo")
    model.class_names = own and tuple(own)
    assert kept_classes(model, list(names), list(listed), print) == want


def test_a_head_that_cannot_be_reordered_is_refused():
    model = Tiny()
    del model.head
    model.head = lambda maps: (maps[0].reshape(1, -1, 4), maps[0].reshape(1, -1, 4)[..., :2])
    model.class_names = ("blue", "red")
    with pytest.raises(jdl.JdlError, match="the model's classes in other places"):
        jdl.refit(model, scenes(2))


def test_an_ssd_keeps_the_input_size_of_its_priors():
    model = TinySsd(3)
    height, width, _ = shape = model.detector_spec.input_shape
    assert jdl.refit(model, scenes(2), (height, width)).detector_spec.input_shape == shape
    with pytest.raises(jdl.JdlError, match="this model's priors fix it"):
        jdl.refit(model, scenes(2), (height, 2 * width))


def test_familiarity_falls_with_new_classes_and_with_new_images():
    for known, start, want in [
        ((1, 1, 1, 1), (0.3, 0.0, 0.0, 0.6), 1),
        ((1, 0, 0, 0), (0.3, 0.0, 0.0, 0.0), 0.25),
        ((1, 1, 1, 1), (0.001, 0.002, 0.0, 0.0), 0.02),
        ((0, 0, 1, 0), (0.0, 0.0, 0.0, 0.0), 0),
    ]:
        assert Knowledge(known, (5, 5, 0, 5), start).familiarity() == pytest.approx(want)


def test_gains_lower_the_familiarity_and_forgetting_raises_it():
    knowledge = Knowledge((True, False), (5, 5), (0.5, 0.0))
    for familiarity, ap50, rise, want in [
        (0.5, (0.5, 0.01), 0.005, 0.4),
        (0.5, (0.9, 0.9), 0.65, 0.25),
        (0.1, (0.9, 0.9), 0.65, 0),
        (0.5, (0.5, 0.1), -0.1, 0.5),
        (0.25, (0.4, 0.9), 0.4, 0.5),
        (0.7, (0.4, 0.9), 0.4, 0.75),
    ]:
        assert knowledge.corrected(familiarity, ap50, rise) == pytest.approx(want)


@pytest.mark.exhaustive
def test_known_filters_move_slowly_and_new_ones_quickly(tmp_path):
    start, data = jdl.load("demo"), shapes(range(8), [*jdl.demo.NAMES, "star"])
    seen, options = [], OPTIONS | {"validation": shapes(range(8, 12), data.names), "steps": 1, "batch_size": 2}
    result = jdl.train(start, data, tmp_path, callback=seen.append, **options)
    assert (seen[0].evaluation.map50, seen[0].best_step) == (result.start_map50, 1)  # A tie goes to the later weights.
    last = jdl.load(tmp_path / "best.cfg", tmp_path / "last.weights")
    assert result.start_map50 == json.loads((tmp_path / "metrics.json").read_text())["start_map50"]
    assert result.start_map50 * 4 == pytest.approx(jdl.evaluate(start, shapes(range(8, 12))).map50 * 3)
    before, after = (np.reshape(each.layers[-2].bias[...], (3, -1)) for each in (start, last))
    # Adam's first step is as long as the rate.
    known, new = np.abs(after[:, :8] - before).max(), np.abs(after[:, 8] + 4.5).max()
    assert (known, new) == pytest.approx((result.history[0]["rate"], 0.002), rel=0.02)
    assert known < new / 10


@pytest.mark.exhaustive
def test_a_run_that_harms_the_model_goes_back_and_slows_down_and_keeps_its_statistics(tmp_path, monkeypatch):
    monkeypatch.setattr(jdl.training._recipes, "_RATE", 100)
    lines, start = [], jdl.load("demo")
    options = OPTIONS | {"steps": 2, "validations": 2, "batch_size": 2, "log": lines.append}
    result = jdl.train(start, shapes(range(4)), tmp_path, validation=shapes(range(8, 10)), **options)
    assert [line.endswith("back to the weights of step 0") for line in lines[-2:]] == [True, False]
    first, second = (row["rate"] for row in result.history)
    assert second == pytest.approx(first * 150**-0.25 * 0.505)  # halfway down the cosine
    last = jdl.load(tmp_path / "best.cfg", tmp_path / "last.weights")
    assert np.abs(values(last) - values(start)).max() < first / 2
    assert_close(values(last, nnx.BatchStat), values(start, nnx.BatchStat), 0)


@pytest.mark.exhaustive
def test_a_worse_model_is_never_called_the_best(tmp_path):
    jdl.demo.write_scenes(tmp_path / "data", 20)
    options = ["--out", tmp_path / "run", "--steps", 2, "--validations", 1, "--devices", 1, "--learning-rate", 0.5]
    result = run("train", "demo", tmp_path / "data", *options)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["history"][-1]["map50"] < 0.5 < metrics["start_map50"]
    assert f"starting model has a validation mAP@0.5 of {metrics['start_map50']:.3f}" in result.stderr
    assert "  best" not in result.stderr and "no later one was as good" in result.stdout
    assert_close(values(jdl.load(tmp_path / "run")), values(jdl.load("demo")), 0)
    assert run("train", "demo", tmp_path / "data", *options, "--resume").stdout == result.stdout
