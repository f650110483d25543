"""A user's section goes wherever a built-in one does."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jdl
from tests.export.runtimes import RUNTIMES
from tests.support import assert_close, normal, write_cfg, write_weights


class Mix(nnx.Module):
    def __init__(self, inputs, outputs, gain, rngs):
        self.matrix, self.gain = nnx.Param(jax.random.normal(rngs.params(), (inputs, outputs))), gain

    def __call__(self, x, other):
        return self.gain * jnp.tanh(jdl.ops.l2_normalize(x - other) @ self.matrix[...])


@dataclasses.dataclass(frozen=True)
class MixSection(jdl.darknet.Section):
    from_: int
    filters: int = 1
    gain: float = 1.0

    def sources(self):
        return -1, self.from_

    def build(self, site, rngs):
        return Mix(site.channels, self.filters, self.gain, rngs)

    def weights(self, module):
        return [jdl.darknet.Weight("matrix", module.matrix, axes=(1, 0))]


OWN = {"mix": MixSection}
LAYERS = "[empty]\n[activation]\nactivation=leaky\n[upsample]\nstride=1\nscale=3\n[mix]\nfrom=0\nfilters=5\ngain=2"
X, MATRIX = normal(0, 2, 6, 10, 3), normal(1, 5, 3)


def in_numpy(matrix):
    difference = 3 * np.where(X > 0, X, 0.1 * X) - X
    return 2 * np.tanh(difference / np.linalg.norm(difference, axis=-1, keepdims=True) @ matrix.T)


def test_it_loads_trains_saves_compares_and_exports(tmp_path):
    files = write_cfg(tmp_path, LAYERS), write_weights(tmp_path, MATRIX)
    row = jdl.darknet.summarize(*files, layers=OWN).layers[3]
    assert (row.shape, row.weights_floats, row.flops) == ((6, 10, 5), 15, 2 * 60 * 15)
    model = jdl.darknet.load(*files, layers=OWN)
    assert jdl.compare(model, {"input": X, "layer_3": in_numpy(MATRIX)})

    target = MATRIX + 0.2 * normal(2, 5, 3)
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(X)[0] - in_numpy(target)) ** 2))(model))

    for _ in range(200):
        step(model, optimizer)
    jdl.darknet.save_cfg(model, tmp_path / "b.cfg")
    jdl.darknet.save_weights(model, tmp_path / "b.weights")
    learned = np.fromfile(tmp_path / "b.weights", "<f4", offset=20).reshape(5, 3)
    assert_close(learned, target, 0.01)

    jdl.export_onnx(
        jdl.darknet.load(tmp_path / "b.cfg", tmp_path / "b.weights", layers=OWN),
        tmp_path / "b.onnx",
        dynamic_batch=True,
    )
    for run in RUNTIMES:
        assert_close(run(tmp_path / "b.onnx", X)[0], in_numpy(learned))


def test_its_keys_are_checked_and_its_fresh_weights_drawn(tmp_path):
    with pytest.raises(jdl.CfgError, match=r"line 14: .*did you mean 'gain'"):
        jdl.darknet.load(write_cfg(tmp_path, LAYERS.replace("gain", "gains")), layers=OWN)
    model = jdl.darknet.load(write_cfg(tmp_path, LAYERS), layers=OWN)
    assert model.fresh_layers == (3,) and 0.5 < model.layers[3].matrix[...].std() < 2


@pytest.mark.parametrize("changes", [False, True])
def test_a_variable_that_would_not_be_saved_must_not_change_in_training(tmp_path, changes):
    class Counting(nnx.Module):
        def __init__(self):
            self.count = nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            if changes:
                self.count[...] += 1
            return x

    @dataclasses.dataclass(frozen=True)
    class CountingSection(jdl.darknet.Section):
        def build(self, site, rngs):
            return Counting()

    cfg = write_cfg(tmp_path, "[count]\n[conv]\nfilters=6\n[yolo]\nclasses=1")
    model = jdl.darknet.load(cfg, layers={"count": CountingSection})
    data = jdl.data.Dataset([jdl.data.Example(X[0].clip(0, 1), [[0, 0, 1, 1]], [0])] * 2, ["a"])
    with pytest.raises(jdl.CfgError, match="training changes count") if changes else contextlib.nullcontext():
        jdl.training.preview(model, data)


def test_a_parameter_that_would_not_be_saved_is_an_error(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Forgetful(MixSection):
        def weights(self, module):
            return []

    with pytest.raises(jdl.CfgError, match="matrix would be neither loaded nor saved"):
        jdl.darknet.load(write_cfg(tmp_path, LAYERS), layers={"mix": Forgetful})
