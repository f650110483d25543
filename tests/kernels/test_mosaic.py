"""What only the Mosaic GPU kernels do. The interpreter checks every one of these runs for races."""

import jax
import numpy as np
import pytest

from jdl_kernels import families
from jdl_kernels.geometry import Geometry
from jdl_kernels.layers import BLACKWELL, HOPPER, Target
from tests.pallas_support import HAS_MOSAIC, conv, expected, only_if, operands_of, run
from tests.support import assert_close

with_mosaic = only_if(HAS_MOSAIC)
exhaustive = pytest.mark.exhaustive


@only_if(not HAS_MOSAIC)
def test_an_older_jax_is_refused():
    reason = families.why_unsupported("mosaic", conv((1, 4, 6, 8), 3, 8, dtype="bfloat16"), Target("cuda", HOPPER))
    assert f"need jax 0.11.2 or later, not {jax.__version__}" in reason


def to_tf32(array):
    """Rounds to 11 significant bits, with ties away from zero."""
    mantissa, exponent = np.frexp(array.astype(float))
    return np.ldexp(np.sign(mantissa) * np.floor(abs(mantissa) * 2**11 + 0.5), exponent - 11)


@with_mosaic
def test_float32_operands_are_rounded_to_the_nearest_tf32():
    layer = conv((1, 3, 5, 12), 3, 10)._replace(exact=False)
    x, kernel, bias = operands_of(layer)
    x.view(np.int32)[0, 0, 0, 0] = 0x7FFFFFFF  # A NaN that a carry would turn into zero.
    got = np.asarray(run("mosaic", layer, [x, kernel, bias]))
    want = expected(layer, [to_tf32(x), to_tf32(kernel), bias])
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert_close(np.nan_to_num(got), np.nan_to_num(want))


@with_mosaic
@pytest.mark.parametrize(
    ("capability", "dtype", "rounding"),
    [(HOPPER, "float16", 2**-11), (BLACKWELL, "bfloat16", 2**-8)],
    ids=["Hopper", "Blackwell"],
)
def test_both_kinds_of_matrix_unit(capability, dtype, rounding):
    layer = conv((1, 5, 9, 72), 2, 40, 2, residual=True, dtype=dtype)
    operands = operands_of(layer)
    got = run("mosaic", layer, operands, target=Target("cpu", capability))
    np.testing.assert_allclose(np.asarray(got, float), expected(layer, operands), rounding, 1e-5)


@with_mosaic
@exhaustive
@pytest.mark.parametrize("tiles", [(1, 64, 128, 2, False), (8, 16, 64, 6, False), (2, 32, 64, 1, False)])
def test_the_tiles_of_large_layers(tiles):
    layer = conv((1, 3, 18, 40), 2, 136, residual=True)
    operands = operands_of(layer)
    assert_close(run("mosaic", layer, operands, tiles), expected(layer, operands))


@with_mosaic
@exhaustive
@pytest.mark.parametrize("shape", [(1, 1, 7, 4), (1, 7, 1, 4)])
def test_an_image_of_one_row_or_column(shape):
    layer = conv(shape, 3, 5)._replace(geometry=Geometry((1, 1), ((0, 4), (2, 1)), (1, 1)))
    operands = operands_of(layer)
    assert_close(run("mosaic", layer, operands), expected(layer, operands))


@with_mosaic
@pytest.mark.parametrize("groups", [1, 3, 6])
def test_unpacking_restores_the_weights(groups):
    kernels = families.load("mosaic")
    layer = conv((1, 4, 6, 6), 3, 12, groups=groups, dtype="bfloat16")
    _, kernel, bias = operands_of(layer)
    packing = families.Packing.of("mosaic", layer)
    restored = jax.jit(lambda *weights: families.unpacked(packing, None, *kernels.pack(layer, *weights)))(kernel, bias)
    for got, want in zip(restored[1:], [kernel, bias], strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@with_mosaic
def test_a_race_is_an_error(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu

    layer = conv((1, 2, 3, 4), 1, 7)  # No other test compiles this shape.
    monkeypatch.setattr(mosaic_gpu, "commit_smem", lambda: None)
    with pytest.raises(Exception, match=r"(?i)race detected"):
        np.asarray(run("mosaic", layer, operands_of(layer)))


@with_mosaic
def test_negative_starts_are_never_a_default_and_remove_the_padding_pass():
    kernels = families.load("mosaic")
    layer = conv((1, 12, 20, 64), 3, 64, dtype="bfloat16")
    target = Target("cuda", HOPPER)
    assert not any(tiles.negative_starts for tiles in kernels.tilings(layer, target))
    x, kernel, bias = operands_of(layer)
    weights = jax.eval_shape(lambda: kernels.pack(layer, kernel, bias))

    def padded_image(tiles):
        traced = jax.make_jaxpr(lambda *arrays: kernels.run(layer, target, *arrays, tiles=tiles))(x, *weights)
        return "bf16[1,13,21,1,64]" in str(traced)

    assert padded_image(kernels.tilings(layer, target)[0])
    assert not padded_image(kernels.unconfirmed_tilings(layer, target)[0])
