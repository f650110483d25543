"""Filling a module of your own from PyTorch's names."""

import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jdl
from tests import oracles
from tests.cli.running import run
from tests.support import assert_close, normal

X = normal(0, 2, 5, 7, 3)
NAMES = {"features.0": "stem", "features.1": "stem.norm", "classifier": "dense"}


class Net(nnx.Module):
    def __init__(self):
        self.stem = jdl.nn.ConvBlock(3, 4, (1, 3), activation="relu", epsilon=0.1, rngs=nnx.Rngs(0))
        self.dense = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        self.gain = nnx.Param(jnp.ones((1, 1, 1, 2)))

    def __call__(self, x):
        return self.dense(self.stem(x)) * self.gain[...]


def state_dict():
    shapes = {
        "features.0.weight": (4, 3, 1, 3),
        "classifier.weight": (2, 4),
        "classifier.bias": (2,),
        "gain": (1, 1, 1, 2),
    }
    shapes |= {f"features.1.{name}": (4,) for name in ("weight", "bias", "running_mean", "running_var")}
    tensors = {name: abs(normal(seed, *shape)) for seed, (name, shape) in enumerate(shapes.items())}
    return tensors | {"features.1.num_batches_tracked": np.array(7)}


def oracle(t):
    z = oracles.conv(X, t["features.0.weight"].transpose(2, 3, 1, 0), padding=[(0, 0), (1, 1)])
    z = (z - t["features.1.running_mean"]) / np.sqrt(t["features.1.running_var"] + 0.1) * t["features.1.weight"]
    return (np.maximum(z + t["features.1.bias"], 0) @ t["classifier.weight"].T + t["classifier.bias"]) * t["gain"]


@pytest.mark.parametrize("form", ["mapping", "npz", "float16", "bfloat16"])
def test_every_form_gives_pytorchs_values(form, tmp_path):
    source = tensors = state_dict()
    if form == "npz":
        np.savez(source := tmp_path / "net.npz", **tensors)
    elif form != "mapping":
        tensors = {name: array.astype(jnp.dtype(form)) for name, array in tensors.items()}
        safetensors.numpy.save_file(tensors, source := tmp_path / "net.safetensors")
    jdl.load_state_dict(model := Net(), source, NAMES)
    assert_close(model(X), oracle({name: array.astype(float) for name, array in tensors.items()}))


def test_a_new_head_stays_fresh_only_when_that_is_asked_for():
    model = Net()
    before = np.array(model.dense.kernel[...])
    with pytest.raises(jdl.WeightsError, match=r"lacks tensors \(2\) for the model's dense.bias, dense.kernel"):
        jdl.load_state_dict(model, state_dict(), NAMES | {"classifier": None})
    with pytest.raises(jdl.WeightsError, match=r"in fresh, nothing starts with dens$"):
        jdl.load_state_dict(model, state_dict(), NAMES, fresh=["dens"])
    jdl.load_state_dict(model, state_dict() | {"classifier.bias": np.ones(80)}, NAMES, fresh=["dense"])
    assert_close(model.dense.kernel[...], before, 0)
    assert_close(model.stem.norm.var[...], state_dict()["features.1.running_var"], 0)


@pytest.mark.parametrize(
    ("change", "names", "message"),
    [
        ({"features.0.bias": np.ones(4)}, {}, r"has unknown tensors \(1\): features.0.bias"),
        ({}, {"features.1": "stem.bn"}, r"unknown tensors \(4\).*lacks tensors \(4\) for the model's stem.norm.bias"),
        ({"gain": np.ones(2)}, {}, r"gain has shape \(2,\), but must have \(1, 1, 1, 2\)"),
        ({"classifier.weight": np.ones((4, 2))}, {}, r"has shape \(4, 2\), but must have \(2, 4\)"),
        ({"gain": np.full((1, 1, 1, 2), np.nan)}, {}, "gain must hold finite floats"),
        ({}, {"feature": "stem"}, "in names, nothing starts with feature$"),
        ({"features.1.running_var": -np.ones(4)}, {}, "is a variance, but has a negative value"),
        ({"old.bias": np.ones(2)}, {"old": "dense"}, "classifier.bias and old.bias would both fill dense.bias"),
    ],
)
def test_a_misfit_is_reported_and_changes_nothing(change, names, message):
    model = Net()
    with pytest.raises(jdl.WeightsError, match=message):
        jdl.load_state_dict(model, state_dict() | change, NAMES | names)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(model), nnx.state(Net()))


def test_flaxs_own_kernels_are_never_transposed(tmp_path):
    model, kernel = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0)), normal(0, 3, 3)
    jdl.load_state_dict(model, {"kernel": kernel})
    assert_close(model.kernel[...], kernel, 0)
    jdl.save(model, tmp_path / "own.safetensors")
    with pytest.raises(jdl.WeightsError, match=r"jdl\.training\.restore"):
        jdl.load_state_dict(model, tmp_path / "own.safetensors")


def test_class_names_may_be_a_mapping_from_their_numbers():
    model = jdl.load("demo", names={2: "c", 0: "a", 1: "b"})
    assert model.class_names == jdl.for_inference(model, names={1: "b", 0: "a", 2: "c"}).names == ("a", "b", "c")
    with pytest.raises(jdl.JdlError, match="the integers from 0 to 2"):
        jdl.for_inference(model, names={1: "a", 2: "b", 3: "c"})


def test_a_transposed_convolution_takes_pytorchs_order_of_axes():
    model = jdl.nn.ConvTranspose(4, 4, (2, 3), strides=(2, 3), feature_group_count=2, use_bias=False, rngs=nnx.Rngs(0))
    weight, x = normal(1, 4, 2, 2, 3), normal(2, 1, 3, 5, 4)
    jdl.load_state_dict(model, {"weight": weight})
    tiles = np.einsum("nhwgi,gioab->nhawbgo", x.reshape(1, 3, 5, 2, 2), weight.reshape(2, 2, 2, 2, 3))
    assert_close(model(x), tiles.reshape(1, 6, 15, 4))


def test_flaxs_transposed_convolution_is_refused_although_the_shape_fits():
    model = nnx.ConvTranspose(2, 2, (2, 2), use_bias=False, rngs=nnx.Rngs(0))
    with pytest.raises(jdl.WeightsError, match=r"nnx\.ConvTranspose"):
        jdl.load_state_dict(model, {"weight": np.ones((2, 2, 2, 2))})


def test_a_pickle_gets_the_lines_that_convert_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "best.pt", "w") as archive:
        archive.writestr("best/data.pkl", b"")
    result = run("summary", tmp_path / "best.pt")
    assert result.exit_code == 2
    assert f"torch.load('{tmp_path / 'best.pt'}'" in result.stderr
    assert f"numpy.savez('{tmp_path / 'best.npz'}', **state)" in result.stderr


def test_an_unknown_architecture_names_the_way_to_load_it(tmp_path):
    np.savez(tmp_path / "net.npz", **state_dict())
    with pytest.raises(jdl.WeightsError, match=r"is not a state dict of YOLOv8.*jdl.load_state_dict"):
        jdl.load(tmp_path / "net.npz")
