"""The GPU and TPU kernels themselves, interpreted, against the NumPy oracles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jdl_kernels import arithmetic, families
from jdl_kernels.layers import Reorg, Target
from jdl_kernels.tpu import convolution as tpu_convolution
from jdl_kernels.tpu import tiling as tpu_tiling
from tests import oracles
from tests.pallas_support import (
    FAMILIES,
    GPU_FAMILIES,
    HAS_TRITON,
    conv,
    expected,
    only_if,
    operands_of,
    run,
)
from tests.support import assert_close, normal

CONVOLUTIONS = {
    "three channels": conv((2, 13, 17, 3), 3, 32),
    "255 filters": conv((1, 7, 11, 64), 1, 255, activation="linear"),
    "255 channels": conv((1, 5, 9, 255), 3, 24, 2, activation="swish"),
    "several steps in a tap": conv((1, 9, 6, 384), 3, 40, residual=True, activation="mish"),
    "strided 1x1": conv((2, 7, 10, 24), 1, 20, 2, activation="relu"),
    "groups": conv((2, 6, 9, 48), 3, 120, 2, groups=3, residual=True),
    "depthwise": conv((1, 11, 14, 264), 3, 264, 2, groups=264, residual=True),
    "depthwise with a multiplier": conv((2, 6, 7, 5), 5, 15, groups=5),
}


def on_each_family(cases, quick):
    """Mosaic's interpreter is slow, so `make test` gives it only the `quick` cases."""
    return [
        pytest.param(family, case, marks=[pytest.mark.exhaustive] * (family == "mosaic" and case not in quick))
        for family in FAMILIES
        for case in cases
    ]


@pytest.mark.parametrize(
    ("family", "name"), on_each_family(CONVOLUTIONS, ["strided 1x1", "depthwise with a multiplier"])
)
def test_convolutions(family, name):
    layer = CONVOLUTIONS[name]
    operands = operands_of(layer)
    assert_close(run(family, layer, operands), expected(layer, operands))


@only_if(HAS_TRITON)
@pytest.mark.parametrize("tiles", [(256, 64, 16, 8, 3), (128, 256, 64, 8, 3), (64, 32, 128, 4, 4)])
def test_the_triton_tiles_of_large_layers(tiles):
    layer = conv((2, 11, 13, 128), 3, 264, residual=True)
    operands = operands_of(layer)
    assert_close(run("triton", layer, operands, tiles), expected(layer, operands))


@pytest.mark.parametrize(("family", "name"), on_each_family(["several steps in a tap", "depthwise"], []))
def test_bfloat16_is_summed_in_float32_and_rounded_once(family, name):
    layer = CONVOLUTIONS[name]._replace(dtype="bfloat16", exact=False)
    operands = operands_of(layer)
    got = run(family, layer, operands)
    assert got.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.asarray(got, float), expected(layer, operands), 2**-8, 1e-5)


@pytest.mark.parametrize("name", arithmetic.ACTIVATIONS)
def test_activations_over_a_wide_range_and_on_nan(name):
    z = np.array([-1e4, -90, -20, -3, -1e-3, 0, 0.5, 5.9, 7, 21, 90, 1e4], np.float32)
    *got, last = np.asarray(jax.jit(arithmetic.ACTIVATIONS[name])(np.append(z, np.float32("nan"))))
    assert_close(got, oracles.ACTIVATIONS[name](z.astype(float)))
    assert np.isnan(last)


@pytest.mark.parametrize(
    ("layer", "tiles"),
    [
        (conv((1, 9, 7, 136), 3, 136, 2, residual=True), (2, 128, 128)),
        (conv((1, 5, 7, 136), 3, 136, groups=136), (2, 128, 128)),
    ],
    ids=["dense", "depthwise"],
)
def test_partial_tpu_blocks_read_nothing_out_of_bounds_or_unwritten(layer, tiles):
    operands = operands_of(layer)
    got = jax.jit(
        lambda *arrays: tpu_convolution.convolve(
            layer, arrays, tpu_tiling.Tiles(*tiles), pltpu.InterpretParams(detect_races=True)
        )
    )(*operands)
    assert_close(got, expected(layer, operands))


@pytest.mark.parametrize("layout", ["reorg", "reorg3d"])
@pytest.mark.parametrize(("family", "s"), on_each_family([2, 3], [2]))
def test_reorg_and_its_inverse_are_bit_exact(family, layout, s):
    dtype = {2: "bfloat16", 3: "int32"}[s]
    layer = Reorg((3, 3 * s, 5 * s, 2 * s * s), dtype, s, layout)
    x = (normal(0, *layer.x) * 1000).astype(jnp.dtype(dtype))
    y = oracles.reorg(x, s, layout)
    np.testing.assert_array_equal(run(family, layer, [x]), y)
    np.testing.assert_array_equal(run(family, layer._replace(x=y.shape, inverse=True), [y]), x)


@pytest.mark.parametrize(
    ("family", "layer", "reason"),
    [
        *((family, conv((1, 4, 4, 2), 3, 2, dtype="float64"), "not float64") for family in GPU_FAMILIES),
        *((family, conv((512, 416, 416, 3), 3, 32, dtype="float16"), "with 32 bits") for family in GPU_FAMILIES),
        *((family, conv((0, 4, 4, 2), 3, 2, dtype="float16"), "sizes above zero") for family in GPU_FAMILIES),
        *[("triton", conv((1, 4, 4, 2), 1, 1 << 16), "at most 65535 filters")] * HAS_TRITON,
        ("tpu", conv((1, 4, 4, 2), 3, 2, dtype="float16"), "not float16"),
        ("tpu", conv((1, 4, 9000, 2), 3, 2), "MiB of VMEM"),
        ("tpu", conv((1, 40, 40, 2), 13, 2), "at most 121 taps"),
        ("tpu", Reorg((1, 2, 40000, 4), "float32", 2, "reorg3d"), "MiB of VMEM"),
    ],
)
def test_limits_are_named(family, layer, reason):
    assert reason in families.why_unsupported(family, layer, Target("tpu" if family == "tpu" else "cuda"))
