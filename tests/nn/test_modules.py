import functools
from collections.abc import Callable

import equinox
import flax.linen as linen
import jax
import numpy as np
import pytest
from flax import nnx

import jdl
from jdl import nn
from tests import oracles
from tests.support import assert_close, normal, randomised

X = normal(0, 2, 6, 10, 4)


def oracle(block, x):
    """A ConvBlock in eval mode at stride 1."""
    kernel, norm = np.asarray(block.kernel[...]), jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(block.norm)))
    y = (oracles.conv(x, kernel, padding=len(kernel) // 2) - norm["mean"]) / np.sqrt(norm["var"] + 1e-5)
    return oracles.ACTIVATIONS[block.activation](y * norm["scale"] + norm["bias"])


def ready(module):
    module.eval()
    return randomised(module)


def test_csp_and_its_residuals():
    csp = ready(nn.CSP(4, 6, depth=2, rngs=nnx.Rngs(0)))
    y = oracle(csp.enter, X)
    for block in csp.residuals.layers:
        y = y + oracle(block.expand, oracle(block.reduce, y))
    assert_close(csp(X), oracle(csp.join, np.concatenate([oracle(csp.leave, y), oracle(csp.bypass, X)], 3)))


def test_spp_is_in_darknets_order():
    pools = [oracles.pool(X, np.max, (k, k), (1, 1), [(k // 2, k // 2)] * 2) for k in (13, 9, 5)]
    assert_close(nn.SPP()(X), np.concatenate([*pools, X], 3))


@pytest.mark.parametrize("layout", ["reorg", "reorg3d"])
def test_passthrough(layout):
    block, coarse = ready(nn.Passthrough(4, 8, layout=layout, rngs=nnx.Rngs(0))), normal(1, 2, 3, 5, 3)
    assert_close(block(X, coarse), np.concatenate([oracles.reorg(oracle(block.reduce, X), 2, layout), coarse], 3))


def test_the_stateless_modules_pass_their_options_on():
    pool = {"strides": [2, 1], "padding": [[1, 0], [0, 1]], "ceil_mode": True}
    for module, want in [
        (nn.MaxPool([3, 2], **pool), oracles.pool(X, np.max, (3, 2), **pool)),
        (nn.AvgPool([3, 2], **pool), oracles.pool(X, np.mean, (3, 2), **pool)),
        (nn.Upsample([1, 3]), X.repeat(3, 2)),
        (nn.Crop([2, 3], offset=[1, 4]), X[:, 1:3, 4:7]),
        (nn.Reorg(2, layout="reorg3d", inverse=True), oracles.inverse_reorg(X, 2, "reorg3d")),
    ]:
        assert_close(nnx.jit(lambda module: module(X))(module), want)


def test_a_three_dimensional_block():
    block, x = nn.ConvBlock(4, 2, (2, 3, 1), padding=0, batch_norm=False, rngs=nnx.Rngs(0)), normal(0, 1, 3, 4, 5, 4)
    assert_close(block(x), oracles.conv(x, np.asarray(block.kernel[...]), activation="leaky"))


def test_batch_norm_follows_flaxs_in_both_modes():
    ours, flaxs = randomised(nn.BatchNorm(4)), randomised(nnx.BatchNorm(4, momentum=0.9, rngs=nnx.Rngs(0)))
    for seed in range(2):
        assert_close(*(norm(normal(seed, 3, 5, 4) * 3 + 1) for norm in (ours, flaxs)))
    jax.tree.map(assert_close, *(nnx.to_pure_dict(nnx.state(norm)) for norm in (ours, flaxs)))
    assert_close(*(nnx.view(norm, use_running_average=True)(X) for norm in (ours, flaxs)))


def build(rngs):
    return nnx.Sequential(nn.CSP(4, 8, rngs=rngs), nn.MergeSum([], nn.L2Normalize(8)), nn.Reorg(2, layout="reorg"))


class Backbone(nnx.Module):
    def __init__(self, rngs):
        self.layers = build(rngs)

    def __call__(self, x):
        return self.layers(x)


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = nnx.bridge.to_linen(Backbone, name="backbone")(x)
        x = nnx.bridge.to_linen(nn.ConvBlock, 32, 4, 1, name="block")(x)
        return linen.Dense(1)(x)


def test_the_modules_train_inside_a_linen_model():
    model = LinenModel()
    variables = jax.jit(model.init)(jax.random.key(0), X)

    def loss(parameters):
        y, updates = model.apply({**variables, "params": parameters}, X, mutable=["batch_stats"])
        return (y**2).mean(), (y, updates["batch_stats"])

    gradients, (y, statistics) = jax.jit(jax.grad(loss, has_aux=True))(variables["params"])

    twins = {"backbone": Backbone(nnx.Rngs(1)), "block": nn.ConvBlock(32, 4, 1, rngs=nnx.Rngs(1))}
    for name, twin in twins.items():
        for kind in ("params", "batch_stats"):
            nnx.update(twin, variables[kind][name])
    dense = variables["params"]["Dense_0"]

    def twin_loss(block, backbone):
        twin_y = block(backbone(X)) @ dense["kernel"] + dense["bias"][None, None, None]
        return (twin_y**2).mean(), twin_y

    want, twin_y = nnx.jit(nnx.grad(twin_loss, has_aux=True))(twins["block"], twins["backbone"])
    assert_close(y, twin_y)
    assert_close(gradients["block"]["kernel"], want.kernel[...])
    assert_close(statistics["block"]["norm"]["mean"], twins["block"].norm.mean[...])


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (nn.BatchNorm, [4]),
        (nn.L2Normalize, [4]),
        (nn.SPP, []),
        (nn.MergeSum, [[], jax.numpy.tanh]),
        (nn.Concat, [[], nn.MaxPool(1)]),
        (nn.LowMemory, [jax.numpy.tanh]),
        (functools.partial(nn.Reorg, layout="reorg"), [2]),
        *((kind, [2]) for kind in (nn.MaxPool, nn.AvgPool, nn.Upsample, nn.Crop)),
    ],
)
def test_every_module_goes_through_the_linen_bridge(kind, arguments):
    model, module = nnx.bridge.to_linen(kind, *arguments), kind(*arguments)
    module.eval()
    assert_close(model.apply(model.init(jax.random.key(0), X), X), module(X))


def test_a_merge_of_blocks_trains_in_a_linen_model():
    model = nnx.bridge.to_linen(lambda rngs: nn.MergeSum([], nn.ConvBlock(4, 4, 3, rngs=rngs)))
    variables = jax.jit(model.init)(jax.random.key(0), X)
    y, updates = jax.jit(lambda variables: model.apply(variables, X, mutable=["batch_stats"]))(variables)
    z = oracles.conv(X, np.asarray(variables["params"]["paths"][1]["kernel"]), padding=1)
    assert_close(y, X + oracles.ACTIVATIONS["leaky"]((z - z.mean((0, 1, 2))) / np.sqrt(z.var((0, 1, 2)) + 1e-5)))
    assert_close(updates["batch_stats"]["paths"][1]["norm"]["mean"], 0.1 * z.mean((0, 1, 2)))


class EquinoxBlock(equinox.Module):
    conv: equinox.nn.Conv2d
    dropout: equinox.nn.Dropout
    activation: Callable

    def __call__(self, x):
        y = jax.vmap(self.conv)(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
        return self.activation(self.dropout(y))


def test_an_equinox_module_is_a_model_and_a_layer(tmp_path):
    conv = equinox.nn.Conv2d(4, 4, 3, padding=1, key=jax.random.key(0))
    block = EquinoxBlock(conv, equinox.nn.Dropout(0.5), jax.nn.relu)
    kernel, bias = np.transpose(conv.weight, (2, 3, 1, 0)), np.ravel(conv.bias)
    want = oracles.conv(X, np.asarray(kernel), np.asarray(bias), padding=1, activation="relu")
    assert_close(jdl.for_inference(block)(X), want)
    assert jdl.export_onnx(block, tmp_path / "block.onnx", input_shape=X.shape[1:]) < 1e-5
    merge = nn.MergeSum([], block)
    merge.eval()
    assert_close(merge(X), X + want)
    gradients = jax.tree.leaves(nnx.grad(lambda merge: merge(X).sum())(merge))
    assert_close(gradients[1].ravel(), (want > 0).sum((0, 1, 2)))


class AroundABlock(equinox.Module):
    block: nn.ConvBlock
    gain: jax.Array

    def __call__(self, x):
        return self.gain * self.block(x)


def test_a_block_inside_equinox_has_its_modes_and_its_statistics():
    model = AroundABlock(nn.ConvBlock(4, 4, 3, activation="linear", rngs=nnx.Rngs(0)), jax.numpy.float32(2))
    z = oracles.conv(X, np.asarray(model.block.kernel[...]), padding=1)
    assert_close(jdl.for_inference(model)(X), 2 * z / np.sqrt(1 + 1e-5))

    def descended(model, gradients):
        return equinox.apply_updates(model, jax.tree.map(lambda each: -0.1 * each, gradients))

    step = equinox.filter_jit(equinox.filter_grad(lambda model: (model(X).mean(), model), has_aux=True))
    gradients, ran = step(model)
    assert_close(descended(ran, gradients).block.norm.mean[...], 0.1 * z.mean((0, 1, 2)))
    jdl.for_inference(descended(ran, gradients))
    with pytest.raises(jdl.JdlError, match=r"AroundABlock: .* has no running statistics\. Return the model"):
        jdl.for_inference(descended(model, gradients))

    merge = nn.MergeSum([], model)
    nnx.jit(lambda merge: merge(X))(merge)
    assert_close(model.block.norm.mean[...], 0.1 * z.mean((0, 1, 2)))
    # Earlier releases' files number all of its arrays in one list.
    assert [path for path, _ in nnx.to_flat_state(nnx.state(merge.paths[1]))] == [("arrays", i) for i in range(6)]


def test_equinoxs_inference_mode_is_refused_until_the_blocks_are_in_eval_mode():
    model = AroundABlock(randomised(nn.ConvBlock(4, 4, 3, rngs=nnx.Rngs(0))), jax.numpy.float32(2))
    with pytest.raises(jdl.JdlError, match=r"Call eval\(\) on each jdl block first"):
        equinox.nn.inference_mode(model)
    model.block.eval()
    assert_close(equinox.nn.inference_mode(model)(X), 2 * oracle(model.block, X))


@pytest.mark.parametrize(("norm", "learns"), [(nn.BatchNorm, True), (nn.FrozenBatchNorm, False)])
def test_equinoxs_gradient_leaves_stored_statistics_alone(norm, learns):
    model = AroundABlock(ready(nn.ConvBlock(4, 4, 3, norm=norm, rngs=nnx.Rngs(0))), jax.numpy.float32(2))
    gradient = equinox.filter_jit(equinox.filter_grad(lambda model: model(X).sum()))(model).block.norm
    variables = gradient.mean, gradient.var, gradient.scale, gradient.bias
    assert [np.any(each[...]) for each in variables] == [False, False, learns, learns]


class WithEquinoxsNorm(equinox.Module):
    norm: equinox.nn.BatchNorm
    state: equinox.nn.State

    def __call__(self, x):
        return jax.vmap(lambda image: self.norm(image.T, self.state)[0].T, axis_name="batch")(x)


def test_equinoxs_batch_norm_runs_but_does_not_train():
    norm, state = equinox.nn.make_with_state(equinox.nn.BatchNorm)(4, "batch", mode="batch")
    _, state = jax.vmap(lambda image: norm(image.T, state), out_axes=(0, None), axis_name="batch")(X)
    model = WithEquinoxsNorm(norm, state)
    want = equinox.nn.inference_mode(model)(X[:1])
    assert_close(jdl.for_inference(model)(X[:1]), want)
    with pytest.raises(jdl.JdlError, match=r"Use jdl\.nn\.BatchNorm in its place"):
        nn.MergeSum([], model)(X)


@pytest.mark.parametrize("norm", [nn.BatchNorm, nnx.BatchNorm])
def test_any_batch_norm_in_a_block_follows_linens_mode(norm):
    model = nnx.bridge.to_linen(nn.ConvBlock, 4, 6, 3, norm=norm)
    twin = ready(nn.ConvBlock(4, 6, 3, rngs=nnx.Rngs(0)))
    kinds = {"params": nnx.Param, "batch_stats": nnx.BatchStat}
    variables = {name: nnx.to_pure_dict(nnx.state(twin, kind)) for name, kind in kinds.items()}
    assert_close(model.apply(variables, X), oracle(twin, X))
    assert_close(jdl.for_inference(lambda x: model.apply(variables, x))(X), oracle(twin, X))
    twin.train()
    assert_close(model.apply(variables, X, mutable=["batch_stats"])[0], twin(X))


class FromLinen(nnx.Module):
    def __init__(self, rngs):
        self.inner = nnx.bridge.ToNNX(linen.BatchNorm(momentum=0.5), rngs=rngs).lazy_init(X, True)
        self.deterministic = False

    def __call__(self, x):
        return self.inner(x, self.deterministic, mutable=["batch_stats"])


def test_a_linen_batch_norm_learns_inside_a_block_and_is_fixed_in_a_predictor():
    model = nn.MergeSum([], FromLinen(nnx.Rngs(0)))
    mean, variance = X.mean((0, 1, 2)), X.var((0, 1, 2))
    assert_close(nnx.jit(lambda model: model(X))(model), X + (X - mean) / np.sqrt(variance + 1e-5))
    assert_close(jdl.for_inference(model)(X), X + (X - mean / 2) / np.sqrt((1 + variance) / 2 + 1e-5))


def test_a_heads_extra_outputs_come_apart_from_its_boxes():
    head = nn.DecoupledHead([4], 3, bins=2, extra_outputs=5, rngs=nnx.Rngs(0))
    boxes, classes, extras = head([X])
    whole = np.reshape(head.box_layers[0](X), (len(X), -1, 13))
    assert classes.shape[2] == 3
    assert_close(boxes, whole[..., :8])
    assert_close(extras, whole[..., 8:])


def test_a_seed_in_place_of_rngs_is_explained():
    for build in (lambda: nn.CSP(4, 8, rngs=0), lambda: jdl.darknet.load(jdl.fetch("demo")[0], rngs=0)):
        with pytest.raises(jdl.JdlError, match=r"as in rngs=nnx.Rngs\(0\), not int"):
            build()
