import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jdl
from tests.quantization.networks import IMAGES, Mine, relative_error, scenes, small_demo, small_mine
from tests.support import assert_close, normal


def test_a_predictor_holds_the_kernels_as_bytes_and_equals_the_model():
    small, x = small_mine(), np.stack(IMAGES[:2])
    predictor = jdl.for_inference(small, dtype="float32")
    assert sum(each.nbytes for each in predictor._snapshot._weights) < 0.4 * 4 * 2 * 9 * 32 * 48
    assert np.std(predictor(x) - small(x)) < 1e-3 * np.std(small(x))
    assert small.model.first.kernel.dtype == np.float32


def test_a_module_is_rounded_where_it_pays_and_the_original_stays():
    model, small = Mine(), small_mine()
    assert sorted(small.roundings) == ["first.kernel", "second.kernel"]
    model.eval()
    x = np.random.default_rng(1).random((2, 12, 8, 3), np.float32)
    assert 1e-3 < relative_error(jdl.for_inference(small)(x), model(x)) < 0.04


def test_a_convolution_equals_one_in_numpy_integers():
    x = np.random.default_rng(0).normal(1, 2, (4, 6, 9, 32)).astype(np.float32)
    model = nnx.Conv(32, 32, (1, 1), bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    small = jdl.quantize(model, x, log=None)
    [rounding] = small.roundings.values()
    scale = np.asarray(rounding.reach[...]).sum() / np.float32(255)
    zero_point = round(float(rounding.reach[0] / scale))
    kernel = np.asarray(model.kernel[0, 0])
    steps = np.maximum(abs(kernel).max(0), abs(kernel[1:] + kernel[:-1]).max(0)) / 127
    sums = (np.rint(x / scale).astype(int).clip(-zero_point, 255 - zero_point)) @ np.rint(kernel / steps).astype(int)
    want = sums * scale * steps + np.asarray(model.bias[...] + rounding.offset[...])[None, None, None]
    assert_close(small(x), want)
    assert_close(jdl.for_inference(small)(x), want)


def test_a_detector_finds_the_same_objects_in_new_images():
    before, after = (jdl.detect(jdl.for_inference(m), scenes(range(20, 24))) for m in (jdl.load("demo"), small_demo()))
    for got, want in zip(after, before, strict=True):
        assert got.names == want.names and sorted(got.class_id) == sorted(want.class_id)
        np.testing.assert_allclose(np.sort(got.xyxy, 0), np.sort(want.xyxy, 0), atol=3)


def test_it_trains_in_a_loop_of_ones_own():
    small, model = nnx.clone(small_mine()), Mine()
    small.train()
    step = nnx.jit(nnx.grad(lambda model: (model(IMAGES) * normal(0, 6, 5, 7, 32)).sum()))
    for _ in range(30):  # The batch's statistics move the ranges, and the grids must follow.
        got, want = step(small)["model"], step(model)
    for name in ("thin", "first", "second"):
        assert relative_error(*jax.tree.leaves([got[name]["kernel"], want[name]["kernel"]])) < 0.2
    assert 0 < relative_error(small.model.norm.mean[...], model.norm.mean[...]) < 0.02


class Branches(nnx.Module):
    """The results hang on the small difference of two channels in one branch, and on a narrow channel in another."""

    def __init__(self):
        self.plain, self.fragile, self.uneven = (nnx.Conv(32, 32, (1, 1), rngs=nnx.Rngs(seed)) for seed in range(3))
        self.fragile.kernel[...] = self.fragile.kernel[...].at[:, :, 1].set(-self.fragile.kernel[:, :, 0])
        self.fragile.kernel[...] = self.fragile.kernel[...].at[:, :, 2:].set(0)
        self.uneven.kernel[...] = self.uneven.kernel[...].at[:, :, 0].divide(100)

    def __call__(self, x):
        nearly_equal = x.at[..., 1].set(x[..., 0] + 1e-3 * x[..., 1])
        return self.plain(x), self.fragile(nearly_equal), self.uneven(x.at[..., 0].multiply(100))


def test_a_fragile_layer_stays_in_floats_and_uneven_channels_get_gains():
    lines = []
    small = jdl.quantize(Branches(), normal(0, 8, 6, 10, 32), log=lines.append)
    assert {name: each.has_gains for name, each in small.roundings.items()} == {
        "plain.kernel": False,
        "uneven.kernel": True,
    }
    assert "  1 left in floats for accuracy: fragile" in lines
    x = jnp.asarray(normal(1, 1, 6, 10, 32))
    assert max(map(relative_error, jdl.for_inference(small)(x), Branches()(x))) < 0.08


class Chaotic(nnx.Module):
    """No gradient warns of what rounding does to it."""

    def __init__(self):
        self.conv = nnx.Conv(32, 32, (1, 1), rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.floor(1000 * self.conv(x)) % 2


def test_a_ruined_model_is_not_handed_back():
    with pytest.raises(jdl.JdlError, match="found no convolutions that can be rounded"):
        jdl.quantize(Chaotic(), normal(0, 2, 6, 10, 32), log=None)


def test_equinox_with_its_channels_first_is_rounded_too():
    def model(conv, x):
        return jax.vmap(conv)(x.transpose(0, 3, 1, 2))

    original = jax.tree_util.Partial(model, equinox.nn.Conv2d(32, 48, (1, 3), key=jax.random.key(0)))
    x = normal(0, 4, 6, 10, 32)
    small = jdl.quantize(original, x, log=None)
    assert len(small.roundings) == 1 and 1e-3 < relative_error(small(x), original(x)) < 0.03


def test_a_layer_inside_low_memory_is_rounded():
    model = nnx.Sequential(jdl.nn.LowMemory(nnx.Conv(32, 32, (1, 1), rngs=nnx.Rngs(0))))
    x = normal(0, 2, 6, 10, 32)
    assert 1e-3 < relative_error(jdl.quantize(model, x, log=None)(x), model(x)) < 0.03


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([], {}, "no images"),
        (3, {}, "must be paths, arrays"),
        (np.zeros((2, 10, 14, 3), np.uint8), {}, "blank"),
        ([IMAGES[0], IMAGES[1, 1:]], {}, "must have one shape"),
        (IMAGES * np.nan, {}, "NaN"),
        (["absent.jpg"], {}, "absent.jpg"),
        (IMAGES, {"max_error": 1}, "max_error must be"),
        (IMAGES, {"max_images": 0}, "max_images"),
    ],
)
def test_bad_input_is_refused(images, options, message):
    with pytest.raises(jdl.JdlError, match=message):
        jdl.quantize(Mine(), images, log=None, **options)


def test_a_model_that_gains_nothing_is_refused():
    with pytest.raises(jdl.JdlError, match="would speed up none"):
        jdl.quantize(nnx.Conv(3, 3, (3, 3), feature_group_count=3, rngs=nnx.Rngs(0)), IMAGES, log=None)
