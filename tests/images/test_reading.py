import io

import numpy as np
import pytest
from PIL import Image

import jdl
from jdl._images.reading import read_pixels, snapshot

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


def encoded():
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, io.BytesIO])
def test_the_content_of_a_file_is_an_image(kind):
    np.testing.assert_array_equal(read_pixels(kind(encoded())), PIXELS)


def test_a_snapshot_outlives_a_reused_buffer():
    kept = snapshot(buffer := bytearray(encoded()))
    buffer[:] = bytes(len(buffer))
    np.testing.assert_array_equal(read_pixels(kept), PIXELS)


@pytest.mark.parametrize(("given", "message"), [(b"text", "bytes: not an image"), (io.StringIO(), "binary mode")])
def test_other_content_is_refused(given, message):
    with pytest.raises(jdl.DataError, match=message):
        read_pixels(given)
