"""The layers of a DETR stay in the native call, at any rank and in the usual spellings."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import ndimage, special

import jdl
from jdl import ops
from tests import oracles
from tests.support import assert_close, needs_kernels, normal

pytestmark = needs_kernels

X = normal(0, 2, 6, 10, 3)
KERNEL = normal(1, 3, 3, 3, 20) / np.float32(2)
MAP = oracles.conv(X.astype(float), KERNEL, padding=1)
SCALE, BIAS, UP, DOWN = normal(2, 20), normal(3, 20), normal(4, 20, 36) / np.float32(4), normal(5, 36, 20)
SHAPES = [(120, 20), (2, 60, 20), (2, 6, 10, 20), (2, 3, 2, 10, 20)]


def steps(function, want, shape=SHAPES[1]):
    """Checks a function of a convolution's result, and returns the ops after the convolution."""
    predictor = jdl.for_inference(lambda x: function(ops.conv2d(x, KERNEL, padding=1).reshape(shape)))
    with jax.numpy_rank_promotion("allow"):
        assert_close(predictor(X), want(MAP.reshape(shape)))
        lines = predictor.explain(X).splitlines()[3:]
    return [line.split(" -> ")[0].strip() for line in lines if "reshape" not in line]


def centred(x):
    return x - x.mean(-1, keepdims=True)


def rms_norm(x, epsilon=1e-3, xp=np):
    return x / xp.sqrt((x**2).mean(-1, keepdims=True) + epsilon)


def of_flax(kind, **options):
    norm = kind(20, epsilon=1e-3, rngs=nnx.Rngs(0), **options)
    norm.scale[...] = jnp.asarray(SCALE)
    if kind is nnx.LayerNorm:
        norm.bias[...] = jnp.asarray(BIAS)
    return norm


def of_equinox(x):
    norm = eqx.tree_at(lambda norm: (norm.weight, norm.bias), eqx.nn.LayerNorm(20, 1e-3), (SCALE, BIAS))
    return jax.vmap(norm)(x.reshape(-1, 20)).reshape(x.shape)


def of_onnx(x):
    y = centred(x)
    return y / jnp.sqrt((y ** np.float32(2)).mean(-1, keepdims=True) + 1e-3) * SCALE + BIAS


@pytest.mark.parametrize("shape", SHAPES[1:3])
@pytest.mark.parametrize(
    "norm", [of_flax(nnx.LayerNorm), of_flax(nnx.LayerNorm, use_fast_variance=False), of_equinox, of_onnx]
)
def test_layer_norm(norm, shape):
    assert steps(norm, lambda x: rms_norm(centred(x)) * SCALE + BIAS, shape) == ["layer norm"]


def by_reciprocal(x):
    return x * (1 / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-3)) * SCALE


@pytest.mark.parametrize("norm", [of_flax(nnx.RMSNorm), lambda x: SCALE * rms_norm(x, xp=jnp), by_reciprocal])
def test_rms_norm(norm):
    assert steps(norm, lambda x: rms_norm(x) * SCALE) == ["RMS norm"]


NO_NORMS = {
    "another axis": lambda x, xp: x / xp.sqrt((x**2).mean(1, keepdims=True) + 1e-3),
    "another count": lambda x, xp: x / xp.sqrt((x**2).sum(-1, keepdims=True) / 19 + 1e-3),
    "another power": lambda x, xp: x / xp.sqrt((x**4).mean(-1, keepdims=True) + 1e-3),
    "another array": lambda x, xp: x / xp.sqrt((centred(x) ** 2).mean(-1, keepdims=True) + 1e-3),
    "another's rows": lambda x, xp: x / xp.sqrt((x**2).mean(-1).T.reshape(2, 60, 1) + 1e-3),
    "an inverse": lambda x, xp: x * xp.sqrt((x**2).mean(-1, keepdims=True) + 1e-3),
}


@pytest.mark.parametrize("name", NO_NORMS)
def test_what_is_nearly_a_norm_keeps_its_value(name):
    assert "norm" not in str(steps(lambda x: NO_NORMS[name](x, jnp), lambda x: NO_NORMS[name](x, np)))


def exact_gelu(x):
    return x * special.ndtr(x)


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


@pytest.mark.parametrize("shape", SHAPES[1:3])
@pytest.mark.parametrize(
    ("gelu", "want"),
    [
        (jax.nn.gelu, tanh_gelu),
        (lambda x: ops.activate(x, "gelu"), tanh_gelu),
        (lambda x: jax.nn.gelu(x, approximate=False), exact_gelu),
        (lambda x: x * (jax.lax.erf(x / np.float32(2**0.5)) + 1) * 0.5, exact_gelu),
    ],
)
def test_gelu(gelu, want, shape):
    assert steps(gelu, want, shape) == ["gelu"]


@pytest.mark.parametrize(("approximate", "want"), [(False, exact_gelu), (True, tanh_gelu)])
def test_gelu_of_no_data_values(approximate, want):
    x = np.array([-3e38, -9999, -12, -5, -1e-3, 0, 0.7, 5, 3e38, np.inf, np.nan], np.float32).reshape(1, 1, -1, 1)
    predictor = jdl.for_inference(lambda x: jax.nn.gelu(ops.conv2d(x, np.ones((1, 1, 1, 1), "f")), approximate))
    assert predictor.explain(x).startswith("Native calls: 1. Ops left to XLA: 0.")
    np.testing.assert_allclose(predictor(x), want(x.astype(float)), 1e-6, 5e-7)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_dense_layer_absorbs_what_follows_it(shape):
    def block(x, silu=jax.nn.silu):
        return silu(x @ UP + 0.5) @ DOWN + BIAS + x

    found = steps(block, lambda x: block(x, lambda y: y * special.expit(y)), shape)
    assert found == ["dense + bias + swish", "dense + bias + residual"]


def test_the_same_ops_run_on_xla_where_no_call_is_made():
    def block(x, xp=jnp, gelu=jax.nn.gelu):
        y = rms_norm(centred(x), xp=xp) * SCALE + BIAS
        return xp.maximum(gelu(y @ UP) @ DOWN + 1, 0) + x

    x = normal(6, 3, 20)
    with jax.numpy_rank_promotion("allow"):
        predictor = jdl.for_inference(block)
        assert predictor.explain(x).startswith("Native calls: 0. Ops left to XLA: 4.")
        assert_close(predictor(x), block(x.astype(float), np, tanh_gelu))


@pytest.mark.parametrize("align_corners", [False, True])
def test_deformable_attention(align_corners):
    """Some points lie off the map."""
    shares = special.softmax(normal(7, 2, 15, 4, 1), 2)

    def sampled(y):
        grid = y[:, :, :, :2].reshape(2, 15, 4, 2) / 3
        return (ops.grid_sample(y, grid, align_corners=align_corners) * shares).sum(2)

    def want(y):
        points, sides = (y[..., 1::-1].reshape(2, 15, 4, 2) / 3 + 1) / 2, np.array([6, 10])
        pixels = np.moveaxis(points * (sides - 1) if align_corners else points * sides - 0.5, -1, 1)
        planes = [
            [ndimage.map_coordinates(plane, at, order=1, mode="grid-constant") for plane in np.moveaxis(image, -1, 0)]
            for image, at in zip(y, pixels, strict=True)
        ]
        return (np.moveaxis(planes, 1, -1) * shares).sum(2)

    found = steps(sampled, want, SHAPES[2])
    assert "grid sample" in found and "XLA:" not in found


@pytest.mark.parametrize("options", [{"mode": "nearest"}, {"padding_mode": "border"}])
def test_other_kinds_of_sampling_stay_with_xla(options):
    grid = normal(8, 2, 3, 4, 2)
    found = steps(
        lambda y: ops.grid_sample(y, grid, **options), lambda y: ops.grid_sample(y, grid, **options), SHAPES[2]
    )
    assert found == ["XLA:", "grid_sample"]


@pytest.mark.parametrize("axes", [(0,), (1, 3), (0, 2), (3,), (2, 3, 4), (0, 1, 2, 3, 4)])
@pytest.mark.parametrize("name", ["sum", "max"])
def test_a_reduction_over_any_axes(name, axes):
    def reduced(x):
        return getattr(x.transpose(0, 4, 1, 2, 3), name)(axes)

    assert "XLA:" not in steps(reduced, reduced, SHAPES[3])
