import jax.numpy as jnp
import numpy as np
import pytest

import jdl
from tests.support import assert_close, write_cfg


def bright_box(x, size):
    """A detector with no weights: the bounds of the white pixels."""
    rows, columns = ((x[0, ..., 0] > 0.75).any(axis) for axis in (1, 0))
    corners = [columns.argmax(), rows.argmax(), size[1] - columns[::-1].argmax(), size[0] - rows[::-1].argmax()]
    return (jnp.stack(corners) / jnp.array(size[::-1] * 2))[None, None], jnp.array([[[1e-7, 0.9]]])


@pytest.mark.parametrize("letterbox", [False, True])
@pytest.mark.parametrize("size", [(120, 300), (300, 120)])
def test_boxes_come_back_in_the_pixels_of_the_image_with_no_score_floor(letterbox, size):
    image = np.zeros(size, np.uint8)
    image[30:70, 50:110] = 255
    spec = jdl.DetectorSpec(input_shape=(400, 500, 1), decode=bright_box, letterbox=letterbox)
    found = jdl.detect(jdl.for_inference(lambda x: x, detector_spec=spec), image, score_threshold=0)
    np.testing.assert_allclose(found.xyxy, [[50, 30, 110, 70]] * 2, atol=1)
    assert found.class_id.tolist() == [1, 0]
    assert_close(found.confidence, [0.9, 1e-7], 1e-7)


@pytest.mark.parametrize(
    ("net", "head", "dialect", "want"),
    [
        ("", "", "alexeyab", (False, None)),
        ("letter_box=1", "nms_kind=greedynms\nbeta_nms=0.2", "alexeyab", (True, 0.6)),
        ("", "nms_kind=diounms\nbeta_nms=0.2", "alexeyab", (False, 0.2)),
        ("", "", "pjreddie", (True, None)),
    ],
)
def test_the_cfg_and_its_last_head_choose_the_resize_and_the_nms(tmp_path, net, head, dialect, want):
    cfg = write_cfg(
        tmp_path, f"{net}\n[empty]\n[yolo]\nclasses=1\n[route]\nlayers=0\n[yolo]\nclasses=1\n{head}", channels=6
    )
    spec = jdl.darknet.load(cfg, dialect=dialect).detector_spec
    assert (spec.letterbox, spec.distance_exponent) == want


def test_nan_is_an_error_and_not_an_empty_result():
    spec = jdl.DetectorSpec(input_shape=(2, 2, 1), decode=lambda x, _: (jnp.ones((1, 4, 4)), x.reshape(1, 4, 1)))
    with pytest.raises(jdl.JdlError, match="NaN"):
        jdl.detect(jdl.for_inference(lambda x: x * jnp.nan, detector_spec=spec), np.zeros((2, 2)))


def test_draw_outlines_each_box_on_a_copy():
    image = np.zeros((100, 160, 3), np.uint8)
    found = jdl.Detections(np.array([[40.0, 50, 120, 400]]), np.array([0.5]), np.array([1]))
    drawn = np.asarray(jdl.draw(image, found, ["a", "b"])).any(2)
    assert drawn[60:, [40, 120]].all()
    assert drawn[99, 40:120].all()
    assert not drawn[55:95, 45:115].any()
    assert not image.any()
