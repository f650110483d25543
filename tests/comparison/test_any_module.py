"""Summaries, dumps and comparisons of a module of one's own, against a channels-first port in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jdl
from tests import oracles
from tests.support import assert_close, normal, randomised

X = normal(0, 2, 8, 12, 3)


class Block(nnx.Module):
    def __init__(self, inputs, outputs, stride, rngs, padding=1, epsilon=1e-3):
        self.conv = nnx.Conv(inputs, outputs, (3, 3), stride, padding=padding, use_bias=False, rngs=rngs)
        self.bn = nnx.BatchNorm(outputs, epsilon=epsilon, rngs=rngs)

    def __call__(self, x):
        return jax.nn.silu(self.bn(self.conv(x)))


class Port(nnx.Module):
    def __init__(self, **stem):
        rngs = nnx.Rngs(0)
        self.stem, self.body = Block(3, 4, 2, rngs, **stem), nnx.List([Block(4, 4, 1, rngs)])
        self.head = nnx.Linear(4, 5, rngs=rngs)
        randomised(self).stem.bn.var[...] = jnp.array([1e-3, 0.01, 1, 2])

    def __call__(self, x):
        x = self.stem(x)
        x = x + self.body[0](x)
        return self.head(x.mean((1, 2))), x


def original():
    """What the hooks of a PyTorch model would save."""
    model, dump = Port(), {"input": X}

    def block(name, module, x, stride):
        mean, var, scale, bias = (
            np.asarray(getattr(module.bn, each)[...]) for each in ("mean", "var", "scale", "bias")
        )
        dump[f"{name}.conv"] = y = oracles.conv(x, np.asarray(module.conv.kernel[...]), strides=stride, padding=1)
        dump[f"{name}.bn"] = y = (y - mean) / np.sqrt(var + 1e-3) * scale + bias
        dump[name] = oracles.ACTIVATIONS["swish"](y)
        return dump[name]

    x = block("stem", model.stem, X, 2)
    x = x + block("body.0", model.body[0], x, 1)
    dump["head"] = x.mean((1, 2)) @ np.asarray(model.head.kernel[...]) + np.asarray(model.head.bias[...])
    return {key: value.transpose(0, 3, 1, 2) if value.ndim == 4 else value for key, value in dump.items()}


def test_the_summary_names_submodules_and_counts_each_weight_and_product_once():
    summary = jdl.summarize(Port(), X.shape[1:])
    assert [
        (each.name, each.type, each.sources, each.shape, each.weights_floats, each.flops) for each in summary.layers
    ] == [
        ("stem.conv", "Conv", (-1,), (4, 6, 4), 108, 2 * 108 * 24),
        ("stem.bn", "BatchNorm", (0,), (4, 6, 4), 16, 0),
        ("stem", "Block", (1,), (4, 6, 4), 0, 0),
        ("body.0.conv", "Conv", (2,), (4, 6, 4), 144, 2 * 144 * 24),
        ("body.0.bn", "BatchNorm", (3,), (4, 6, 4), 16, 0),
        ("body.0", "Block", (4,), (4, 6, 4), 0, 0),
        ("head", "Linear", (2, 5), (5,), 25, 40),
        ("output[0]", "Port", (6,), (5,), 0, 0),
        ("output[1]", "Port", (2, 5), (4, 6, 4), 0, 0),
    ]


def test_a_submodule_that_runs_twice_or_inside_a_transform():
    block = jdl.nn.ConvBlock(3, 3, 1, batch_norm=False, rngs=nnx.Rngs(0))
    hidden = jdl.nn.LowMemory(jdl.nn.ConvBlock(3, 2, 1, batch_norm=False, rngs=nnx.Rngs(0)))
    rows = jdl.summarize(nnx.Sequential(block, block, hidden), (2, 5, 3)).layers
    assert [(row.name, row.weights_floats, row.flops) for row in rows] == [
        ("layers.0", 12, 180),
        ("layers.0#2", 0, 180),
        ("layers.2", 8, 120),
        ("output", 0, 0),
    ]


def test_a_darknet_network_has_the_summary_of_its_cfg_at_any_size():
    model, own = jdl.load("demo"), jdl.darknet.summarize(jdl.fetch("demo")[0])
    assert jdl.summarize(model)[2:] == (own.weights_floats, own.flops)
    assert jdl.summarize(model, (96, 128, 3)).flops == own.flops // 4


@pytest.mark.parametrize(
    ("mistake", "layer", "cause"),
    [({"epsilon": 1e-5}, "stem.bn", "sqrt(variance + 1e-3)"), ({"padding": "SAME"}, "stem.conv", "on both sides")],
)
def test_a_ports_mistake_is_found_in_its_layer_alone_and_named(mistake, layer, cause):
    dump = original()
    assert [row.matches for row in jdl.compare(Port(), dump).layers] == [True] * 7
    found = jdl.compare(Port(**mistake), dump)
    [row] = (row for row in found.layers if not row.matches)
    assert (row.layer, found.layout) == (layer, "NCHW") and cause in row.cause

    [row] = jdl.compare(Port(**mistake), {"input": dump["input"], "stem": dump["stem"]}).layers
    assert (
        row.unchecked == ("stem.conv", "stem.bn") and cause in row.cause and row.cause.endswith(f"(in layer {layer})")
    )


def test_a_kernel_that_was_transposed_wrongly_and_a_key_that_is_misspelt():
    model, dump = Port(), original()
    model.body[0].conv.kernel[...] = model.body[0].conv.kernel[...].swapaxes(0, 1)
    with pytest.warns(jdl.JdlWarning, match=r"stem\.cnov: is no layer's name.*did you mean 'stem\.conv'"):
        row = jdl.compare(model, dump | {"stem.cnov": X}).first_difference
    assert row.layer == "body.0.conv" and "height and width swapped" in row.cause


def test_dumps_hold_what_the_original_computes(tmp_path):
    jdl.save_dump(Port(), X, tmp_path / "a.npz", layout="NCHW")
    jdl.save_dump(Port(), X, tmp_path / "raw")
    for key, want in original().items():
        assert_close(np.load(tmp_path / "a.npz")[key], want)
        assert_close(np.fromfile(tmp_path / "raw" / f"{key}.bin", "<f4"), want.ravel())
    assert [row.matches for row in jdl.compare(Port(), tmp_path / "raw").layers] == [True] * 9
