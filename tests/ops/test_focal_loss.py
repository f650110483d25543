import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jdl
from jdl import ops
from tests.support import assert_close, normal

LOGITS = 3 * normal(0, 5, 7)
TARGETS = normal(1, 5, 7) > 0.5


@pytest.mark.parametrize(("alpha", "theirs"), [(0.25, 0.25), (None, None), (-1, None)])
def test_values_and_reductions_match_optax(alpha, theirs):
    want = np.asarray(
        jax.jit(lambda x: optax.sigmoid_focal_loss(x, TARGETS.astype("f4"), alpha=theirs, gamma=1.5))(LOGITS)
    )
    for reduction, reduced in {"none": want, "sum": want.sum(), "mean": want.mean()}.items():
        assert_close(ops.sigmoid_focal_loss(LOGITS, TARGETS, alpha=alpha, gamma=1.5, reduction=reduction), reduced)


@pytest.mark.parametrize("gamma", [0, 0.5, 2.0])
def test_confident_logits_have_finite_losses_and_gradients(gamma):
    logits = jnp.array([-512, -512, 512, 512], jnp.bfloat16)
    loss = jax.value_and_grad(lambda x: ops.sigmoid_focal_loss(x, [0, 1, 0, 1], gamma=gamma, reduction="sum"))
    value, gradient = jax.jit(loss)(logits)
    assert value.dtype == jnp.float32
    assert_close([value, *np.asarray(gradient, float)], [512, 0, -0.25, 0.75, 0])


def test_the_mean_of_nothing_is_zero():
    assert jax.jit(lambda x: ops.sigmoid_focal_loss(x, x, reduction="mean"))(LOGITS[:0]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": TARGETS[:, :1]}, "one_hot"),
        ({"alpha": 2}, "alpha must be"),
        ({"gamma": -1}, "gamma must be"),
        ({"reduction": "average"}, "unknown reduction"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(jdl.JdlError, match=message):
        ops.sigmoid_focal_loss(**{"logits": LOGITS, "targets": TARGETS} | options)
