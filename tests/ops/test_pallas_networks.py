"""Whole networks through the interpreted Pallas kernels, against Darknet's own results."""

import math

import jax
import numpy as np
import pytest

import jdl
from jdl.darknet._network import output_layers
from tests.pallas_support import FAMILIES, HAS_MOSAIC, interpreting, only_if
from tests.support import assert_close, needs_reference
from tests.test_reference_models import load_seeded

pytestmark = [needs_reference, pytest.mark.exhaustive]


def heads(model, darknet, dtype=None):
    """Yields each head's output through the kernels, and Darknet's."""
    raw = jdl.for_inference(model, implementation="pallas", dtype=dtype)(darknet["input"])
    for index, got in zip(output_layers(model._config), raw, strict=True):
        want = darknet.get(f"layer_{index + 1}_unflattened", darknet[f"layer_{index + 1}"])
        yield np.asarray(jax.jit(model.layers[index + 1])(got)), want


@pytest.mark.parametrize("name", ["yolov4-tiny", "yolov2"])
def test_seeded_networks_in_full_float32(name, tmp_path):
    model, darknet = load_seeded(name, tmp_path)
    for family in FAMILIES[HAS_MOSAIC:]:  # Mosaic's interpreter is too slow for more than the test below.
        with interpreting(family):
            for got, want in heads(model, darknet):
                assert_close(got, want, 1e-4, family)


@only_if(HAS_MOSAIC)
def test_yolov4_tiny_through_the_mosaic_kernels(tmp_path):
    """Each of the 21 convolutions rounds its weights and its output, by a relative error that is spread evenly within
    `rounding`. Independent errors add in squares, which bounds the deviation. The worst element may be 5 of those off.
    """
    dtype = np.float16  # Its rounding is the finest of the 16-bit types, and equals TF32's.
    rounding = float(np.finfo(dtype).eps) / 2
    deviation = rounding * math.sqrt(2 * 21 / 3)
    with interpreting("mosaic"):
        for got, want in heads(*load_seeded("yolov4-tiny", tmp_path), dtype):
            typical = np.sqrt(np.mean(want**2))
            assert np.sqrt(np.mean((got - want) ** 2)) <= deviation * typical
            np.testing.assert_allclose(got, want, rtol=5 * deviation, atol=5 * deviation * typical, equal_nan=False)
