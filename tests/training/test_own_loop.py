"""The trainer's public parts and hooks."""

import dataclasses
import json

import jax
import numpy as np
import optax
import pytest

import jdl
from jdl.models.own_architecture import built
from jdl.training import _engine
from jdl.training._checkpoints import read_checkpoint
from jdl.training._inputs import Inputs
from jdl.training._splits import Sources, training_and_validation
from tests.cli.running import run
from tests.formats.test_fine_tuning import loaded
from tests.support import assert_close
from tests.training.scenes import NAMES, Tiny, TinySsd, scenes, write_cfg, write_scenes
from tests.training.test_train import VALIDATION, train, values


@pytest.fixture
def model(tmp_path):
    return jdl.load(write_cfg(tmp_path))


class Source:
    def __init__(self, length, seed=0, is_random=False):
        self.length, self.seed, self.is_random, self.read = length, seed, is_random, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        [example] = scenes(1, self.seed + index + self.is_random * len(self.read)).examples
        return example.image, example.boxes, example.labels


@pytest.mark.parametrize("kind", ["ssd", pytest.param("yolox", marks=pytest.mark.exhaustive)])
def test_the_public_parts_give_the_pixels_of_detect_and_the_first_loss_of_train(tmp_path, monkeypatch, kind):
    start = TinySsd(5) if kind == "ssd" else loaded(kind, tmp_path)
    data, fed, seen, step = scenes(1), [], [], _engine.Engine.step
    monkeypatch.setattr(_engine.Engine, "step", lambda *args: fed.extend(args[2]) or step(*args))
    options = {"batch_size": 2, "steps": 1, "devices": 1, "log": None, "augmentation": jdl.data.Augmentation()}
    jdl.train(start, data, tmp_path / "run", validation=data, callback=seen.append, **options)

    model = jdl.refit(start, data)
    spec = model.detector_spec
    images, boxes, labels = next(jdl.data.batches(data, spec, 2))
    assert_close(fed[0].images, np.stack([jdl.preprocess(data.examples[0].image, spec)] * 2), 1e-5)
    model.train()
    loss = jax.jit(lambda model: spec.loss(model(images), boxes, labels, spec.input_shape[:2]))(model)
    assert seen[0].loss == pytest.approx(jax.tree.map(float, loss), rel=1e-4)


@pytest.mark.exhaustive
def test_a_callback_sees_everything_and_can_stop_a_run_that_then_resumes_exactly(model, tmp_path):
    seen = []
    whole = train(model, tmp_path / "whole", validations=2, callback=lambda progress: seen.append(progress) or 7)
    assert [(each.step, each.rate, each.loss) for each in seen] == [
        (row["step"], row["rate"], row["loss"]) for row in whole.history
    ]
    assert [each.evaluation and each.evaluation.map50 for each in seen] == [row.get("map50") for row in whole.history]
    assert (seen[-1].share, seen[-1].best_map50) == (1, whole.map50)

    stopped = train(model, tmp_path / "run", callback=lambda progress: progress.step == 3)
    assert stopped.steps == 3 and stopped.evaluation == jdl.evaluate(jdl.load(tmp_path / "run"), VALIDATION)
    assert (tmp_path / "run/report/report.json").exists()
    train(model, tmp_path / "run", resume=True)
    assert (tmp_path / "run/last.weights").read_bytes() == (tmp_path / "whole/last.weights").read_bytes()


@pytest.mark.exhaustive
def test_the_average_has_a_setting_and_an_optimiser_gets_the_loss(model, tmp_path):
    def update(gradient, state, parameters, *, value, **_):
        return jax.tree.map(lambda each: each * 0 + value / 1000, gradient), state

    optimizer = optax.chain(optax.add_noise(0, 0, 0), optax.GradientTransformationExtraArgs(lambda _: (), update))
    result = train(model, tmp_path / "run", steps=2, optimizer=optimizer, ema_decay=0.05)
    first, second = (sum(row["loss"].values()) / 1000 for row in result.history)
    moved = result.model.layers[0].kernel[...] - model.layers[0].kernel[...]
    assert_close(moved, np.full(moved.shape, first + 0.95 * second), 1e-6)
    assert read_checkpoint(tmp_path / "run/checkpoints").record["run"]["step"] == 2


@pytest.mark.exhaustive
def test_an_optimiser_that_needs_a_line_search_is_refused(model, tmp_path):
    with pytest.raises(jdl.JdlError, match=r"gets gradients, parameters and `value` alone.*value_fn"):
        train(model, tmp_path / "run", optimizer=optax.lbfgs())


@pytest.mark.exhaustive
def test_a_lazy_source_is_never_read_whole_and_a_function_augments_it(model, tmp_path):
    varied = []

    def darkened(example, random):
        varied.append(example)
        return dataclasses.replace(example, image=example.image // 2)

    options = {"names": NAMES, "validation": Source(3, 10**6), "validations": 1, "devices": 1, "log": None}
    jdl.train(model, source := Source(100_000), tmp_path / "run", steps=1, augmentation=darkened, **options)
    assert len(source.read) < 350 and len(varied) >= 8
    options |= {"steps": 2, "resume": True}
    source = Source(100_000)
    assert jdl.train(model, source, tmp_path / "run", augmentation=darkened, **options).steps == 2
    assert len(source.read) < 150
    with pytest.raises(jdl.JdlError, match="began with a different jitter"):
        jdl.train(model, source, tmp_path / "run", **options)
    with pytest.raises(jdl.JdlError, match=r"give names=\[\.\.\.\], as a Source"):
        jdl.train(model, source, tmp_path / "other")


def test_a_lazy_source_is_split_unread_and_resumes_only_if_it_is_the_same():
    def sets(source, earlier=None):
        return training_and_validation(Sources(source, names=NAMES, task="detect"), print, earlier)

    first = sets(source := Source(50))
    assert source.read == []
    indices = [list(each.examples) and [source.read.pop() for _ in range(len(each))] for each in first[:2]]
    assert list(map(len, indices)) == [45, 5] and sorted(indices[0] + indices[1]) == list(range(50))
    earlier = Inputs.of(first, {})
    for same in (Source(50), Source(50, is_random=True)):
        assert len(sets(same, earlier).validation) == 5
    for other in (Source(51), Source(50, seed=1), Source(51, is_random=True)):
        with pytest.raises(jdl.JdlError, match="began with a different set of images"):
            sets(other, earlier)


def test_the_commands_open_a_run_of_your_own_architecture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "nowhere")  # so that the path is put back afterwards
    (tmp_path / "my_models.py").write_text("from tests.training.scenes import Tiny as build\nanswer = int")
    data = write_scenes(tmp_path / "data", train=2, val=2)
    (tmp_path / "run").mkdir()
    jdl.save(model := jdl.refit(Tiny(), jdl.data.load(data, "train"), (16, 24)), "run/best.safetensors")
    want = jdl.evaluate(model, data)
    got = json.loads(run("eval", "run", data, "--json", "--build", "my_models:build").stdout)
    assert [(each["name"], each["ap50"]) for each in got["classes"]] == list(zip(NAMES, want.ap50, strict=True))
    opened = built("my_models:build", "run/best.safetensors")
    assert opened.detector_spec == model.detector_spec
    assert_close(values(opened), values(model), 0)
    for source, flags, message in [
        ("run", [], "--build"),
        ("run", ["--build", "my_models"], "write MODULE:FUNCTION"),
        ("run", ["--build", "my_models:absent"], "AttributeError"),
        ("run", ["--build", "my_models:answer"], "must return an NNX module"),
        ("demo", ["--build", "my_models:build"], "--build is for"),
    ]:
        result = run("summary", source, *flags)
        assert result.exit_code == 2 and message in result.stderr
