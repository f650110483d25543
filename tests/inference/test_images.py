import io
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

import jdl
from jdl._images.reading import check_image, read_pixels
from tests.support import DATA, FAULTS, assert_close

RESIZES = np.load(DATA / "resize.npz")
RGB = np.kron(np.random.default_rng(0).integers(0, 256, (2, 3, 3)), np.ones((16, 16, 1))).astype(np.uint8)
GREY = RGB[..., 0]
SHAPE = (32, 48, 3)


@pytest.mark.parametrize("name", ["stretch_down", "stretch_up", "letterbox_wide", "letterbox_tall"])
def test_resizing_is_darknets(name):
    want = RESIZES[f"{name}_output"]
    assert_close(jdl.preprocess(RESIZES[f"{name}_input"], want.shape, letterbox="letterbox" in name), want, 1e-6)


def test_the_last_row_is_not_black():
    x = RESIZES["stretch_dark_last_row_input"]
    darknet = RESIZES["stretch_dark_last_row_output"]
    got = jdl.preprocess(x, darknet.shape)
    assert darknet[-1].max() < 1e-5
    assert_close(got[:-1], darknet[:-1], 1e-6)
    assert_close(got[-1, :, 0], np.interp(np.linspace(0, 8, 8), np.arange(9), x[-1, :, 0]), 1e-6)


@pytest.mark.parametrize(
    ("name", "image", "want"),
    [
        ("rgb.bmp", Image.fromarray(RGB), RGB),
        ("rgba.png", Image.fromarray(np.dstack([RGB, GREY])), RGB),
        ("palette.png", Image.fromarray(RGB).quantize(), RGB),
        ("palette.gif", Image.fromarray(RGB).quantize(), RGB),
        ("cmyk.tiff", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("cmyk.jpg", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("grey.png", Image.fromarray(GREY), GREY),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA"), GREY),
        ("16-bit.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
        ("16-bit.pgm", Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
        ("big-endian.tiff", Image.fromarray((GREY.astype(np.uint16) * 256).astype(">u2")), GREY),
        ("float.tiff", Image.fromarray(GREY.astype(np.float32) / 255), GREY),
        ("bilevel.png", Image.fromarray(GREY > 128), (GREY > 128) * 255),
    ],
)
def test_every_kind_of_image(tmp_path, name, image, want):
    image.save(tmp_path / name, **({"quality": 100} if name.endswith("jpg") else {}))
    want = np.broadcast_to(np.atleast_3d(want) / 255, SHAPE)
    for source in (tmp_path / name, image):
        assert_close(jdl.preprocess(source, SHAPE), want, 0.005)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize(("orientation", "stored"), [(6, np.rot90(RGB)), (3, RGB[::-1, ::-1]), (2, RGB[:, ::-1])])
def test_exif_rotation(tmp_path, suffix, orientation, stored):
    exif = Image.Exif()
    path = tmp_path / f"turned.{suffix}"
    exif[0x0112] = orientation
    options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(suffix, {})
    Image.fromarray(stored).save(path, exif=exif, **options)
    with Image.open(path) as opened:
        for source in (path, opened):
            assert_close(jdl.preprocess(source, SHAPE), RGB / 255, 0.02)


def test_a_one_channel_model_gets_luma():
    want = np.asarray(Image.fromarray(RGB).convert("L"))[..., None] / 255
    assert_close(jdl.preprocess(RGB, (32, 48, 1)), want, 0.003)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (RGB.astype(np.float32), r"must lie in \[0, 1\]"),
        (np.full((4, 4), np.nan), r"must lie in \[0, 1\]"),
        (RGB.astype(int), "uint8, uint16 or floats"),
        (RGB.transpose(2, 0, 1), "1 to 4 channels"),
        (RGB[None], "1 to 4 channels"),
        (None, "not NoneType"),
        ("missing.jpg", "missing.jpg: cannot be read"),
        (DATA / "resize.npz", "not an image"),
    ],
    ids=range(8),
)
def test_what_is_not_an_image_is_named(image, message):
    with pytest.raises(jdl.DataError, match=message):
        jdl.preprocess(image, SHAPE)


def test_a_truncated_image_is_not_padded_with_grey(tmp_path):
    Image.fromarray(RGB).resize((300, 200)).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:1500])
    with pytest.raises(jdl.DataError, match=r"cut\.jpg: the image is damaged"):
        jdl.preprocess(tmp_path / "cut.jpg", SHAPE)


@pytest.mark.parametrize(("name", "turns"), [("badexif.webp", 0), ("no_eoi.jpg", 0), ("rot6_xres_as_text.jpg", -1)])
def test_an_image_with_all_its_pixels_is_read_whatever_its_metadata(name, turns, tmp_path):
    data = (FAULTS / "pictures" / name).read_bytes()
    want = np.rot90(np.asarray(Image.open(io.BytesIO(data + b"\xff\xd9" * (name == "no_eoi.jpg")))), turns)
    assert_close(jdl.preprocess(FAULTS / "pictures" / name, want.shape), want / 255)
    assert check_image(FAULTS / "pictures" / name, False, pytest.fail) == want.shape[1::-1]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_a_jpeg_may_lack_its_end_marker_but_no_byte_before_it(options, tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)).save(path, **options)
    data = path.read_bytes()
    want = np.asarray(Image.open(io.BytesIO(data)))
    whole = len(data) - (0 if "progressive" in options else 2)
    for end in range(data.index(b"\xff\xda") + 14, len(data) + 1):
        path.write_bytes(data[:end])
        if end >= whole:
            np.testing.assert_array_equal(read_pixels(path), want)
        else:
            with pytest.raises(jdl.DataError, match="damaged"):
                read_pixels(path)


def test_a_jpeg_that_lost_its_middle_is_refused_but_stray_bytes_do_no_harm(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(RGB).resize((300, 200)).save(path)
    data = path.read_bytes()
    path.write_bytes(data.replace(b"\xff\xda", b"\0\0\0\xff\xda"))
    np.testing.assert_array_equal(read_pixels(path), Image.open(io.BytesIO(data)))
    path.write_bytes(data[:1500] + data[-500:])
    for read in (read_pixels, lambda path: check_image(path, False, pytest.fail)):
        with pytest.raises(jdl.DataError, match=r"a\.jpg: the image is damaged"):
            read(path)


TWELVE_BITS = np.random.default_rng(0).integers(0, 4096, (32, 48, 4), np.uint16)


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize(
    ("name", "options"), [("a.png", []), ("a.tif", []), ("a.tif", [cv2.IMWRITE_TIFF_COMPRESSION, 1])]
)
def test_all_16_bits_of_colour_are_read(name, options, channels, tmp_path):
    cv2.imwrite(str(path := tmp_path / name), TWELVE_BITS[..., [2, 1, 0, 3][:channels]], options)
    colour = TWELVE_BITS[..., :3]
    with Image.open(path) as opened:
        for source in (path, opened, opened):
            assert_close(jdl.preprocess(source, SHAPE, stretch_contrast=True), (colour - colour.min()) / np.ptp(colour))
    remarks = []
    assert check_image(path, False, lambda *remark: remarks.append(remark)) == (48, 32) and len(remarks) == 1


@pytest.mark.parametrize("name", ["a.ppm", "a.jp2"])
def test_other_16_bit_colour_is_read_only_if_its_high_bytes_suffice(name, tmp_path):
    options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if name == "a.jp2" else []
    cv2.imwrite(str(path := tmp_path / name), TWELVE_BITS[..., :3], options)
    with pytest.raises(jdl.DataError, match="cannot read all 16 bits"):
        read_pixels(path)
    cv2.imwrite(str(path), TWELVE_BITS[..., 2::-1] * 15, options)
    assert_close(jdl.preprocess(path, SHAPE), TWELVE_BITS[..., :3] * 15 / 65535, 0.005)


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_a_file_of_several_pages_is_refused(name, tmp_path):
    Image.fromarray(RGB).save(tmp_path / name, save_all=True, append_images=[Image.fromarray(255 - RGB)])
    for read in (read_pixels, lambda path: check_image(path, False, pytest.fail)):
        with pytest.raises(jdl.DataError, match=f"{name}: has several pages"):
            read(tmp_path / name)


@pytest.mark.parametrize(("name", "options"), [("a.tif", {}), ("a.mpo", {"quality": 100, "subsampling": 0})])
def test_a_preview_is_no_page(name, options, tmp_path):
    preview = Image.fromarray(RGB).reduce(4)
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    Image.fromarray(RGB).save(tmp_path / name, save_all=True, append_images=[preview], **options)
    assert_close(jdl.preprocess(tmp_path / name, SHAPE), RGB / 255, 0.02)


@pytest.mark.parametrize("name", ["a.png", "b.png"])
def test_16_bit_images_with_a_narrow_range_are_reported_and_can_be_stretched(name, tmp_path):
    predictor = jdl.for_inference(jdl.load("demo"))
    path = FAULTS / "narrow-16-bit" / name
    with pytest.warns(jdl.JdlWarning, match=f"{name}: its 16-bit values span .*--stretch-contrast") as caught:
        assert (len(jdl.detect(predictor, path)), len(caught)) == (0, 1)
    reference = np.asarray(Image.open(path.with_name("reference.png")))
    want = (reference - reference.min()) / np.ptp(reference)
    assert_close(jdl.preprocess(path, (*want.shape, 1), stretch_contrast=True)[..., 0], want, 1e-6)
    found = jdl.detect(predictor, path, stretch_contrast=True)
    wanted = jdl.detect(predictor, reference)
    assert sorted(found.class_id) == sorted(wanted.class_id) and len(found) == 4

    shutil.copy(path, tmp_path / "a.png")
    shutil.copy(FAULTS / "class-lists-differ/a/labels/train/train.txt", tmp_path / "a.txt")
    with pytest.warns(jdl.JdlWarning, match=r"a\.png: its 16-bit values"):
        jdl.data.load(tmp_path)
    assert jdl.evaluate(predictor, tmp_path, stretch_contrast=True).map50 == 1
    batch = next(jdl.data.batches(jdl.data.load(tmp_path, stretch_contrast=True), (*want.shape, 1), 1))
    assert_close(batch.images[0, ..., 0], want, 0.003)
