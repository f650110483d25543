"""A space-to-depth of an image is folded into the convolution that follows it, however it is spelled."""

import jax.numpy as jnp
import numpy as np
import pytest

import jdl
from jdl import ops
from tests import oracles
from tests.support import assert_close, needs_kernels, normal

pytestmark = needs_kernels

X = normal(0, 2, 12, 20, 3)
CORNERS = [(0, 0), (1, 0), (0, 1), (1, 1)]


def sliced(x, corners=CORNERS):
    return jnp.concatenate([x[:, y::2, left::2] for y, left in corners], 3)


def unshuffled(x):
    return x.reshape(2, 3, 4, 5, 4, 3).transpose(0, 1, 3, 5, 2, 4).reshape(2, 3, 5, 48)


def quarters(x):
    return jnp.concatenate([x[:, y : y + 6, left : left + 10] for y in (0, 6) for left in (0, 10)], 3)


@pytest.mark.parametrize(
    ("move", "window"),
    [
        (sliced, "6x4"),
        (lambda x: ops.space_to_depth(x, 2), "6x4"),
        (unshuffled, "12x8"),
        (quarters, "3x2"),
        (lambda x: sliced(x, [(0, 0), (0, 0), (0, 1), (1, 1)]), "3x2"),
    ],
)
def test_blocks_are_folded_and_nothing_else(move, window):
    moved = np.asarray(move(X))
    kernel, options = normal(1, 3, 2, moved.shape[3], 8), {"strides": (1, 2), "padding": [(1, 2), (0, 1)]}
    predictor = jdl.for_inference(lambda x: ops.conv2d(move(x), kernel, **options))
    assert f"conv {window}" in predictor.explain(X)
    assert_close(predictor(X), oracles.conv(moved, kernel, **options), 1e-4)
