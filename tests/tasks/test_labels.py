"""Label files of masks, keypoints and rotated boxes, and their way into batches."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

import jdl
from jdl._tasks import Instances, task_named
from jdl._tasks.bitmaps import Bitmap, Outlines, RunLengths, outline_of
from jdl.data import Augmentation, Dataset, Example, Skeleton
from tests.support import DATA, assert_close

COCO_MASKS = json.loads((DATA / "tasks/coco-masks.json").read_text())
EVERYTHING = {"jitter": 0.3, "resize": 1.5, "flip": True, "flip_vertical": True, "mosaic": True}


def whole(bitmap, size):
    pixels = np.zeros(size, bool)
    pixels[bitmap.window] = bitmap.pixels
    return pixels


@pytest.mark.parametrize("case", COCO_MASKS, ids=lambda case: case["name"])
def test_run_lengths_are_those_of_pycocotools(case):
    pixels = RunLengths.parsed(case["string"], case["size"]).pixels(tuple(case["size"]))
    assert pixels.sum() == case["area"]
    for bitmap in (Bitmap(pixels), Bitmap(pixels).trimmed()):
        runs = RunLengths.of(bitmap, pixels.shape)
        assert (runs.counts.tolist(), runs.text()) == (case["runs"], case["string"])


def test_an_outline_sets_the_pixels_whose_centres_are_inside():
    polygon = np.random.default_rng(0).uniform(-8, 50, (9, 2)).astype(np.float32)
    want = [[cv2.pointPolygonTest(polygon, (x + 0.5, y + 0.5), False) > 0 for x in range(44)] for y in range(30)]
    np.testing.assert_array_equal(whole(Outlines([polygon]).rendered((30, 44)), (30, 44)), want)


def test_a_traced_outline_keeps_holes_and_separate_parts():
    pixels = np.random.default_rng(0).random((14, 19)) > 0.45
    again = Outlines([outline_of(Bitmap(pixels, 3, 2))]).rendered((20, 30))
    np.testing.assert_array_equal(whole(again, (20, 30)), whole(Bitmap(pixels, 3, 2), (20, 30)))


def folder(path, files):
    (path / "images").mkdir()
    Image.new("RGB", (80, 40)).save(path / "images/a.png")
    for name, text in files.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(text if isinstance(text, str) else json.dumps(text))
    return path


def coco(category=None, **annotation):
    return {
        "annotations.json": {
            "images": [{"id": 1, "file_name": "a.png", "width": 80, "height": 40}],
            "categories": [{"id": 1, "name": "pen", **(category or {})}],
            "annotations": [{"image_id": 1, "category_id": 1, "bbox": [16, 8, 32, 16], **annotation}],
        }
    }


def first_batch(path, task):
    return next(jdl.data.batches(jdl.data.load(path, task=task), (40, 80, 3), 1))


RECTANGLE = np.zeros((40, 80), bool)
RECTANGLE[8:24, 16:48] = True
RUNS = RunLengths.of(Bitmap(RECTANGLE), (40, 80))
CORNERS = {"labels/a.txt": "0 .2 .2 .6 .2 .6 .6 .2 .6"}
DOTA = {"labelTxt/a.txt": "imagesource:GoogleEarth\ngsd:0.1\n16 8 48 8 48 24 16 24 pen 0\n0 0 9 0 9 9 0 9 pen 1"}
POSE_YAML = "train: images\nnames: [pen]\nkpt_shape: [2, 3]\nflip_idx: [1, 0]"


@pytest.mark.parametrize(
    "files",
    [
        CORNERS,
        DOTA,
        coco(segmentation=[[16, 8, 30, 8, 30, 24, 16, 24], [24, 8, 48, 8, 48, 24, 24, 24]]),
        coco(segmentation={"size": [40, 80], "counts": RUNS.text()}),
        coco(segmentation={"size": [40, 80], "counts": RUNS.counts.tolist()}),
    ],
)
def test_every_format_gives_the_same_mask(files, tmp_path):
    batch = first_batch(folder(tmp_path, files), "segment")
    np.testing.assert_array_equal(batch.masks, RECTANGLE[None, None, ::4, ::4])
    assert_close(batch.boxes, [[[0.2, 0.2, 0.6, 0.6]]])
    assert_close(first_batch(tmp_path, "detect").boxes, batch.boxes)


@pytest.mark.parametrize(
    ("files", "angle"),
    [(CORNERS, 0), (DOTA, 0), (coco(segmentation=[[16, 8, 48, 8, 48, 24, 16, 24]]), 0),
     (coco(attributes={"rotation": 20}), np.radians(20))],
)  # fmt: skip
def test_every_format_gives_the_same_rotated_box(files, angle, tmp_path):
    assert_close(first_batch(folder(tmp_path, files), "obb").xywhr, [[[32, 16, 32, 16, angle]]])


@pytest.mark.parametrize(
    "files",
    [
        {"labels/a.txt": "0 .4 .4 .4 .4 .25 .5 2 0 0 0", "data.yaml": POSE_YAML},
        coco({"keypoints": ["left_end", "right_end"]}, keypoints=[20, 20, 2, 0, 0, 0]),
    ],
)
def test_every_format_gives_the_same_keypoints(files, tmp_path):
    assert_close(first_batch(folder(tmp_path, files), "pose").keypoints, [[[[0.25, 0.5, 2], [0, 0, 0]]]])
    assert jdl.data.load(tmp_path, task="pose").skeleton == (2, True, (1, 0), (0.5, 0.5))


@pytest.mark.parametrize(
    ("task", "files", "message"),
    [
        ("segment", {"labels/a.txt": "0 .5 .5 .2 .2"}, r"a\.txt, line 1: is a plain box.*--task detect"),
        ("segment", {"labels/a.txt": "0 .4 .4 .4 .4 .25 .5 2 .3 .3 2"}, "is a box with keypoints"),
        ("segment", {"labels/a.txt": "0 16 8 48 8 48 24"}, "look like pixels"),
        ("segment", coco(), r"annotations\[0\]: has no segmentation"),
        ("segment", coco(segmentation={"size": [80, 40], "counts": [3200]}), "not its image's"),
        ("segment", coco(segmentation={"size": [40, 80], "counts": [5, 5]}), "do not add up"),
        ("obb", {"labels/a.txt": "0 .5 .5 .2 .2 0.3"}, "a rotated box needs"),
        ("obb", {"labels/a.txt": "0 .1 .1 .2 .2 .3 .3 .4 .4"}, "lie on one line"),
        ("obb", {"labelTxt/a.txt": "16 8 48 8 48 24 16 pen 0"}, "line 1: expected `x1 y1"),
        ("obb", coco(), "four corners, or a rotation"),
        ("pose", CORNERS, "kpt_shape"),
        ("pose", CORNERS | {"data.yaml": POSE_YAML}, "2 keypoints of 3 numbers"),
        ("pose", {"labels/a.txt": "0 .4 .4 .4 .4 .25 .5 .9 0 0 0", "data.yaml": POSE_YAML}, "visibility must be"),
        ("pose", CORNERS | {"data.yaml": POSE_YAML.replace("[1, 0]", "[1, 1]")}, "line 4: the flip order"),
        ("pose", coco(), "none of its categories has keypoints"),
    ],
)
def test_labels_of_another_task_are_refused(task, files, message, tmp_path):
    with pytest.raises(jdl.DataError, match=message):
        jdl.data.load(folder(tmp_path, files), task=task)


def bar(**shapes):
    """A slanted red bar, with a green dot at one end and a blue one at the other."""
    pixels = np.zeros((120, 200, 3), np.uint8)
    corners = cv2.boxPoints(((100, 60), (120, 36), 30))
    cv2.fillPoly(pixels, [np.int32(16 * (corners - 0.5))], (255, 0, 0), shift=4)
    ends = np.array([[60, 37], [140, 83]])
    for channel, (x, y) in enumerate(ends, 1):
        pixels[y - 4 : y + 4, x - 4 : x + 4, channel] = 255
    known = {"masks": corners / (200, 120), "corners": corners / (200, 120), "keypoints": ends / (200, 120)}
    box = np.r_[corners.min(0), corners.max(0)] / ((200, 120) * 2)
    return Example(pixels, [box], [0], **{name: [known[name]] for name in shapes})


def views(example, skeleton=None, **changes):
    dataset = Dataset([example], ["bar"], skeleton=skeleton)
    batch = next(jdl.data.batches(dataset, (128, 96, 3), 40, augmentation=Augmentation(**EVERYTHING | changes)))
    return [
        (pixels, boxes[labels >= 0], shapes[labels >= 0]) for pixels, boxes, labels, shapes in zip(*batch, strict=True)
    ]


def test_masks_and_their_boxes_follow_the_pixels():
    for pixels, _, masks in views(bar(masks=True)):
        shares = pixels[..., 0].reshape(32, 4, 24, 4).mean((1, 3))
        assert masks.any(0)[shares > 0.8].all()
        assert not masks.any(0)[shares < 0.2].any()
    for pixels, [box], _ in views(bar(masks=True), mosaic=False, resize=2.5):
        y, x = np.nonzero(pixels[..., 0] > 0.5)
        np.testing.assert_allclose(box * (96, 128, 96, 128), [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=4)


def test_a_stretched_rotated_box_is_fitted_again_and_a_cut_one_keeps_its_angle():
    uncut = 0
    for pixels, _, [box] in views(bar(corners=True), mosaic=False, resize=2):
        points = np.argwhere(pixels[..., 0] > 0.5)[:, ::-1].astype(np.float32) + 0.5
        along, across = (points - box[:2]).dot([[np.cos(box[4]), -np.sin(box[4])], [np.sin(box[4]), np.cos(box[4])]]).T
        assert ([abs(along).max(), abs(across).max()] < box[2:4] / 2 + 2).all()  # a pixel of the source
        if points.min() > 1 and (points < (95, 127)).all():
            uncut += 1
            assert box[2] * box[3] == pytest.approx(np.prod(np.add(cv2.minAreaRect(points)[1], 0.5)), rel=0.1)
    assert 5 < uncut < 35
    cut = task_named("obb").in_view(Instances(None, None, [0], None, np.array([[0, 0, 40, 6, np.pi / 4]])), (50, 60))
    assert_close(cut.shapes, [[50**0.5, 50**0.5, 20, 6, np.pi / 4]])


def test_a_mirror_swaps_keypoints_and_one_out_of_view_is_unlabelled():
    swaps, hidden = set(), 0
    for pixels, _, [points] in views(bar(keypoints=True), Skeleton(2, flip=(1, 0)), mosaic=False, resize=2.5):
        # Unmirrored, the green end is up and to the left of the blue one, or a half turn from that.
        is_mirrored = np.prod(points[1, :2] - points[0, :2]) < 0
        swaps.add(is_mirrored)
        for channel, (x, y, visibility) in zip((2, 1) if is_mirrored else (1, 2), points, strict=True):
            assert (visibility > 0) == (0 <= x <= 1 and 0 <= y <= 1)
            hidden += visibility == 0
            assert not visibility or pixels[min(int(y * 128), 127), min(int(x * 96), 95), channel] > 0.5
    assert swaps == {False, True}
    assert hidden
    with pytest.raises(jdl.DataError, match="flip_idx"):
        views(bar(keypoints=True))


@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_the_demos_scenes_come_back_from_their_files(task, tmp_path):
    jdl.demo.write_scenes(tmp_path / "scenes", 1, task=task)
    read, made = jdl.data.load(tmp_path / "scenes", task=task), Dataset([jdl.demo.scene(0, task)], jdl.demo.NAMES)
    got, want = (next(jdl.data.batches(each, (96, 128, 3), 1)) for each in (read, made))
    if task == "obb":  # A square has four angles.
        assert_close(jdl.ops.rotated_box_iou(got.xywhr, want.xywhr), np.ones((1, 5)), 1e-3)
    else:
        assert_close(got[3].astype(float), want[3].astype(float), 1e-3)
    assert jdl.data.draw_batch(got).size == (256, 192)
