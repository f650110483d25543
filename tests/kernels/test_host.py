"""The kernels before and after a network give exactly what NumPy gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jdl
from jdl._backend.overlaps import suppresses
from jdl._images.inputs import network_input
from jdl._tasks.nms import greedy
from jdl_kernels import cpu
from tests import oracles
from tests.support import needs_kernels

pytestmark = needs_kernels

sides = st.integers(1, 90)
VIEWS = [
    np.asarray,
    np.asfortranarray,
    lambda x: x[::-1],
    lambda x: x[:, ::2],
    lambda x: x[..., :3],
    lambda x: x[..., ::-1],
]


def in_numpy(pixels, spec):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "unavailable", lambda: "it is turned off")
        return network_input(pixels, spec)


@settings(max_examples=150)
@given(
    st.tuples(sides, sides, st.sampled_from([3, 4])),
    st.tuples(sides, sides),
    st.sampled_from(VIEWS),
    st.sampled_from([False, True, "centred", "top_left"]),
    st.sampled_from([(0.0, 1.0), (0.0, 1 / 255), ((0.4, 0.5, 0.6), (0.2, 0.3, 0.1))]),
    st.booleans(),
    st.sampled_from([{"align_corners": True}, {"align_corners": False}, {"align_corners": False, "cubic": True}]),
)
def test_an_input_made_in_one_pass_has_the_same_bits(shape, size, view, letterbox, moments, bgr, method):
    pixels = view(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    options = {"letterbox": letterbox, "pad_value": 114 / 255, **method}
    spec = jdl.DetectorSpec(input_shape=(*size, 3), decode=None, bgr=bgr, mean=moments[0], std=moments[1], **options)
    np.testing.assert_array_equal(network_input(pixels, spec), in_numpy(pixels, spec), strict=True)


def test_threads_share_out_the_rows():
    pixels = np.random.default_rng(0).integers(0, 256, (150, 211, 3), np.uint8)
    spec = jdl.DetectorSpec(input_shape=(301, 400, 3), decode=None)
    np.testing.assert_array_equal(network_input(pixels, spec, 3), in_numpy(pixels, spec))


def test_a_table_that_reaches_outside_the_image_is_refused():
    table = np.array([[0, 2]]), np.array([[0.5]])
    with pytest.raises(ValueError, match="cannot resize"):
        cpu.resizer(np.zeros((2, 3, 3), np.uint8), table, table, np.zeros((1, 1, 3), "f"), False, [0] * 3, [1] * 3)


def scattered_boxes(seed, count):
    """Of very different sizes and proportions, in clusters, some outside the image, and a few empty."""
    random = np.random.default_rng(seed)
    scales = np.exp(random.uniform(-6, 1, (count // 8, 1)) + random.uniform(-1, 1, (count // 8, 2))).repeat(8, 0)
    centres = random.uniform(-0.2, 1.2, (count // 8, 2)).repeat(8, 0) + scales * random.normal(0, 0.3, (count, 2))
    sizes = scales * random.uniform(-0.05, 2, (count, 2))
    return np.c_[centres - sizes / 2, centres + sizes / 2].astype(np.float32)


@pytest.mark.parametrize("threshold", [0, 0.1, 0.45, 0.8, 1])
@pytest.mark.parametrize("exponent", [None, 0.6])
def test_nms_by_neighbours_keeps_what_testing_every_pair_keeps(threshold, exponent):
    boxes = scattered_boxes(1, 1600)
    index, group = np.divmod(np.random.default_rng(2).permutation(1600 * 3)[:4000], 3)
    kept = cpu.suppress(boxes, index, group, threshold, exponent)
    np.testing.assert_array_equal(
        kept, greedy(boxes, index, group, lambda a, b: suppresses(boxes[a], boxes[b], threshold, exponent))
    )
    assert kept.all() == (threshold == 1)


def test_nms_matches_the_oracle():
    boxes = scattered_boxes(3, 160)
    scores = np.random.default_rng(4).permutation(320).reshape(160, 2) + 1.0
    index, group = np.divmod(np.argsort(-scores, None), 2)
    kept = cpu.suppress(boxes, index, group, 0.3, None)
    assert list(zip(index[kept], group[kept], strict=True)) == oracles.nms(boxes, scores, 0, 0.3, None)
