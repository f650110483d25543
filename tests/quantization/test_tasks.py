"""The agreement covers what a task adds to its boxes."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jdl
from jdl.quantization._agreement import OnDetections
from tests.support import normal

SIZE = (8, 16)
BOXES = np.float32([[[0, 0, 0.5, 1], [0.5, 0, 1, 1]]])  # two squares of 8 pixels
SCORES = np.float32([[[0.9], [0.05]]])


def spec_of(task, decode=lambda outputs, size: outputs):
    return jdl.DetectorSpec(input_shape=(*SIZE, 3), decode=decode, task=task)


def stripe(width):
    return np.ones((1, 2, 1), "f4"), np.tile(np.where(np.arange(16) < width, 1, -1).astype("f4")[:, None], (1, 8, 1, 1))


def points(x, confidence=1):
    return (np.tile(np.float32([[x / 16, 0.5, confidence], [0.1, 0.1, 1]]), (1, 2, 1, 1)),)


def turned(angle):
    return (np.tile(np.float32([4, 4, 8, 2, angle]), (1, 2, 1)),)


@pytest.mark.parametrize(
    ("task", "wanted", "got", "error"),
    [
        ("segment", stripe(4), stripe(3), 1 / 4),
        ("pose", points(4), points(4.5), (1 - np.exp(-(0.5**2) / (8 * 0.03**2 * 64))) / 2),
        ("pose", points(4), points(4, confidence=0.6), 0.4 / 2),
        ("obb", turned(0), turned(np.pi / 2), 1 - 4 / 28),
    ],
)
def test_equal_boxes_do_not_hide_other_shapes(task, wanted, got, error):
    judge = OnDetections([(BOXES, SCORES, *wanted)], spec_of(task))
    assert judge.error_of([(BOXES, SCORES, *wanted)]) == pytest.approx(0, abs=1e-4)
    assert judge.error_of([(BOXES, SCORES, *got)]) == pytest.approx(error, abs=1e-4)


class FragileMasks(nnx.Module):
    """Its one prototype is the small difference of two channels, and its boxes and scores hardly depend on anything."""

    def __init__(self):
        self.classes, self.prototypes = (nnx.Conv(32, 32, (1, 1), rngs=nnx.Rngs(seed)) for seed in range(2))
        self.prototypes.kernel[...] = jnp.zeros((1, 1, 32, 32)).at[0, 0, :2, 0].set(np.float32([1e3, -1e3]))
        self.detector_spec = spec_of("segment")

    def __call__(self, x):
        x = jnp.tile(x - 0.5, 11)[..., :32]
        prototypes = self.prototypes(x.at[..., 1].set(x[..., 0] + 1e-3 * x[..., 1]))[..., :1]
        return BOXES, SCORES + self.classes(x).mean() / 100, jnp.ones((1, 2, 1)), prototypes


def test_a_layer_that_only_the_masks_need_stays_in_floats():
    lines = []
    small = jdl.quantize(FragileMasks(), np.random.default_rng(0).random((4, *SIZE, 3), "f4"), log=lines.append)
    assert list(small.roundings) == ["classes.kernel"]
    assert any(line.startswith("Agreement with the original's detections and masks") for line in lines)


def test_images_without_objects_are_refused():
    model = nnx.Sequential(nnx.Conv(3, 32, (1, 1), rngs=nnx.Rngs(0)), nnx.Conv(32, 32, (1, 1), rngs=nnx.Rngs(0)))
    model.detector_spec = spec_of("detect", lambda y, size: (BOXES, 0 * SCORES * y.mean()))
    with pytest.raises(jdl.DataError, match="finds next to nothing"):
        jdl.quantize(model, abs(normal(0, 2, *SIZE, 3)).clip(max=1), log=None)
