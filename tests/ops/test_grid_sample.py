"""`grid_sample`, against PyTorch's recorded values and gradients."""

import functools

import jax
import numpy as np
import pytest

import jdl
from jdl import ops
from tests.support import DATA, assert_close

CASE = dict(np.load(DATA / "detr" / "grid-sample.npz"))
MODES = ["bilinear", "nearest", pytest.param("bicubic", marks=pytest.mark.exhaustive)]
PADDINGS = [*(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("zeros", "border")), "reflection"]


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_it_matches_pytorch(mode, padding):
    @functools.partial(jax.jit, static_argnums=2)
    def run(x, grid, aligned):
        sample = functools.partial(ops.grid_sample, mode=mode, padding_mode=padding, align_corners=aligned)
        y, pull_back = jax.vjp(sample, x, grid)
        return y, *pull_back(CASE["cotangent"])

    for aligned in (False, True):
        for got, suffix in zip(run(CASE["x"], CASE["grid"], aligned), ("", "-x", "-grid"), strict=True):
            key = f"{mode}-{padding}-{aligned}{suffix}"
            assert_close(got, CASE[key], 1e-4, key)


@pytest.mark.parametrize("mode", MODES)
def test_one_pixel_is_reflected_everywhere_and_nan_is_not_hidden(mode):
    grid = np.float32([[[[0.3, -7], [1e9, 1], [np.nan, 0]]]])
    y = ops.grid_sample(np.full((1, 1, 1, 1), 3, np.float16), grid, mode=mode, padding_mode="reflection")
    assert y.dtype == np.float16
    np.testing.assert_allclose(np.ravel(y), [3, 3, np.nan])


def test_a_grid_with_its_coordinates_first_is_refused():
    with pytest.raises(jdl.ShapeError, match=r"grid must be \[N, H', W', 2\]"):
        ops.grid_sample(CASE["x"], CASE["grid"].transpose(0, 3, 1, 2))
