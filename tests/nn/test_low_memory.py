import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jdl
from jdl import nn
from tests.support import REFERENCE, SMALL_CFG, assert_close, needs_reference, normal, randomised


def gradient_step(model, x):
    """Returns the compiled step and its arguments. The step gives the gradients and the new statistics."""
    model.train()
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)

    def loss(parameters, rest, x):
        merged = nnx.merge(graph, parameters, rest, copy=True)
        return sum(jnp.sin(y).mean() for y in jax.tree.leaves(merged(x))), nnx.state(merged, nnx.BatchStat)

    step = jax.jit(jax.grad(loss, has_aux=True))
    return step.lower(parameters, rest, x).compile(), (parameters, rest, x)


def assert_same_training(model, x):
    ordinary, low = (
        jax.tree.leaves(step(*args)) for step, args in (gradient_step(m, x) for m in (model, nn.LowMemory(model)))
    )
    assert all(np.isfinite(leaf).all() for leaf in ordinary)
    for got, want in zip(low, ordinary, strict=True):
        assert_close(got, want, 1e-6)


def stack(count, activation="leaky", features=8):
    return nnx.Sequential(
        *(nn.ConvBlock(features, features, 3, activation=activation, rngs=nnx.Rngs(i)) for i in range(count))
    )


@pytest.mark.parametrize("activation", ["leaky", "mish", "relu"])
def test_gradients_equal_the_ordinary_ones_even_at_a_zero_scale(activation):
    """Sharing the buffers of batch norm and activation by hand corrupted a framework's gradients.

    Undoing the block instead divides by the scale, and cannot undo mish or ReLU.
    """
    model = randomised(stack(3, activation))
    model.layers[1].norm.scale[...] = model.layers[1].norm.scale[...].at[::2].set(0)
    assert_same_training(model, normal(0, 2, 6, 10, 8))


def test_a_whole_darknet_network():
    assert_same_training(randomised(jdl.darknet.load(SMALL_CFG)), normal(0, 2, 16, 24, 3))


def test_forward_mode_and_inference_still_work():
    model, x, v = randomised(stack(2, "mish")), normal(0, 2, 6, 10, 8), normal(1, 2, 6, 10, 8)
    model.eval()
    low = nn.LowMemory(model)
    assert_close(*(jax.jvp(lambda x, m=m: nnx.clone(m)(x), (x,), (v,)) for m in (low, model)))
    predictor = jdl.for_inference(low)
    assert_close(predictor(x), model(x))
    assert "stablehlo.case" not in jax.jit(predictor).lower(x).as_text()


@pytest.mark.exhaustive
def test_dropout_shared_weights_and_a_sharded_batch():
    block = nn.ConvBlock(8, 8, 3, rngs=nnx.Rngs(0))
    model = randomised(
        nnx.Sequential(block, nnx.Dropout(0.3, rngs=nnx.Rngs(1)), nn.MergeSum(block, lambda x: x), stack(3))
    )
    assert_same_training(model, normal(0, 4, 6, 10, 8))
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((4,), ("batch",), (kind,))):
            assert_same_training(randomised(stack(3)), jax.device_put(normal(0, 4, 6, 10, 8), jax.P("batch")))


def memory_ratio(model, x):
    ordinary, low = (gradient_step(m, x)[0].memory_analysis().temp_size_in_bytes for m in (model, nn.LowMemory(model)))
    return low / ordinary


def test_ten_blocks_need_at_most_half_the_memory():
    assert memory_ratio(stack(10, features=32), normal(0, 4, 48, 64, 32)) <= 0.5


@pytest.mark.exhaustive
@needs_reference
def test_yolo_fastest_needs_at_most_half_the_memory():
    folder = REFERENCE / "trained" / "yolo-fastest-1.1"
    assert memory_ratio(jdl.darknet.load(folder / "net.cfg", folder / "net.weights"), normal(0, 8, 320, 320, 3)) <= 0.5
