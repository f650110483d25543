"""The ways in which a DetectorSpec turns an image into an input, and boxes back into its pixels."""

import jax.numpy as jnp
import numpy as np
import pytest

import jdl
from tests.support import assert_close

RED = np.broadcast_to(np.uint8([255, 0, 0]), (37, 100, 3))  # it takes 11.84 of the canvas's 20 rows


@pytest.mark.parametrize(("letterbox", "rows"), [(True, (4, 15)), ("centred", (4, 16)), ("top_left", (0, 11))])
def test_each_letterbox_has_its_own_rounding_and_place(letterbox, rows):
    want = np.full((20, 32, 3), 114 / 255)
    want[slice(*rows)] = 1, 0, 0
    assert_close(jdl.preprocess(RED, (20, 32, 3), letterbox=letterbox, pad_value=114 / 255), want)


@pytest.mark.parametrize("letterbox", ["centred", "top_left"])
@pytest.mark.parametrize("image", [RED, RED.swapaxes(0, 1)], ids=["wide", "tall"])
def test_a_box_around_the_image_comes_back_as_the_whole_image(letterbox, image):
    def around_red(x):
        red = x[0, ..., 2] == 200  # the last channel, less its own mean
        (left, right), (top, bottom) = (
            (each.argmax(), each.size - each[::-1].argmax()) for each in (red.any(0), red.any(1))
        )
        return jnp.array([[[left / 32, top / 20, right / 32, bottom / 20]]]), jnp.ones((1, 1, 1))

    spec = jdl.DetectorSpec(
        input_shape=(20, 32, 3), decode=lambda outputs, size: outputs, letterbox=letterbox, pad_value=0, bgr=True,
        mean=(0, 0, 7 / 32), std=1 / 256,
    )  # fmt: skip
    found = jdl.detect(jdl.for_inference(around_red, detector_spec=spec), image)
    assert_close(found.xyxy, [[0, 0, *image.shape[1::-1]]], 1e-4)


def test_batches_place_an_image_at_the_top_left_too():
    dataset = jdl.data.Dataset([jdl.data.Example(RED, [[0, 0, 1, 1]], [0])], ["red"])
    batch = next(jdl.data.batches(dataset, (20, 32, 3), 1, letterbox="top_left", pad_value=0))
    assert_close(batch.boxes[0], [[0, 0, 1, 11 / 20]])  # YOLOX rounds 11.84 rows down
    assert_close(batch.images[0, [0, 10, 13], 5, 0], [1, 1, 0])


def test_batches_are_padded_with_the_given_grey():
    dataset = jdl.data.Dataset([jdl.data.Example(RED, [[0, 0, 1, 1]], [0])], ["red"])
    batch = next(jdl.data.batches(dataset, (20, 32, 3), 1, letterbox=True, pad_value=114 / 255))
    assert_close(batch.images[0, [0, 10], 0], [[114 / 255] * 3, [1, 0, 0]])


@pytest.mark.parametrize(
    ("options", "message"), [({"letterbox": "center"}, '"centred"'), ({"pad_value": 114}, "114 / 255")]
)
def test_a_mistaken_convention_is_refused(options, message):
    with pytest.raises(jdl.JdlError, match=message):
        jdl.preprocess(RED, (20, 32, 3), **options)
