import os
import signal

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jdl
from jdl.training import _engine, _loop
from jdl.training._checkpoints import read_checkpoint, write_checkpoint
from jdl.training._splits import Sources
from tests.support import assert_close, randomised
from tests.training.scenes import BODY, LAST, NET, REGION, YOLO, TinySsd, scenes, write_cfg

TRAINING, VALIDATION = scenes(24), scenes(4, seed=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jdl.darknet.load(write_cfg(tmp_path_factory.mktemp("model")))


def train(model, out, **options):
    defaults = {"validation": VALIDATION, "steps": 4, "validations": 1, "devices": 1, "log": None}
    return jdl.train(model, TRAINING, out, **defaults | options)


def values(model, kind=(nnx.Param, nnx.BatchStat)):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(nnx.state(model, kind)))])


def fitted(model, dataset=TRAINING, **options):
    return jdl.refit(model, dataset, **options)


@pytest.fixture(scope="module")
def plain(model, tmp_path_factory):
    """Four steps on one device, which the other ways to run are compared with."""
    out = tmp_path_factory.mktemp("plain")
    with jax.numpy_dtype_promotion("strict"):
        return train(model, out), out


@pytest.mark.exhaustive
def test_four_devices_give_the_one_device_result(model, plain, tmp_path):
    result = train(model, tmp_path, devices=4)
    assert_close(values(result.model), values(plain[0].model), 2e-5)
    assert_close(*([list(row["loss"].values()) for row in each.history] for each in (result, plain[0])))
    assert np.abs(values(result.model) - values(fitted(model))).max() > 1e-3


@pytest.mark.exhaustive
def test_low_memory_gives_the_same_result_and_bfloat16_a_near_one(model, plain, tmp_path):
    assert_close(values(train(model, tmp_path / "a", low_memory=True).model), values(plain[0].model), 2e-5)
    exact, rounded = (sum(run.history[0]["loss"].values()) for run in (plain[0], train(model, tmp_path, bfloat16=True)))
    assert 1e-6 < abs(rounded / exact - 1) < 0.02


@pytest.mark.exhaustive
def test_ctrl_c_saves_and_the_run_resumes_exactly(model, plain, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    if handler == signal.SIG_IGN:  # as in a shell's background job
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(model, tmp_path, on_step=lambda step, *_: step == 1 and os.kill(os.getpid(), signal.SIGINT))
        assert signal.getsignal(signal.SIGINT) == signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    with pytest.raises(jdl.JdlError, match=r"began with a different seed \(0, not 1\)"):
        train(model, tmp_path, resume=True, seed=1)
    steps = []
    result = train(model, tmp_path, resume=True, on_step=lambda step, *_: steps.append(step))
    assert steps == [3, 4]
    assert (tmp_path / "best.weights").read_bytes() == (plain[1] / "best.weights").read_bytes()
    assert [row["loss"] for row in result.history] == [row["loss"] for row in plain[0].history]


def test_a_damaged_checkpoint_and_one_of_a_later_format_are_refused(model, tmp_path):
    write_checkpoint(tmp_path / "checkpoints", [np.ones(4)], {"format": 99})
    with pytest.raises(jdl.JdlError, match="has format 99, and this jdl reads formats 1 to 3"):
        train(model, tmp_path, resume=True)
    tree = [np.ones((2, 3), jax.numpy.bfloat16).T, np.zeros(0), np.int32(7)]
    write_checkpoint(tmp_path / "checkpoints", tree, {"run": {}})
    for got, want in zip(read_checkpoint(tmp_path / "checkpoints").filled(tree), tree, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    whole = (path := tmp_path / "checkpoints/state.safetensors").read_bytes()
    for damaged in (whole[:-1], whole.replace(tree[0].tobytes(), bytes(12))):
        path.write_bytes(damaged)
        with pytest.raises(jdl.JdlError, match=r"state\.safetensors: the checkpoint is damaged"):
            train(model, tmp_path, resume=True)


def test_a_run_is_never_overwritten_unasked(model, plain):
    result, out = plain
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(jdl.JdlError, match="holds a run already"):
        train(model, out)
    with jdl.training._folder.Folder(out).claimed(), pytest.raises(jdl.JdlError, match="another run is writing"):
        train(model, out, overwrite=True)
    finished = train(model, out, resume=True, on_step=pytest.fail)
    assert (finished.steps, finished.map50) == (4, result.map50)
    assert finished.evaluation == result.evaluation == jdl.evaluate(result.model, VALIDATION)
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@pytest.mark.exhaustive
def test_divergence_stops_with_its_cause_and_keeps_the_state_before(model, tmp_path):
    blow_up = optax.sgd(lambda count: jax.numpy.where(count < 2, 1e-3, np.inf))
    with pytest.raises(jdl.JdlError, match="diverged at step 3: the update is not finite"):
        train(model, tmp_path, optimizer=blow_up)
    assert np.isfinite(values(jdl.darknet.load(tmp_path / "best.cfg", tmp_path / "last.weights"))).all()
    assert read_checkpoint(tmp_path / "checkpoints").record["run"]["step"] == 2


@pytest.mark.exhaustive
def test_the_darknet_recipe_with_subdivisions_and_frozen_layers_equals_a_plain_optax_loop(tmp_path):
    start = randomised(jdl.darknet.load(write_cfg(tmp_path, REGION, NET + "subdivisions=2\nflip=0\n")))
    start.fresh_layers = ()
    with jax.numpy_dtype_promotion("strict"):
        result = train(start, tmp_path, recipe="darknet", steps=None, freeze=1)

    model = fitted(start)
    model.train()
    model.layers[0].eval()
    trained = nnx.All(nnx.Param, lambda path, _: path[1] > 0)
    loss, optimizer = jdl.training.darknet_loss(model), jdl.training.darknet_optimizer(model)
    optimizer = nnx.Optimizer(model, optax.MultiSteps(optimizer, 2).gradient_transformation(), wrt=trained)

    @nnx.jit
    def step(model, optimizer, batch):
        def total(model):
            return sum(loss(model(batch.images), batch.boxes, batch.labels, (32, 48), seen=0).values())

        optimizer.update(model, nnx.grad(total, argnums=nnx.DiffState(0, trained))(model))

    stream = jdl.data.batches(
        TRAINING, model.detector_spec, 4, augmentation=jdl.data.Augmentation(jitter=0.2, mosaic=True, exposure=1.2)
    )
    for _ in range(8):
        step(model, optimizer, next(stream))
    assert result.steps == 4
    assert_close(values(result.model), values(model), 1e-5)
    assert_close(values(result.model.layers[0]), values(start.layers[0]), 0)


@pytest.mark.exhaustive
def test_the_schedule_fits_the_minutes(model, tmp_path, monkeypatch):
    class Clock:  # a second for each step
        now = 0.0
        monotonic = classmethod(lambda cls: cls.now)

    def tick(*_):
        Clock.now += 1

    for module in (_loop, jdl.training._train):
        monkeypatch.setattr(module, "time", Clock)
    result = train(model, tmp_path, steps=None, minutes=0.5, learning_rate=0.01, on_step=tick)
    rates = [row["rate"] for row in result.history]
    assert result.history[-1]["seconds"] == 30
    assert rates[0] < 0.001 < 0.009 < max(rates) <= 0.01
    assert rates[-1] < 0.0005


def test_new_classes_keep_all_but_the_class_filters(tmp_path):
    old = randomised(jdl.darknet.load(write_cfg(tmp_path)))
    old.fresh_layers = ()
    new, x = fitted(old, anchors="keep"), np.random.default_rng(0).random((1, 32, 48, 3), np.float32)
    before, after = (np.reshape(jdl.for_inference(each)(x)[0], (4, 6, 2, -1)) for each in (old, new))
    assert (old.classes, new.classes, new.class_names) == (3, 2, ("red", "blue"))
    assert_close(after[..., :5], before[..., :5])
    assert_close(after[..., 5:], np.full((4, 6, 2, 2), -np.log(2)))
    assert_close(values(fitted(new)), values(new), 0)


@pytest.mark.parametrize(
    ("net", "head", "want"),
    [
        (NET, YOLO, [12, 8, 24, 16]),
        (NET + "letter_box=1\n", YOLO, [8, 8, 16, 16]),
        (NET, REGION, [1.5, 1, 3, 2]),
        (NET, "[yolo]\nclasses=3\nnum=3\nmask=1,2\nanchors=1,1,30,30,9,9", [0.01, 0.01, 24, 16, 12, 8]),
    ],
)
def test_anchors_are_fitted_in_the_heads_unit_and_order(tmp_path, net, head, want):
    example = jdl.data.Example(np.zeros((20, 20), np.uint8), [[0, 0, 0.25, 0.25], [0.5, 0.5, 1, 1]], [0, 0])
    model = fitted(jdl.darknet.load(write_cfg(tmp_path, head, net)), jdl.data.Dataset([example], "abc"))
    assert_close(model._config.layers[-1].section.anchors, want)


@pytest.mark.exhaustive
def test_an_ssd_learns(tmp_path):
    with jax.numpy_dtype_promotion("strict"):
        result = train(TinySsd(21), tmp_path, steps=200, learning_rate=0.02)
    assert result.model.class_names == ("background", "red", "blue")
    restored = TinySsd(3)
    jdl.training.restore(restored, tmp_path / "best.safetensors")
    assert jdl.evaluate(restored, VALIDATION).map50 == result.map50 > 0.8
    with pytest.raises(jdl.WeightsError, match=r"bias is \(3,\) in the file, but \(21,\) in the model"):
        jdl.training.restore(TinySsd(21), tmp_path / "best.safetensors")


@pytest.mark.parametrize(
    "freeze", [1, "body.layers.0", ["body.layers.0.kernel", nnx.PathContains("norm")]], ids=range(3)
)
def test_any_module_freezes_by_its_layers_number_or_path(freeze):
    model, is_frozen = _engine._in_training_mode(TinySsd(3), freeze)
    paths = {".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(model, is_frozen))}
    second = {"body.layers.1.norm.bias", "body.layers.1.norm.scale"} if isinstance(freeze, list) else set()
    assert paths == {f"body.layers.0.{name}" for name in ("kernel", "norm.bias", "norm.scale")} | second
    assert model.body.layers[0].norm.use_running_average


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minute": 1}, "unknown setting 'minute'; did you mean 'minutes'"),
        ({"minutes": float("nan")}, "minutes must be a number above 0"),
        ({"batch_size": 6, "devices": 4}, "a multiple of 4"),
        ({"devices": 5}, "at most 4"),
        ({"freeze": 4}, "every parameter is frozen"),
        ({"freeze": "layer"}, "freeze='layer' matches no parameter"),
        ({"freeze": 99}, "freeze must be from 0 to 4"),
        ({"augmentation": {"mosiac": 1}}, "did you mean 'mosaic'"),
        ({"augmentation": {"hue": 18}}, "hue must be from 0 to 1"),
        ({"augmentation": {"mosaic": 0.5}}, "mosaic must be 0 or 1"),
        ({"ema_decay": 1}, "ema_decay must be from 0 to below 1"),
        ({"task": "seg"}, "unknown task 'seg'"),
        ({"optimizer": optax.adam}, "optimizer must come from optax"),
        ({"validation": jdl.data.Dataset(VALIDATION.examples, ["blue", "red"])}, "has other classes"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(model, tmp_path, options, message):
    with pytest.raises(jdl.JdlError, match=message):
        train(model, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("key", ["stopbackward=1", "learning_rate=0.1"])
def test_the_darknet_recipe_refuses_to_train_what_the_cfg_holds_still(tmp_path, key):
    (tmp_path / "net.cfg").write_text(f"{NET}{BODY}{key}\n{LAST}{YOLO}")
    with pytest.raises(jdl.CfgError, match=f"line 33: .* cannot follow {key}; delete it"):
        train(jdl.darknet.load(tmp_path / "net.cfg"), tmp_path / "run", recipe="darknet")


def test_heads_that_cannot_be_trained_are_named(tmp_path):
    (tmp_path / "net.cfg").write_text(NET + BODY + LAST + "[Gaussian_yolo]\nclasses=7")
    with pytest.raises(jdl.CfgError, match=r"line 37: jdl trains .* not \[Gaussian_yolo\]"):
        train(jdl.darknet.load(tmp_path / "net.cfg"), tmp_path)


def test_without_a_validation_split_a_tenth_is_held_out():
    training, validation, *_ = jdl.training._splits.training_and_validation(Sources(TRAINING), print, None)
    assert (len(training), len(validation)) == (22, 2)
    assert {*training.examples, *validation.examples} == set(TRAINING.examples)
    few = jdl.training._splits.training_and_validation(Sources(scenes(3)), print, None)
    assert (len(few.training), len(few.validation)) == (2, 1)
