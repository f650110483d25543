"""The `norm` of every block, in training, in a predictor and in ONNX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import nnx

import jdl
from jdl import nn
from tests import oracles
from tests.nn.test_blocks import BLOCKS
from tests.support import assert_close, needs_kernels, normal, randomised

X = normal(0, 4, 6, 10, 4) * np.float32([1, 2, 3, 4])[:, None, None, None]
GROUPS = functools.partial(nnx.GroupNorm, num_groups=2, epsilon=0.1)
SYNCHRONISED = functools.partial(nn.BatchNorm, axis_name="batch")

WITH_NORMS = {name: build for name, (build, _) in BLOCKS.items() if name != "excite"} | {
    "residual": functools.partial(nn.Residual, 4),
    "csp": functools.partial(nn.CSP, 4, 8),
    "passthrough": functools.partial(nn.Passthrough, 4, 4, layout="reorg"),
    "resnet": functools.partial(nn.ResNet, 18, width=2),
    "multibox": functools.partial(jdl.ssd.MultiBoxHead, [4], [2], 3, separable=True),
    "masks": functools.partial(nn.DecoupledHead, [4, 8], 2, task="segment", prototypes="all"),
    "yolo": functools.partial(jdl.yolo.YOLOv8, 2, task="pose"),
}


class Marked(nnx.Module):
    def __init__(self, features, *, rngs):
        self.features = features


@pytest.mark.parametrize("name", WITH_NORMS)
def test_the_norm_takes_the_place_of_every_batch_norm(name):
    def widths(norm):
        block = nnx.eval_shape(lambda: WITH_NORMS[name](norm=norm, rngs=nnx.Rngs(0)))
        norms = [(path, each) for path, each in nnx.iter_modules(block) if isinstance(each, Marked | nn.BatchNorm)]
        return {path: each.features if norm is Marked else each.mean.shape[0] for path, each in norms}

    assert widths(Marked) == widths(nn.BatchNorm) != {}


def convolved(block, x):
    kernel = np.asarray(block.kernel[...], float)
    return oracles.conv(x, kernel, padding=len(kernel) // 2)


def by_groups(norm, z):
    groups = z.reshape(len(z), -1, 2, z.shape[3] // 2)
    groups = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 0.1)
    return groups.reshape(z.shape) * np.asarray(norm.scale[...]) + np.asarray(norm.bias[...])


def by_statistics(norm, z, mean=None, variance=None):
    mean, variance = (norm.mean[...], norm.var[...]) if mean is None else (mean, variance)
    gain = np.asarray(norm.scale[...]) / np.sqrt(np.asarray(variance) + 1e-5)
    return (z - np.asarray(mean)) * gain + np.asarray(norm.bias[...])


@pytest.mark.parametrize(
    ("norm", "oracle"),
    [(GROUPS, by_groups), *((each, by_statistics) for each in (nn.FrozenBatchNorm, SYNCHRONISED, nnx.BatchNorm))],
    ids=["groups", "frozen", "synchronised", "flax"],
)
def test_a_predictor_and_an_export_compute_the_norm(norm, oracle, tmp_path):
    block = randomised(nn.RepConv(4, 4, norm=norm, activation="relu", rngs=nnx.Rngs(0)))
    model = nnx.Sequential(randomised(nn.ConvBlock(4, 4, 3, norm=norm, activation="relu", rngs=nnx.Rngs(1))), block)
    y = np.maximum(oracle(model.layers[0].norm, convolved(model.layers[0], X)), 0)
    branches = [oracle(each.norm, convolved(each, y)) for each in (block.dense, block.pointwise)]
    want = np.maximum(sum(branches) + oracle(block.identity, y), 0)
    assert_close(jdl.for_inference(model)(X), want, 1e-4)
    jdl.export_onnx(model, tmp_path / "model.onnx", input_shape=X.shape[1:], dynamic_batch=True)
    (got,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": X.transpose(0, 3, 1, 2)})
    assert_close(got.transpose(0, 2, 3, 1), want, 1e-4)


@needs_kernels
def test_a_frozen_norm_is_folded_away():
    block = nn.C2f(4, 8, norm=nn.FrozenBatchNorm, rngs=nnx.Rngs(0))
    assert jdl.for_inference(block).explain(X).startswith("Native calls: 1. Ops left to XLA: 0.")


def test_a_frozen_norm_does_not_learn_and_shares_a_batch_norms_files(tmp_path):
    jdl.save(randomised(nn.ConvBlock(4, 6, 3, activation="linear", rngs=nnx.Rngs(0))), tmp_path / "plain.safetensors")
    block = nn.ConvBlock(4, 6, 3, norm=nn.FrozenBatchNorm, activation="linear", rngs=nnx.Rngs(1))
    jdl.training.restore(block, tmp_path / "plain.safetensors")
    block.train()
    want, before = by_statistics(block.norm, convolved(block, X)), jax.device_get(nnx.state(block.norm))
    gradients, y = nnx.jit(nnx.grad(lambda block: ((y := block(X)).sum(), y), has_aux=True))(block)
    assert_close(y, want)
    assert list(gradients) == ["kernel"]
    jax.tree.map(np.testing.assert_array_equal, nnx.state(block.norm), before)


def test_a_synchronised_norm_has_the_whole_batchs_statistics_with_or_without_its_axis():
    block = randomised(nn.ConvBlock(4, 6, 3, norm=SYNCHRONISED, activation="linear", rngs=nnx.Rngs(0)))
    z = convolved(block, X)
    want = by_statistics(block.norm, z, z.mean((0, 1, 2)), z.var((0, 1, 2)))
    running = 0.9 * np.asarray(block.norm.mean[...]) + 0.1 * z.mean((0, 1, 2))

    def run(x):
        copy = nnx.clone(block)
        return copy(x), copy.norm.mean[...]

    def split(axis):
        mesh = jax.make_mesh((2,), (axis,), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
        return jax.shard_map(run, mesh=mesh, in_specs=jax.P(axis), out_specs=(jax.P(axis), jax.P()))

    def mapped(x):
        y, mean = jax.vmap(run, axis_name="batch")(x[:, None])
        return y[:, 0], mean[0]

    for function in (run, split("batch"), mapped):
        jax.tree.map(assert_close, jax.jit(function)(X), (want, running))
    with pytest.raises(jdl.JdlError, match=r"axis_name is 'batch', but shard_map has the axes \('data',\)"):
        jax.eval_shape(split("data"), X)


def test_a_norm_returns_the_blocks_dtype():
    block = nn.ConvBlock(4, 4, 1, norm=GROUPS, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert jax.eval_shape(block, X).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": nn.BatchNorm(4)}, "must make a module.* it is a BatchNorm"),
        ({"norm": "group"}, "must make a module.* it is a str"),
        ({"norm": GROUPS, "batch_norm": False}, "give norm or batch_norm, but not both"),
        ({"norm": GROUPS, "epsilon": 1e-3}, "give them to the one you pass"),
    ],
)
def test_a_mistake_is_explained(options, message):
    with pytest.raises(jdl.JdlError, match=message):
        nnx.eval_shape(lambda: nn.C2f(4, 8, rngs=nnx.Rngs(0), **options))
