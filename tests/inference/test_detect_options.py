"""Several images at once, another size, some classes, NMS across classes, and tiles."""

import dataclasses
import io
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageSequence
from scipy import ndimage

import jdl
from jdl._backend.overlaps import plain_iou
from jdl._base.ahead import ahead
from jdl.inference import CompiledDetector, Search, _scanning, compiled_detector, find
from tests.support import assert_close

IMAGES = [np.asarray(jdl.demo.scene(seed).image) for seed in range(5)]


@pytest.fixture(scope="module")
def predictor():
    return jdl.for_inference(jdl.load("demo"))


def table(found):
    return np.c_[found.class_id, found.confidence, found.xyxy]


def test_several_images_give_what_each_gives_alone(predictor):
    wanted = [table(jdl.detect(predictor, image)) for image in IMAGES]

    def camera():
        frame = np.empty_like(IMAGES[0])
        for image in IMAGES:
            frame[:] = image
            yield frame

    stream = jdl.detect(predictor, camera())
    assert iter(stream) is stream and jdl.detect(predictor, []) == []
    for results in (jdl.detect(predictor, IMAGES), jdl.detect(predictor, np.stack(IMAGES)), stream):
        for found, want in zip(results, wanted, strict=True):
            np.testing.assert_array_equal(table(found), want)


@pytest.mark.parametrize("kind", ["tensor", "file"])
def test_an_iterator_may_reuse_any_buffer_or_a_file(kind, predictor, tmp_path, monkeypatch):
    class Tensor:
        def __array__(self, *_, **__):
            return frame

    def camera():
        for image in IMAGES:
            frame[:] = image
            Image.fromarray(frame).save(tmp_path / "frame.bmp")
            yield Tensor() if kind == "tensor" else tmp_path / "frame.bmp"

    def late(work, items, *_, **__):
        """As the slowest threads would: nothing is read until the camera has finished."""
        return ahead(work, list(items))

    frame = np.empty_like(IMAGES[0])
    monkeypatch.setattr(_scanning, "ahead", late)
    for found, image in zip(jdl.detect(predictor, camera()), IMAGES, strict=True):
        np.testing.assert_array_equal(table(found), table(jdl.detect(predictor, image)))


def test_an_iterator_holds_only_a_few_frames(predictor):
    frame = np.zeros((900, 1200, 3), np.uint8)
    jdl.detect(predictor, frame)
    tracemalloc.start()
    assert sum(1 for _ in jdl.detect(predictor, (frame for _ in range(40)))) == 40
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * frame.nbytes


def test_a_failure_of_the_source_loses_no_image_of_a_batch(predictor):
    batched = compiled_detector(predictor)._replace(batch_size=2)
    results = find(batched, (IMAGES[at] for at in (0, 1, 2, 99)), np.asarray, Search(0.25, None, None, False, None, 0))
    assert all(next(results)[0] is image for image in IMAGES[:3])
    with pytest.raises(IndexError):
        next(results)


def test_batches_keep_the_order_and_one_shape_around_a_bad_image(predictor):
    shapes = []
    alone = compiled_detector(predictor)
    batched = alone._replace(batch_size=2, network=lambda x: shapes.append(x.shape) or alone.network(x))

    def read(at):
        if at == 1:
            raise jdl.DataError("bad")
        return IMAGES[at]

    results = list(find(batched, range(5), read, Search(0.25, 0.45, None, False, None, 0.2)))
    assert shapes == [(2, 192, 256, 3)] * 3 and isinstance(results[1], jdl.DataError)
    for at in (0, 2, 3, 4):
        assert_close(table(results[at][1]), table(jdl.detect(predictor, IMAGES[at])), 1e-4)


def test_a_bad_image_among_several_is_named(predictor, tmp_path):
    with pytest.raises(jdl.DataError, match=r"missing\.jpg"):
        jdl.detect(predictor, [IMAGES[0], tmp_path / "missing.jpg"])


def test_pil_images_that_share_a_file_or_close_it(predictor, tmp_path):
    first, *others = map(Image.fromarray, IMAGES)
    first.save(tmp_path / "pages.tif", save_all=True, append_images=others)
    first.save(tmp_path / "first.png")

    def closing():
        for _ in range(3):
            with Image.open(tmp_path / "first.png") as image:
                yield image

    with Image.open(tmp_path / "pages.tif") as pages, Image.open(tmp_path / "first.png") as unread:
        cases = (ImageSequence.Iterator(pages), IMAGES), (closing(), IMAGES[:1] * 3), ([unread] * 3, IMAGES[:1] * 3)
        for images, arrays in cases:
            for found, want in zip(jdl.detect(predictor, images), jdl.detect(predictor, arrays), strict=True):
                np.testing.assert_array_equal(table(found), table(want))


def test_an_iterators_error_comes_after_the_results_of_its_frames(predictor):
    def camera():
        yield from IMAGES[:3]
        raise OSError("unplugged")

    stream = jdl.detect(predictor, camera())
    for image in IMAGES[:3]:
        np.testing.assert_array_equal(table(next(stream)), table(jdl.detect(predictor, image)))
    with pytest.raises(OSError, match="unplugged"):
        next(stream)


def test_an_open_file_is_not_taken_for_an_iterator_of_images(predictor):
    with pytest.raises(jdl.DataError, match="bytes: not an image"):
        jdl.detect(predictor, io.BytesIO())


def test_size_is_the_models_input_size(predictor):
    model = jdl.load("demo")
    spec = dataclasses.replace(model.detector_spec, input_shape=(224, 320, 3))
    want = table(jdl.detect(jdl.for_inference(model, detector_spec=spec), IMAGES[3]))
    np.testing.assert_array_equal(table(jdl.detect(predictor, IMAGES[3], size=(224, 320))), want)
    assert not np.array_equal(want, table(jdl.detect(predictor, IMAGES[3])))


def test_classes_by_name_and_by_number(predictor):
    everything = table(jdl.detect(predictor, IMAGES[3]))
    for classes, kept in ((["square"], [1]), ([np.int64(2), "circle"], [0, 2]), ("triangle", [2])):
        got = table(jdl.detect(predictor, IMAGES[3], classes=classes))
        assert 0 < len(got) < len(everything)
        np.testing.assert_array_equal(got, everything[np.isin(everything[:, 0], kept)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["sqare"]}, "did you mean 'square'"),
        ({"classes": [3]}, "from 0 to 2, not 3"),
        ({"classes": []}, "classes is empty"),
        ({"score_threshold": {"sqare": 0.5}}, "did you mean 'square'"),
        ({"score_threshold": {0: 50}}, "from 0 to 1, not 50"),
        ({"tile": 4}, "at least 16"),
        ({"tile": 0.5}, "tile"),
        ({"tile": 16, "tile_overlap": 0.9}, "over 10,000"),
        ({"tile_overlap": 1}, "from 0 to 0.9"),
        ({"size": 10**6}, "size"),
    ],
)
def test_bad_options(predictor, options, message):
    with pytest.raises(jdl.JdlError, match=message):
        jdl.detect(predictor, IMAGES[0], **options)


@pytest.mark.parametrize("nms", [True, False])
def test_nms_across_classes_gives_an_object_one_label(nms):
    boxes = jnp.array([[[0.1, 0.1, 0.5, 0.5], [0.1, 0.1, 0.5, 0.55], [0.6, 0.6, 0.9, 0.9]]])
    scores = jnp.array([[[0.9, 0.0], [0.0, 0.8], [0.6, 0.7]]])
    spec = jdl.DetectorSpec(input_shape=(8, 8, 3), decode=lambda y, size: (boxes, scores), nms=nms)
    predictor = jdl.for_inference(lambda x: x, detector_spec=spec)
    assert_close(jdl.detect(predictor, IMAGES[0]).confidence, [0.9, 0.8, 0.7, 0.6])
    assert_close(jdl.detect(predictor, IMAGES[0], class_agnostic=True).confidence, [0.9, 0.7])


def test_each_class_may_have_its_threshold_and_a_given_iou_is_always_applied():
    boxes = jnp.array([[[0.1, 0.1, 0.5, 0.5], [0.1, 0.1, 0.5, 0.55], [0.6, 0.6, 0.9, 0.9]]])
    scores = jnp.array([[[0.9, 0.0, 0.3], [0.8, 0.0, 0.0], [0.6, 0.1, 0.2]]])
    spec = jdl.DetectorSpec(input_shape=(8, 8, 3), decode=lambda y, size: (boxes, scores), nms=False)
    predictor = jdl.for_inference(lambda x: x, detector_spec=spec, names=["a", "b", "c"])
    for options, want in [
        ({}, [0.9, 0.8, 0.6, 0.3]),
        ({"iou_threshold": 0.45}, [0.9, 0.6, 0.3]),
        ({"score_threshold": {"a": 0.7, 1: 0.05}}, [0.9, 0.8, 0.3, 0.1]),
    ]:
        assert_close(jdl.detect(predictor, IMAGES[0], **options).confidence, want)


@pytest.mark.parametrize(("threshold", "decoders_run"), [(0.25, 1), (0, 2)])
def test_only_promising_boxes_are_decoded_unless_more_could_pass(predictor, threshold, decoders_run):
    runs = []
    both = compiled_detector(predictor)
    watched = both._replace(decoders=[lambda y, each=each: runs.append(1) or each(y) for each in both.decoders])
    search = Search(threshold, 0.45, None, False, None, 0.2)
    [(_, got)], [(_, want)] = (
        find(each, IMAGES[3:4], np.asarray, search) for each in (watched, both._replace(decoders=both.decoders[1:]))
    )
    assert len(runs) == decoders_run and len(got) >= 3
    assert_close(table(got), table(want), 1e-6)


def assert_each_once(found, boxes, labels, least_overlap):
    assert len(found) == len(boxes)
    overlaps = plain_iou(np.array(boxes, np.float32)[:, None], found.xyxy[None])
    assert sorted(overlaps.argmax(1)) == list(range(len(boxes))) and overlaps.max(1).min() > least_overlap
    assert found.class_id[overlaps.argmax(1)].tolist() == list(labels)


def test_tiles_find_small_shapes_once_each_also_on_the_seams(predictor):
    """The grid's step shares no factor with the tiles', so the shapes meet the seams in every way."""
    random = np.random.default_rng(0)
    image = Image.new("RGB", (2600, 1900), (120, 125, 130))
    pen = ImageDraw.Draw(image)
    boxes, labels = [], []
    for top in range(20, 1800, 151):
        for left in range(20, 2500, 163):
            x, y, side = left + random.integers(30), top + random.integers(30), random.integers(36, 56)
            boxes.append((x, y, x + side, y + side))
            labels.append(random.integers(2))
            (pen.ellipse, pen.rectangle)[labels[-1]](boxes[-1], ["#d22", "#22d", "#ee3"][random.integers(3)])
    assert len(jdl.detect(predictor, image, score_threshold=0.5)) < len(boxes) / 10
    found = jdl.detect(predictor, image, score_threshold=0.8, tile=(288, 384), tile_overlap=0.25)
    assert_each_once(found, boxes, labels, 0.6)


def blob_detector(least_side):
    """Finds white blobs exactly, as a perfect network would, if they take this many pixels of its input."""

    def run(x):
        spans = ndimage.find_objects(ndimage.label(x[0, ..., 0] > 0.5)[0])
        boxes = np.array([(w.start, h.start, w.stop, h.stop) for h, w in spans], np.float32).reshape(-1, 4)
        is_seen = (boxes[:, 2:] - boxes[:, :2]).min(1) >= least_side
        return boxes[None] / 100, 0.9 * is_seen[None, :, None].astype(np.float32), [-np.inf]

    return CompiledDetector(
        np.asarray, [run], jdl.DetectorSpec(input_shape=(100, 100, 3), decode=None, align_corners=False), None, 1
    )


@pytest.mark.parametrize("side", [12, 19, 35, 70, 260])
def test_an_object_of_any_size_is_found_once_wherever_it_lies(side):
    """Those of 35 and 70 are wider than the overlap and too small for the whole image, so their pieces are joined."""
    detector = blob_detector(least_side=8)
    search = Search(0.5, 0.45, None, False, (100, 100), 0.2)
    for shift in range(0, 80, 13):
        pixels = np.zeros((900, 1000, 3), np.uint8)
        box = (130 + shift, 140 + shift * 2, 130 + shift + side, 140 + shift * 2 + side + 3)
        pixels[box[1] : box[3], box[0] : box[2]] = 255
        [(_, found)] = find(detector, [pixels], np.asarray, search)
        assert_each_once(found, [box], [0], 0.75)
