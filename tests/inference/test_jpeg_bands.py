"""A JPEG that is decoded in bands has the pixels of one that is decoded whole."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

import jdl
from jdl._images.jpeg_bands import in_bands
from jdl._images.reading import read_pixels

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (701, 93, 3), np.uint8))


def jpeg(**options):
    file = io.BytesIO()
    NOISE.save(file, "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize(
    "markers", [{"restart_marker_rows": 1}, {"restart_marker_blocks": 4}, {"restart_marker_rows": 3}]
)
@pytest.mark.parametrize("threads", [2, 5])
def test_bands_equal_the_whole(subsampling, markers, threads):
    data = jpeg(subsampling=subsampling, **markers)
    np.testing.assert_array_equal(in_bands(data + b"\xff\xd0more", NOISE.size, threads), Image.open(io.BytesIO(data)))


def damaged(change):
    data = jpeg(restart_marker_rows=1)
    return change(data, data.index(b"\xff\xd3", len(data) // 2))


OTHERS = {
    "no markers": jpeg(),
    "progressive": jpeg(progressive=True, restart_marker_rows=1),
    "a lost marker": damaged(lambda data, at: data[:at] + data[at + 2 :]),
    "a wrong marker": damaged(lambda data, at: data[:at] + b"\xff\xd5" + data[at + 2 :]),
    "cut short": damaged(lambda data, at: data[:at]),
    "only a header": jpeg(restart_marker_rows=1)[:300],
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_file_is_left_to_the_usual_decoder(name):
    assert in_bands(OTHERS[name], NOISE.size, 2) is None


@pytest.mark.parametrize("options", [{}, {"keep_rgb": True, "subsampling": 0}])
def test_reading_a_file_on_several_threads_turns_it_upright(tmp_path, options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (path := tmp_path / "turned.jpg").write_bytes(jpeg(restart_marker_rows=1, exif=exif, **options))
    np.testing.assert_array_equal(read_pixels(path, threads=2), np.rot90(np.asarray(Image.open(path)), -1))


def test_a_file_that_is_cut_short_is_still_an_error(tmp_path):
    (path := tmp_path / "cut.jpg").write_bytes(OTHERS["cut short"])
    with pytest.raises(jdl.DataError, match="damaged"):
        read_pixels(path, threads=2)
