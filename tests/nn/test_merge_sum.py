import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jdl
from jdl import nn
from tests import oracles
from tests.support import assert_close, normal

X = normal(0, 2, 7, 9, 4)
UNIT = X / np.sqrt((X**2).sum(-1, keepdims=True))


def conv(seed, **options):
    return nn.ConvBlock(4, 4, 3, **{"batch_norm": False, "rngs": nnx.Rngs(seed)} | options)


def gradients(model):
    return nnx.jit(nnx.grad(lambda model: model(X).sum()))(model)


def test_two_custom_paths_are_both_in_the_sum():
    """A framework returned only the second path of MergeSum([Normalize()], [Normalize()])."""
    merge = nn.MergeSum([nn.L2Normalize(4, initial_scale=2)], [nn.L2Normalize(4, initial_scale=5)])
    assert_close(merge(X), 7 * UNIT)
    assert_close(jax.tree.leaves(gradients(merge)), [UNIT.sum((0, 1, 2))] * 2)


def test_convolutions_plus_a_crop():
    """The same framework crashed on [conv, conv] + [crop]."""
    first, second = conv(1, padding="VALID"), conv(2, padding="VALID")
    merge = nn.MergeSum([first, second], [nn.Crop((3, 5))])

    def oracle(x):
        hidden = oracles.conv(x, np.asarray(first.kernel[...]), activation="leaky")
        return oracles.conv(hidden, np.asarray(second.kernel[...]), activation="leaky") + x[:, 2:5, 2:7]

    assert_close(merge(X), oracle(X))
    step = 1e-7 * normal(3, *X.shape).astype(float)
    slope = (oracle(X + step).sum() - oracle(X - step).sum()) / 2e-7
    assert_close(np.sum(np.asarray(jax.grad(lambda x: merge(x).sum())(X)) * step / 1e-7), slope, 1e-4)


class Counter(nnx.Module):
    def __init__(self):
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return x * self.calls[...]


def test_stateful_nested_shared_and_identity_paths():
    counter, shared = Counter(), nn.L2Normalize(4, initial_scale=3)
    merge = nn.MergeSum([], lambda x: x, counter, shared, nn.MergeSum(shared, [counter, [jnp.negative]]))
    assert_close(nnx.jit(lambda merge: merge(X))(merge), (2 + 1 - 2) * X + 6 * UNIT)
    assert counter.calls[...] == 2
    assert_close(jax.tree.leaves(gradients(merge)), [2 * UNIT.sum((0, 1, 2))])


def scaled(layer, x, *, factor):
    return layer(x) * factor


def test_methods_and_partials_keep_their_state_trainable():
    merge = nn.MergeSum(nn.L2Normalize(4).__call__, functools.partial(scaled, nn.L2Normalize(4), factor=3))
    assert_close(jax.tree.leaves(gradients(merge)), np.outer([1, 3], UNIT.sum((0, 1, 2))))


def test_a_module_hidden_in_a_closure_is_refused():
    module = nn.L2Normalize(4)
    listed, method = [module], module.__call__

    class Holder:
        def __init__(self):
            self.inner = module

        def __call__(self, x):
            return self.inner(x)

    paths = [lambda x: module(x), nnx.Sequential(lambda x, hidden=module: hidden(x)), lambda x: listed[0](x)]
    paths += [lambda x: method(x), jax.jit(lambda x: module(x)), functools.partial(lambda x: module(x)), Holder()]
    for path in paths:
        with pytest.raises(jdl.JdlError, match="path 1: a function closes over '"):
            nn.MergeSum([], path)
    pool = nn.MaxPool(1)  # has no variables
    assert_close(nn.MergeSum([], lambda x: pool(jax.nn.relu(x)))(X), X + np.maximum(X, 0))


def test_unequal_shapes_name_the_path_even_without_chex():
    chex.disable_asserts()
    try:
        with pytest.raises(jdl.ShapeError, match=r"MergeSum, path 1: merge_sum: path 2 has shape \(2, 7, 9, 1\)"):
            nn.MergeSum([], nn.MergeSum([], [], lambda x: x[..., :1]))(X)
    finally:
        chex.enable_asserts()


@pytest.mark.parametrize("paths", [(), (None,), (nn.L2Normalize,), ([jnp.sin, 3],)])
def test_what_is_no_layer_is_refused(paths):
    with pytest.raises(jdl.JdlError, match=r"at least one path|must be a function"):
        nn.MergeSum(*paths)
