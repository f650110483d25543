import colorsys
import itertools

import numpy as np
import pytest

import jdl
from jdl.data import Augmentation, Dataset, Example
from jdl.data._colour import shift_hsv
from tests.support import assert_close

EVERYTHING = Augmentation(jitter=0.3, resize=1.5, flip=True, flip_vertical=True, mosaic=True)


def rectangles():
    """Each class fills one channel, so a view's pixels say where its boxes must be."""
    random, examples = np.random.default_rng(0), []
    for height, width in [(60, 90), (100, 50), (400, 700), (64, 64), (33, 77)]:
        pixels, boxes = np.zeros((height, width, 3), np.uint8), []
        for label in range(2):
            x1, y1, x2, y2 = (random.uniform([0, 0, 0.6, 0.6], [0.4, 0.4, 1, 1]) * ((width, height) * 2)).astype(int)
            pixels[y1:y2, x1:x2, label] = 255
            boxes.append(np.divide([x1, y1, x2, y2], (width, height) * 2))
        pixels[..., 2] = 255
        examples.append(Example(pixels, boxes, [0, 1]))
    return Dataset(examples, ["red", "green"])


def first(count, size, **options):
    stream = jdl.data.batches(rectangles(), (48, 64, 3), size, **{"augmentation": EVERYTHING} | options)
    return [np.concatenate(parts) for parts in zip(*itertools.islice(stream, count), strict=True)]


@pytest.mark.parametrize("letterbox", [False, True])
def test_boxes_follow_the_pixels(letterbox):
    images, boxes, labels = first(1, 60, letterbox=letterbox)
    assert (labels >= 0).sum(1).max() > 4
    y, x = np.indices((48, 64)) + 0.5
    for image, corners, classes in zip(images, boxes * (64, 48, 64, 48), labels, strict=True):
        for label in range(2):
            depths = [np.minimum.reduce([x - a, y - b, c - x, d - y]) for a, b, c, d in corners[classes == label]]
            depth, lit = np.max([np.full_like(x, -9), *depths], 0), image[..., label] > 0.9
            assert lit[depth > 1.5].all()
            stray = lit & (depth < -1)  # only a sliver under a pixel wide may have no box
            assert not (stray[1:, 1:] & stray[:-1, 1:] & stray[1:, :-1] & stray[:-1, :-1]).any()


@pytest.mark.parametrize("letterbox", [False, True])
def test_without_augmentation_a_view_is_what_detect_would_see(letterbox):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 160, 3), np.uint8)
    dataset = Dataset([Example(pixels, [[0.25, 0, 0.5, 1]], [0])], ["a"])
    batch = next(jdl.data.batches(dataset, (48, 64, 3), 1, letterbox=letterbox))
    assert_close(batch.images[0], jdl.preprocess(pixels, (48, 64, 3), letterbox=letterbox, align_corners=False), 0.004)
    assert_close(batch.boxes[0], [[0.25, 1 / 3, 0.5, 2 / 3] if letterbox else [0.25, 0, 0.5, 1]])


def test_the_stream_depends_on_the_seed_alone():
    whole = first(1, 12)
    halves = [first(1, 12, shard=(index, 2)) for index in range(2)]
    for index, part in enumerate(whole):
        np.testing.assert_array_equal(first(3, 4)[index], part)
        np.testing.assert_array_equal(first(2, 4, start=1)[index], part[4:])
        np.testing.assert_array_equal(np.concatenate([half[index] for half in halves]), part)
    assert not np.array_equal(first(1, 12, seed=1)[0], whole[0])


def test_each_pass_shows_every_image_once_and_mixup_keeps_both_images_boxes():
    dataset = Dataset([Example(np.full((4, 6), 50 * i, np.uint16), [[0, 0, 1, 1]], [i]) for i in range(5)], "abcde")
    labels = next(jdl.data.batches(dataset, (4, 6, 1), 10)).labels.reshape(2, 5)
    assert np.sort(labels).tolist() == [[0, 1, 2, 3, 4]] * 2 != labels.tolist()
    dataset = Dataset([Example(np.full((4, 6), 50 * i, np.uint8), [[0, 0, 1, 1]], [i]) for i in range(5)], "abcde")
    batch = next(jdl.data.batches(dataset, (4, 6, 3), 20, augmentation=Augmentation(mixup=True)))
    assert set((batch.labels >= 0).sum(1)) == {1, 2}
    assert_close(batch.images.mean((1, 2, 3)), np.ma.masked_less(batch.labels, 0).mean(1) * 50 / 255)


@pytest.mark.parametrize(("turn", "saturation", "exposure"), [(0.1, 1.5, 0.7), (-0.45, 0.6, 1.4), (0, 1, 1.3)])
def test_hsv_against_colorsys(turn, saturation, exposure):
    colours = np.r_[np.random.default_rng(0).random((200, 3)), list(itertools.product([0, 0.5, 1], repeat=3))]
    want = [
        colorsys.hsv_to_rgb((h + turn) % 1, min(s * saturation, 1), min(v * exposure, 1))
        for h, s, v in itertools.starmap(colorsys.rgb_to_hsv, colours)
    ]
    assert_close(shift_hsv(colours.T[:, None].astype(np.float32), turn, saturation, exposure)[:, 0].T, want)


def test_anchors_find_the_clusters():
    centres = np.array([[8, 12], [40, 10], [20, 60], [100, 90]])
    sizes = np.repeat(centres, [20, 400, 50, 20], 0) * np.random.default_rng(0).uniform(0.95, 1.05, (490, 2))
    assert_close(jdl.data.fit_anchors(sizes, 4), centres, 0.02)
    assert_close(jdl.data.fit_anchors([[3, 4]], 2), [[3, 4], [3, 4]])
