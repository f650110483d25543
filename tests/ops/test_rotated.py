"""The geometry of rotated boxes, in JAX and on the host, against Shapely's recorded results."""

import jax
import numpy as np
import pytest

from jdl import ops
from jdl._backend import rotated
from tests.support import DATA, assert_close, normal

PAIRS = dict(np.load(DATA / "tasks" / "rotated-iou.npz"))
FIRST, SECOND = PAIRS["first"], PAIRS["second"]


def test_the_exact_iou_in_float32():
    for a, b in ((FIRST, SECOND), (SECOND, FIRST)):
        assert_close(ops.rotated_box_iou(a, b), PAIRS["iou"], 1e-4)
    assert not np.any(ops.rotated_box_iou(FIRST, SECOND)[PAIRS["kind"] == "apart"])


@pytest.mark.exhaustive
def test_gradients_are_finite_for_shared_edges_and_boxes_with_no_area():
    gradient = jax.jit(jax.grad(lambda a, b: (ops.rotated_box_iou(a, b) + ops.probabilistic_iou(a, b)).sum(), (0, 1)))
    assert np.isfinite(gradient(FIRST, SECOND)).all()


@pytest.mark.exhaustive
def test_parallel_boxes_have_the_gradient_of_upright_ones():
    a, b = np.float32([1, 2, 6, 4, 0]), np.float32([2, 3.5, 5, 3, 0])
    got = jax.jit(jax.grad(ops.rotated_box_iou, (0, 1)))(a, b)
    steps, exact = np.eye(10).reshape(10, 2, 5) * 1e-6, np.array([[a, b]], float)
    ahead, behind = (rotated.rotated_iou(*(exact + sign * steps).swapaxes(0, 1)) for sign in (1, -1))
    assert_close(np.ravel(got), (ahead - behind) / 2e-6, 1e-5)


def test_the_host_computes_in_numpy_and_float64():
    first, second = FIRST.astype(float), SECOND.astype(float)
    overlaps = rotated.rotated_iou(first[:, None], second[None])
    assert isinstance(overlaps, np.ndarray)
    assert_close(overlaps.diagonal(), PAIRS["iou"], 1e-9)
    has_area = PAIRS["kind"] != "zero-area"  # For the others, the recorded determinants are only rounding errors.
    assert_close(rotated.gaussian_iou(first, second)[has_area], PAIRS["probiou"][has_area], 1e-6)


def test_probiou_in_float32_holds_for_thin_boxes_too():
    assert_close(ops.probabilistic_iou(FIRST, SECOND), PAIRS["probiou"], 2e-4)


def test_corners_and_back():
    assert_close(jax.jit(ops.rotated_to_corners)(FIRST), PAIRS["first_corners"], 1e-4)
    fitted = rotated.fit_rectangle(PAIRS["first_corners"][:, [2, 0, 3, 1]])
    assert_close(fitted[:, :4], np.hstack([FIRST[:, :2], -np.sort(-FIRST[:, 2:4])]), 1e-6)
    assert_close(rotated.rotated_iou(fitted, FIRST.astype(float)), FIRST[:, 2] * FIRST[:, 3] > 0, 1e-6)
    assert ((fitted[:, 4] >= -np.pi / 4) & (fitted[:, 4] < 3 * np.pi / 4)).all()


@pytest.mark.parametrize("count", [4, 7])
def test_no_rectangle_around_the_points_is_smaller_than_the_fitted_one(count):
    points = normal(count, 20, count, 2).astype(float)
    turns = (points[..., 0] + 1j * points[..., 1])[..., None] * np.exp(1j * np.linspace(0, np.pi, 20_000))
    least = (np.ptp(turns.real, axis=1) * np.ptp(turns.imag, axis=1)).min(1)
    assert_close(rotated.rotated_area(rotated.fit_rectangle(points)), least, 1e-3)


def test_nms_is_greedy_by_exact_iou():
    case = np.load(DATA / "tasks" / "rotated-nms.npz")
    for column, threshold in enumerate(case["thresholds"].tolist()):
        options = {"max_detections": 64, "score_threshold": 0.0, "iou_threshold": threshold}
        kept = ops.rotated_nms(case["boxes"], case["scores"], labels=case["labels"], **options)
        np.testing.assert_array_equal(
            (np.asarray(kept.box_index)[..., None] == np.arange(64)).any(1), case["kept"][:, column]
        )
