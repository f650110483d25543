"""What a loop of one's own needs: the model's own pixels, lazy sources, and an augmentation function."""

import dataclasses
import itertools

import numpy as np
import pytest

import jdl
from jdl.data import Augmentation, Dataset, Example
from tests.support import assert_close

CONVENTIONS = [
    {},
    {"letterbox": True},
    {"letterbox": "centred", "pad_value": 114 / 255, "align_corners": False},
    {"letterbox": "top_left", "bgr": True, "std": 1 / 255, "align_corners": False},
    {"cubic": True, "align_corners": False, "mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4)},
    {"stretch_contrast": True},
]


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("size", [(37, 90), (301, 170)])
def test_batches_and_preprocess_give_exactly_what_detect_feeds(convention, size):
    spec = jdl.DetectorSpec(
        input_shape=(32, 48, 3), decode=lambda x, _: (0 * x[:, :1, :4, 0], 0 * x[:, 0, :1]), **convention
    )
    dtype, top = (np.uint16, 900) if spec.stretch_contrast else (np.uint8, 256)
    pixels = np.random.default_rng(0).integers(0, top, (*size, 3), dtype)
    fed = []

    class Watched(jdl.Predictor):
        def __call__(self, x):
            fed.append(x[0])
            return x

    jdl.detect(Watched(lambda x: x, detector_spec=spec), pixels)
    np.testing.assert_array_equal(jdl.preprocess(pixels, spec), fed[0])
    batch = next(jdl.data.batches(Dataset([Example(pixels, [[0, 0, 1, 1]], [0])], ["a"]), spec, 1))
    np.testing.assert_array_equal(batch.images[0], fed[0])
    plain = dataclasses.replace(spec, bgr=False, mean=0.0, std=1.0)
    want = jdl.data.draw_batch(batch._replace(images=jdl.preprocess(pixels, plain)[None]))
    assert_close(np.asarray(jdl.data.draw_batch(batch, None, spec)) / 255, np.asarray(want) / 255, 0.005)


def test_an_option_that_contradicts_the_spec_is_refused():
    with pytest.raises(jdl.JdlError, match="the spec has letterbox=False"):
        jdl.preprocess(np.zeros((4, 6)), jdl.DetectorSpec(input_shape=(4, 6, 3), decode=None), letterbox=True)


class Source:
    """Item n has n objects."""

    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return np.full((8, 12), index % 256, np.uint8), [[0, 0, 1, 1]] * (index % 50), [0] * (index % 50)


def test_a_lazy_source_is_read_only_as_needed_and_no_object_is_lost():
    source = Source(100_000)
    dataset = Dataset(source, ["a"])
    assert "100,000 images" in str(dataset)
    batches = list(itertools.islice(jdl.data.batches(dataset, (8, 12, 1), 2, start=1000), 12))
    assert len(source.read) < 40
    counts = [count for batch in batches for count in (batch.labels >= 0).sum(1)]
    assert set(counts) <= {index % 50 for index in source.read}
    assert max(counts) > 32
    assert len({batch.labels.shape for batch in batches}) <= 3
    part = dataset.subset(range(5, 9000, 2)).subset([3, 0])
    assert (part.is_lazy, [len(each.labels) for each in part.examples]) == (True, [11, 5])


def test_a_bad_item_is_named():
    class Pixels(Source):
        def __getitem__(self, index):
            return {"image": np.zeros((8, 12)), "boxes": [[0, 0, 1, 1 + 7 * (index == 2)]], "labels": [0]}

    with pytest.raises(jdl.DataError, match=r"item 2: .* from 0 to 1"):
        next(jdl.data.batches(Dataset(Pixels(3), ["a"]), (8, 12, 1), 3))


def test_an_augmentation_function_is_seeded_and_may_work_in_place():
    def roll(example, random):
        shift = int(random.integers(1, 20))
        example.image[...] = np.roll(example.image, shift, 1)
        example.boxes[:, ::2] += shift / 32
        return dataclasses.replace(example, masks=np.roll(example.masks, shift, 2))

    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[4:12, :8] = 255
    outline = [[0, 0.25], [0.25, 0.25], [0.25, 0.75], [0, 0.75]]
    dataset = Dataset([Example(pixels, [[0, 0.25, 0.25, 0.75]], [0], masks=[outline])], ["a"])
    first, second = (next(jdl.data.batches(dataset, (64, 128, 3), 6, augmentation=roll)) for _ in range(2))
    np.testing.assert_array_equal(first.images, second.images)
    np.testing.assert_array_equal(first.masks[:, 0], first.images[:, 2::4, 2::4, 0] > 0.5)
    assert_close(first.boxes[:, 0, 0] * 32, first.masks[:, 0, 8].argmax(1))
    assert len(set(first.boxes[:, 0, 0])) > 2
    assert next(jdl.data.batches(dataset, (16, 32, 3), 1, augmentation=Augmentation())).boxes[0, 0, 0] == 0
