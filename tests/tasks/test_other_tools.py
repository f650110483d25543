"""Labels, sources and detections as other tools give them, and slanted objects that cross tiles."""

import json

import numpy as np
import pytest
from PIL import Image

import jdl
from jdl._backend.rotated import bounds_of
from jdl._tasks import ALL, Instances
from jdl.data import Dataset, Example, objects_of
from jdl.inference import instances_of
from jdl.inference._tiles import with_tiles

BLANK = np.zeros((50, 100), np.uint8)
BOX = [[0.2, 0.2, 0.8, 0.8]]
PIXELS = [[20, 10, 80, 40]]


def coco(folder, *annotations):
    Image.new("RGB", (8, 6)).save(folder / "a.png")
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 8, "height": 6}],
        "categories": [{"id": 1, "name": "leaf"}],
        "annotations": [{"image_id": 1, "category_id": 1} | each for each in annotations],
    }
    (folder / "instances_default.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_a_mask_from_cvat_is_an_object_and_not_a_crowd(tmp_path, task):
    mask = {"iscrowd": 1, "segmentation": {"size": [6, 8], "counts": [6, 12, 30]}}
    kinds = [{"attributes": {"occluded": False}}, {"attributes": {"occluded": False, "is_crowd": True}}, {}]
    coco(tmp_path, *(mask | kind | {"bbox": [1, 0, 2 + at, 6]} for at, kind in enumerate(kinds)))
    with pytest.warns(jdl.JdlWarning, match="instances_default.json: CVAT marks every mask as a crowd"):
        [example] = jdl.data.load(tmp_path, task=task).examples
    assert (example.boxes.tolist(), example.is_crowd.tolist()) == ([[1 / 8, 0, 3 / 8, 1]], [True, True])


def test_run_lengths_of_a_huge_size_are_read_at_the_size_of_the_image(tmp_path):
    runs = [39_000 * 6_500, *[13_000, 26_000] * 13_000]  # the top third of two columns of the image
    runs[-1] += 39_000 * 52_000 - sum(runs)
    coco(tmp_path, {"bbox": [1, 0, 2, 2], "segmentation": {"size": [39_000, 52_000], "counts": runs}})
    [mask] = objects_of(jdl.data.load(tmp_path, task="segment").examples[0], ALL["segment"], (6, 8)).shapes
    assert (mask.left, mask.top, mask.pixels.tolist()) == (1, 0, [[True, True]] * 2)


def test_a_point_with_no_visibility_is_unlabelled_at_minus_one():
    dataset = Dataset([Example(BLANK, BOX, [0], keypoints=[[[0.5, 0.5], [-1, -1], [-1 / 100, -1 / 50]]])], ["cat"])
    found = jdl.Detections(PIXELS, [0.9], [0], keypoints=[[[50, 25], [30, 20], [70, 30]]])
    assert jdl.score([found], dataset).map50 == 1


@pytest.mark.parametrize("place", [[1.001, 0.5], [-0.02, 0.5], [0.5, 1.1]])
def test_a_point_with_no_visibility_is_scored_beyond_an_edge(place):
    dataset = Dataset([Example(BLANK, BOX, [0], keypoints=[[place]])], ["cat"])
    found = jdl.Detections(PIXELS, [0.9], [0], keypoints=np.multiply([[place]], [100, 50]))
    assert jdl.score([found], dataset).map50 == 1


def test_masks_of_another_size_than_their_image_are_refused():
    found = jdl.Detections(PIXELS, [0.9], [0], mask=np.ones((1, 16, 32), bool))
    with pytest.raises(jdl.DataError, match=r"image 0 is 100x50, but its masks are 32x16"):
        jdl.score([found], Dataset([Example(BLANK, BOX, [0])], ["cat"]))


def test_classes_may_be_floats_and_names_a_mapping():
    found = jdl.Detections(PIXELS, [0.9], [1.0], {1: "cat", 0: "dog"})
    assert found.to_dicts()[0]["name"] == "cat"
    assert jdl.score([found], Dataset([Example(BLANK, BOX, [0])], ["cat", "dog"])).ap50 == (1, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"xyxy": np.ones((1, 6))}, r"xyxy must be \[D, 4\], not \[1, 6\]"),
        ({"confidence": [[0.9]]}, r"confidence must be \[D\]"),
        ({"keypoints": np.ones((1, 51))}, "keypoints must be"),
        ({"xywhr": np.ones((1, 4, 2))}, "xywhr must be"),
        ({"confidence": [0], "class_id": [0.9]}, "whole numbers"),
    ],
)
def test_detections_refuse_arrays_in_another_layout(change, message):
    with pytest.raises(jdl.JdlError, match=message):
        jdl.Detections(**{"xyxy": PIXELS, "confidence": [0.9], "class_id": [0]} | change)


@pytest.mark.parametrize("seen_whole", [0, 1, 2])
def test_slanted_neighbours_that_cross_a_seam_stay_apart(seen_whole):
    xywhr = np.float32([[90, 44, 110, 6, 0.6], [90, 56, 110, 6, 0.6]])
    ships = Instances(ALL["obb"], bounds_of(xywhr), np.zeros(2, int), np.float32([0.9, 0.8]), xywhr)
    pieces = [ships.task.in_view(ships.transform(offset=(-left, 0)), (100, 100)) for left in (0, 80)]
    found = with_tiles(np.zeros((100, 180, 3)), ships.take(slice(seen_whole)), lambda _: pieces, (100, 100), 0.2)
    np.testing.assert_allclose(found.shapes, xywhr, atol=0.01)
    np.testing.assert_allclose(found.boxes, ships.boxes, atol=0.01)


def test_the_pieces_of_a_slanted_mask_are_joined():
    rows, columns = np.mgrid[:100, :180]
    mask = (np.abs(rows - columns / 2 - 5) < 4) & (np.abs(columns - 90) < 70)

    def seen(left):
        part = mask[:, left : left + 100]
        y, x = np.nonzero(part)
        return instances_of(jdl.Detections([[x.min(), y.min(), x.max() + 1, y.max() + 1]], [0.9], [0], mask=[part]))

    found = with_tiles(mask, seen(0).take(slice(0)), lambda _: [seen(0), seen(80)], (100, 100), 0.2)
    [whole] = found.shapes
    assert whole.pixels.sum() == mask[whole.window][whole.pixels].sum() == mask.sum()


def test_evaluate_reads_each_item_of_a_lazy_source_once():
    asked = []

    class Source:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            asked.append(index)
            return BLANK, BOX, [0]

    def decode(x, _):
        return np.float32([BOX]), np.float32([[[0.9]]])

    spec = jdl.DetectorSpec(input_shape=(8, 8, 3), decode=decode)
    predictor = jdl.for_inference(lambda x: x, detector_spec=spec)
    assert jdl.evaluate(predictor, Dataset(Source(), ["cat"], task="detect")).map50 == 1
    assert sorted(asked) == [0, 1, 2]
