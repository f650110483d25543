"""Today's blocks against NumPy, in eval mode, through a predictor and ONNX, and under JAX's transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jdl
from jdl import nn
from tests import oracles
from tests.support import assert_close, needs_kernels, normal, randomised

X = normal(0, 2, 6, 10, 4)
EPSILON = 0.1  # large enough to show if a block does not pass it on


def value(variable):
    return np.asarray(variable[...], float)


def norm(module, x):
    return (x - value(module.mean)) / np.sqrt(value(module.var) + EPSILON) * value(module.scale) + value(module.bias)


def conv(block, x, activation="swish", stride=1):
    kernel = value(block.kernel)
    bias = None if block.bias is None else value(block.bias)
    y = oracles.conv(
        x, kernel, bias, (stride, stride), [(len(kernel) // 2,) * 2] * 2, (1, 1), x.shape[3] // kernel.shape[2]
    )
    return oracles.ACTIVATIONS[activation](y if block.norm is None else norm(block.norm, y))


def joined(*maps):
    return np.concatenate(maps, 3)


def focus(block, x):
    return conv(block.conv, joined(x[:, ::2, ::2], x[:, 1::2, ::2], x[:, ::2, 1::2], x[:, 1::2, 1::2]))


def separable(block, x, stride=2):
    return conv(block.pointwise, conv(block.depthwise, x, stride=stride))


def excite(block, x, gate):
    return x * gate(conv(block.expand, conv(block.reduce, x.mean((1, 2), keepdims=True), "relu"), "linear"))


def inverted(block, x):
    y = conv(block.depthwise, conv(block.expand, x, "relu6"), "relu6")
    return x + conv(block.project, excite(block.excite, y, lambda z: np.clip(z / 6 + 0.5, 0, 1)), "linear")


def bottleneck(block, x):
    return x + conv(block.expand, conv(block.reduce, x))


def c3(block, x):
    y = functools.reduce(lambda y, inner: bottleneck(inner, y), block.blocks, conv(block.enter, x))
    return conv(block.join, joined(y, conv(block.bypass, x)))


def plain(block, x):
    return conv(block.expand, conv(block.reduce, x))


def c2f(block, x, inner=bottleneck):
    parts = np.split(conv(block.enter, x), 2, 3)
    for each in block.blocks:
        parts.append(inner(each, parts[-1]))
    return conv(block.join, joined(*parts))


def sppf(block, x):
    y = conv(block.reduce, x, "linear")
    pools = [oracles.pool(y, np.max, (k, k), (1, 1), [(k // 2, k // 2)] * 2) for k in (3, 5, 7)]
    return x + conv(block.join, joined(y, *pools))


def attention(block, x):
    attended, values = [], []
    for head in np.split(conv(block.qkv, x, "linear"), 2, 3):
        q, k, v = np.split(head.reshape(len(x), -1, head.shape[3]), [2, 4], 2)
        weights = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(2))
        attended.append((weights / weights.sum(2, keepdims=True) @ v).reshape(*x.shape[:3], -1))
        values.append(v.reshape(*x.shape[:3], -1))
    y = x + conv(block.project, joined(*attended) + conv(block.position, joined(*values), "linear"), "linear")
    return y + conv(block.contract, conv(block.expand, y), "linear")


def partial_attention(block, x):
    first, second = np.split(conv(block.enter, x), 2, 3)
    return conv(block.join, joined(first, attention(block.blocks[0], second)))


def rep(block, x, stride=1):
    y = conv(block.dense, x, "linear", stride) + conv(block.pointwise, x, "linear", stride)
    return oracles.ACTIVATIONS["swish"](y + (norm(block.identity, x) if stride == 1 else 0))


class OnPyramid(nnx.Module):
    """Gives a neck or a head maps of 6x10, 3x5 and 2x3, and flattens what it returns."""

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return flattened(self.inner(pyramid(x)), jnp)


def pyramid(x):
    return [x, x[:, ::2, ::2, :3], x[:, ::4, ::4, 2:]]


def flattened(arrays, xp=np):
    return xp.concatenate([each.reshape(len(each), -1) for each in arrays], 1)


def doubled(x, like):
    return x.repeat(2, 1).repeat(2, 2)[:, : like.shape[1], : like.shape[2]]


def fpn(block, x):
    fine, middle, coarse = (conv(*pair, "linear") for pair in zip(block.inner.laterals, pyramid(x), strict=True))
    middle = middle + doubled(coarse, middle)
    sums = fine + doubled(middle, fine), middle, coarse
    outputs = [conv(*pair, "linear") for pair in zip(block.inner.outputs, sums, strict=True)]
    p6 = conv(block.inner.extras[0], outputs[-1], "linear", 2)
    return flattened([*outputs, p6, conv(block.inner.extras[1], np.maximum(p6, 0), "linear", 2)])


def pan(block, x, lateral=False):
    neck, (fine, middle, coarse) = block.inner, pyramid(x)
    stage = functools.partial(c2f, inner=plain)
    down = separable if lateral else functools.partial(conv, stride=2)
    coarse = conv(neck.laterals[1], coarse) if lateral else coarse
    middle = stage(neck.top_down[1], joined(doubled(coarse, middle), middle))
    middle = conv(neck.laterals[0], middle) if lateral else middle
    fine = stage(neck.top_down[0], joined(doubled(middle, fine), fine))
    middle = stage(neck.bottom_up[0], joined(down(neck.downsamples[0], fine), middle))
    return flattened([fine, middle, stage(neck.bottom_up[1], joined(down(neck.downsamples[1], middle), coarse))])


def head(block, x):
    def branch(layers, x, hidden):
        return conv(layers[2], hidden(layers[1], hidden(layers[0], x)), "linear")

    pairs = [(block.inner.box_layers, conv), (block.inner.class_layers, functools.partial(separable, stride=1))]
    return flattened(
        [branch(each.layers, y, hidden) for layers, hidden in pairs for each, y in zip(layers, pyramid(x), strict=True)]
    )


BLOCKS = {
    "focus": (lambda **o: nn.Focus(4, 6, **o), focus),
    "separable": (lambda **o: nn.SeparableConv(4, 6, 3, strides=2, activation="silu", **o), separable),
    "excite": (
        lambda **o: nn.SqueezeExcite(4, 3, **o),
        functools.partial(excite, gate=oracles.ACTIVATIONS["logistic"]),
    ),
    "inverted": (lambda **o: nn.InvertedResidual(4, 8, 4, 5, strides=(1, 1), squeeze_features=3, **o), inverted),
    "c3": (lambda **o: nn.C3(4, 6, depth=2, **o), c3),
    "c2f": (lambda **o: nn.C2f(4, 6, depth=2, **o), c2f),
    "c3k2": (lambda **o: nn.C2f(4, 8, block=lambda n: nn.C3(n, n, **o), **o), functools.partial(c2f, inner=c3)),
    "c2psa": (
        lambda **o: nn.C2f(4, 16, block=functools.partial(nn.AttentionBlock, num_heads=2, **o), dense=False, **o),
        partial_attention,
    ),
    "sppf": (lambda **o: nn.SPPF(4, 4, window=3, shortcut=True, reduce_activation="linear", **o), sppf),
    "rep": (lambda **o: nn.RepConv(4, 4, strides=(1, 1), feature_group_count=2, **o), rep),
    "rep-strided": (lambda **o: nn.RepConv(4, 6, strides=2, **o), functools.partial(rep, stride=2)),
    "fpn": (lambda **o: OnPyramid(nn.FPN([4, 3, 2], 5, extra_levels=2, **o)), fpn),
    "pan": (lambda **o: OnPyramid(nn.PAN([4, 3, 2], [2, 4, 6], **o)), pan),
    "pan-lateral": (
        lambda **o: OnPyramid(nn.PAN([4, 3, 2], [2, 4, 6], lateral=True, separable=True, **o)),
        functools.partial(pan, lateral=True),
    ),
    "head": (lambda **o: OnPyramid(nn.DecoupledHead([4, 3, 2], 3, bins=2, separable_classes=True, **o)), head),
}


def built(name, **options):
    block = randomised(BLOCKS[name][0](epsilon=EPSILON, rngs=nnx.Rngs(0), **options))
    block.eval()
    return block


every_block = pytest.mark.parametrize("name", BLOCKS)


@every_block
def test_values_under_jit_and_in_a_predictor(name):
    block = built(name)
    want = BLOCKS[name][1](block, X)
    assert_close(jax.jit(lambda x: block(x))(X), want)
    assert_close(jdl.for_inference(block)(X), want)


@pytest.mark.exhaustive
@every_block
def test_vmap_gradients_sharding_and_export(name, tmp_path):
    block, direction = built(name), normal(1, *X.shape)
    oracle = functools.partial(BLOCKS[name][1], block)
    assert_close(jax.jit(jax.vmap(block))(np.stack([X, -X])), [oracle(X), oracle(-X)])
    gradient = jax.jit(jax.grad(lambda x: jnp.sin(block(x)).sum()))(X)
    after, before = (np.sin(oracle(X + h * direction.astype(float))).sum() for h in (1e-6, -1e-6))
    assert_close((gradient * direction).sum(), (after - before) / 2e-6, 1e-4)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("batch",), (kind,), devices=jax.devices()[:2])
        with jax.set_mesh(mesh):
            assert_close(jax.jit(lambda x: block(x))(jax.device_put(X, jax.P("batch"))), oracle(X))
    assert jdl.export_onnx(block, tmp_path / "block.onnx", input_shape=X.shape[1:], dynamic_batch=True) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in BLOCKS if not name.startswith("rep")])
def test_the_dtype_reaches_every_convolution(name):
    block = built(name, dtype=jnp.bfloat16)
    y = jax.jit(lambda x: block(x))(X)
    assert {each.dtype for _, each in nnx.iter_graph(block) if isinstance(each, nn.ConvBlock)} == {"bfloat16"}
    assert_close(y, BLOCKS[name][1](block, X), 16 * 2.0**-8)


def test_numpy_integers_are_counts_and_outputs_keep_their_bias():
    head = nn.DecoupledHead(list(np.array([4])), np.int64(3), use_bias=False, rngs=nnx.Rngs(0))
    assert_close(head.class_layers[0].layers[-1].bias[...], np.full(3, np.log(1 / 900)))


def test_a_conv_block_with_a_bias_before_its_batch_norm():
    options = {"use_bias": True, "epsilon": EPSILON, "momentum": 0.75, "activation": "silu"}
    block = randomised(nn.ConvBlock(4, 6, 3, **options, rngs=nnx.Rngs(0)))
    before = value(block.norm.mean)
    block(X)
    z = oracles.conv(X, value(block.kernel), value(block.bias), padding=1)
    assert_close(block.norm.mean[...], 0.75 * before + 0.25 * z.mean((0, 1, 2)))
    block.eval()
    assert_close(jdl.for_inference(block)(X), conv(block, X))
    bare = nn.ConvBlock(4, 6, 3, batch_norm=False, use_bias=False, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert (bare.bias, bare.kernel.dtype) == (None, jnp.bfloat16)


def test_a_reparameterised_convolution_trains_each_branch_on_its_own_statistics():
    block = built("rep")
    block.train()

    def standardised(module, z):
        return (z - z.mean((0, 1, 2))) / np.sqrt(z.var((0, 1, 2)) + EPSILON) * value(module.scale) + value(module.bias)

    branches = [
        (each.norm, oracles.conv(X, value(each.kernel), padding=pad, groups=2))
        for each, pad in ((block.dense, 1), (block.pointwise, 0))
    ]
    want = sum(standardised(*branch) for branch in (*branches, (block.identity, X)))
    assert_close(block(X), oracles.ACTIVATIONS["swish"](want))


@needs_kernels
@pytest.mark.parametrize("name", ["rep", "c3", "c2f", "c3k2", "sppf"])
def test_a_block_is_one_native_call(name):
    assert jdl.for_inference(built(name)).explain(X).startswith("Native calls: 1. Ops left to XLA: 0.")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda rngs: nn.C2f(4, 8, block=nn.Bottleneck(4, rngs=rngs), rngs=rngs), "block must make a module"),
        (lambda rngs: nn.C2f(4, 8, block=nn.AttentionBlock, rngs=rngs), "block must make a module"),
        (lambda rngs: nn.C3(4, 8, block=lambda n: [], shortcut=False, rngs=rngs), "give it to your own block"),
        (lambda rngs: nn.SPPF(4, 4, strides=2, rngs=rngs), "unknown option 'strides'"),
        (lambda rngs: nn.Bottleneck(4, batch_norm=nn.BatchNorm(4), rngs=rngs), "would share one module"),
        (lambda rngs: nn.DecoupledHead(8, 3, rngs=rngs), "must list the channels of each map"),
        (lambda rngs: nn.DecoupledHead([4], 3, keypoints=(5, 3), rngs=rngs), "keypoints is for task='pose'"),
        (lambda rngs: nn.KeypointHead([4], (5, 4), rngs=rngs), r"must be \(points, 3\), or \(points, 2\)"),
        (lambda rngs: nn.Focus(4, 4, rngs=rngs)(X[:, 1:]), r"must be even, but its shape is \(2, 5, 10, 4\)"),
        (lambda rngs: nn.FPN([4, 4], 4, rngs=rngs)([X[:, ::2, ::2], X]), "half the size of the one before"),
        (lambda rngs: nn.DecoupledHead([4, 4], 2, rngs=rngs)(X), "needs a list of 2 feature maps"),
        (lambda rngs: nn.AttentionBlock(6, num_heads=2, rngs=rngs), "multiple of twice its 2 heads"),
        (lambda rngs: nn.ConvBlock(4, 4, 1, batch_norm=nn.BatchNorm(4), epsilon=1e-3, rngs=rngs), "the one you pass"),
    ],
)
def test_a_mistake_is_explained(mistake, message):
    with pytest.raises(jdl.JdlError, match=message):
        nnx.eval_shape(lambda: mistake(nnx.Rngs(0)))
