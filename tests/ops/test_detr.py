"""The functions of a DETR, against SciPy and the recorded results of Hugging Face's transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from scipy.optimize import linear_sum_assignment

import jdl
from jdl import ops
from tests.support import DATA, assert_close, normal

SET_KEYS = ("predicted_boxes", "class_logits", "boxes", "labels")


def load(name):
    return dict(np.load(DATA / "detr" / f"{name}.npz"))


def test_deformable_attention():
    case = load("deformable-attention")

    def attend(values, locations, weights):
        rows = jnp.split(values, np.cumsum(case["sizes"].prod(1))[:-1], 1)
        maps = [each.reshape(2, *size, *each.shape[2:]) for each, size in zip(rows, case["sizes"], strict=True)]
        y = ops.deformable_attention(maps, locations, weights)
        return (y * case["cotangent"]).sum(), y

    keys = ("values", "locations", "weights")
    gradients, y = jax.jit(jax.grad(attend, (0, 1, 2), has_aux=True))(*(case[key] for key in keys))
    assert_close(y, case["output"])
    for key, gradient in zip(keys, gradients, strict=True):
        assert_close(gradient, case[f"{key}_gradient"], 1e-4, key)


@pytest.mark.parametrize("rule", ["rt_detr", "detr", "deformable_detr"])
def test_sine_position_embedding(rule):
    assert_close(ops.sine_position_embedding((3, 5), 16, rule=rule, temperature=20), load("sine-embeddings")[rule])


@jax.jit
def set_loss_and_gradients(predicted, logits, boxes, labels, assigned=None):
    def total(*predictions):
        terms, matched = ops.set_loss(*predictions, boxes, labels, assigned=assigned, return_assignment=True)
        return sum(terms), (jnp.stack(terms), matched)

    return jax.grad(total, (0, 1), has_aux=True)(predicted, logits)


@pytest.mark.parametrize("name", ["plain", "empty", pytest.param("crowded", marks=pytest.mark.exhaustive)])
def test_set_loss(name):
    case = load(f"set-loss-{name}")
    case["boxes"][case["labels"] < 0] = np.nan
    gradients, (terms, assigned) = set_loss_and_gradients(*(case[key] for key in SET_KEYS))
    np.testing.assert_array_equal(assigned, case["assigned"])
    assert_close(terms, case["terms"])
    assert_close(gradients[0], case["box_gradient"], 1e-4)
    assert_close(gradients[1], case["class_gradient"])


def test_set_loss_is_nan_for_wrong_truths_and_for_predictions_that_diverged():
    case = load("set-loss-plain")
    for key, factor in [("boxes", 100), ("labels", 3), ("predicted_boxes", np.nan), ("class_logits", np.nan)]:
        _, (terms, _) = set_loss_and_gradients(*((case | {key: case[key] * factor})[each] for each in SET_KEYS))
        assert np.isnan(np.sum(terms)), key


@pytest.mark.exhaustive
def test_set_loss_takes_an_assignment():
    case = load("set-loss-plain")
    loss = jax.jit(lambda assigned: jnp.stack(ops.set_loss(*(case[key] for key in SET_KEYS), assigned=assigned)))
    assert_close(loss(case["assigned"]), case["terms"])
    assert not loss(np.full_like(case["assigned"], -1))[:2].any()
    assert np.isnan(loss(np.zeros_like(case["assigned"]))).all()  # One image has only padding.


@pytest.mark.parametrize(("queries", "truths"), [(9, 14), pytest.param(100, 40, marks=pytest.mark.exhaustive)])
def test_matching_equals_scipys_with_any_padding(queries, truths):
    costs = normal(0, 8, queries, truths) * 30 + 5
    real = normal(1, 8, truths) < np.linspace(-3, 3, 8)[:, None]
    costs[normal(2, *costs.shape) > 1.5] = np.inf
    for each, is_real, assigned in zip(costs, real, np.asarray(ops.hungarian_match(costs, real)), strict=True):
        rows, columns = linear_sum_assignment(each[:, is_real])
        want = np.full(queries, -1)
        want[rows] = np.flatnonzero(is_real)[columns]
        np.testing.assert_array_equal(assigned, want)


@pytest.mark.exhaustive
def test_matching_inside_shard_map():
    mesh = jax.make_mesh((4,), ("batch",), devices=jax.devices("cpu"))
    costs, batch = normal(0, 4, 3, 3), PartitionSpec("batch")
    with jax.set_mesh(mesh):
        got = jax.jit(jax.shard_map(ops.hungarian_match, in_specs=batch, out_specs=batch))(jax.device_put(costs, batch))
    np.testing.assert_array_equal(got, [linear_sum_assignment(each)[1] for each in costs])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.select_queries(np.zeros((1, 3, 2)), count=4), "only 3 cells"),
        (lambda: ops.select_queries(np.zeros((1, 3, 2)), np.zeros((3, 4)), count=1), "start with the N and K"),
        (lambda: ops.sine_position_embedding(4, 6), "multiple of 4"),
        (lambda: ops.hungarian_match(np.zeros((1, 3, 2)), np.array([[0, -1]])), "real must be booleans"),
        (lambda: ops.deformable_attention(np.zeros((1, 6, 2, 4)), 0.0, 0.0), "list of maps"),
        (lambda: ops.deformable_attention([np.zeros((1, 2, 3, 2, 4))], 0.0, 0.0), r"locations \[1, Q, 2, 1, P, 2\]"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jdl.JdlError, match=message):
        call()


@pytest.mark.parametrize("huge", [1e5, np.finfo(np.float32).max])
def test_a_huge_cost_does_not_hide_the_small_ones(huge):
    random = np.random.default_rng(0)
    costs = np.where(random.random((20, 7, 12)) < 0.2, huge, random.random((20, 7, 12))).astype(np.float32)
    real = np.arange(12) < random.choice([4, 9, 12], (20, 1))
    for table, is_real, assigned in zip(costs, real, np.asarray(ops.hungarian_match(costs, real)), strict=True):
        best = table[:, is_real][linear_sum_assignment(table[:, is_real])]
        assert_close(np.sort(table[assigned >= 0, assigned[assigned >= 0]]), np.sort(best))
