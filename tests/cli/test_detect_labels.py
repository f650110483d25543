"""Subfolders, and boxes that are saved for other tools to read."""

import json
from unittest import mock

import faster_coco_eval
import numpy as np
import pytest
from PIL import Image

import jdl
from jdl._backend.overlaps import plain_iou
from jdl._base.files import writing_folder
from tests.cli.running import run

NAMES = ["a/1.png", "a/b/1.png", "2.png", "2.jpg"]
SCENES = dict(zip(NAMES, map(jdl.demo.scene, [3, 4, 5, 6]), strict=True))


@pytest.fixture
def folder(tmp_path):
    for name, scene in SCENES.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        jdl.draw(scene.image, jdl.Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))).save(
            tmp_path / "in" / name
        )
    return tmp_path / "in"


def images_of(result):
    return [json.loads(line)["image"] for line in result.stdout.splitlines()]


def test_subfolders_are_searched_on_request_and_mirrored_in_the_copies(folder):
    flat = run("detect", "demo", folder, "--json")
    assert len(images_of(flat)) == 2 and "--recursive searches folders" in flat.stderr
    (folder / "a" / "circle").symlink_to(folder)
    for _ in range(2):  # The second run must not take the first one's copies for input.
        result = run("detect", "demo", folder, "--json", "--recursive", "--out", folder / "drawn")
        assert sorted(images_of(result)) == sorted(str(folder / name) for name in NAMES)
        assert "passed over" in result.stderr and "a/circle" in result.stderr
    assert all((folder / "drawn" / name).is_file() for name in NAMES)


def test_yolo_labels_read_back_as_a_data_set(folder, tmp_path):
    arguments = ["detect", "demo", folder, "--recursive", "--threshold", 0.5, "--save-yolo", tmp_path / "labelled"]
    assert run(*arguments).exit_code == 0
    dataset = jdl.data.load(tmp_path / "labelled")
    assert tuple(dataset.names) == jdl.demo.NAMES
    originals = {(folder / name).read_bytes(): scene for name, scene in SCENES.items()}
    assert len(dataset) == 4
    for example in dataset.examples:
        scene = originals[example.image.read_bytes()]
        overlaps = plain_iou(scene.boxes[:, None], example.boxes[None])
        assert len(example.labels) == len(scene.labels) and overlaps.max(1).min() > 0.7
        assert example.labels[overlaps.argmax(1)].tolist() == scene.labels.tolist()
    again = run(*arguments)
    assert again.exit_code == 2 and "is there already" in again.stderr


def annotations(names):
    images = [{"id": 70 + at, "file_name": name, "height": 1, "width": 1} for at, name in enumerate(NAMES)]
    objects = []
    for image, scene in zip(images, SCENES.values(), strict=True):
        corners = scene.boxes * np.tile(np.shape(scene.image)[1::-1], 2)
        for (x1, y1, x2, y2), label in zip(corners.tolist(), scene.labels.tolist(), strict=True):
            place = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            objects.append({"id": len(objects) + 1, "image_id": image["id"], "category_id": 30 - label, **place})
    categories = [{"id": 30 - at, "name": name} for at, name in enumerate(names)]
    return json.dumps({"images": images, "annotations": objects, "categories": categories})


def test_coco_results_take_the_annotations_ids_and_score_there(folder, tmp_path):
    (truth := tmp_path / "truth.json").write_text(annotations(jdl.demo.NAMES))
    result = run("detect", "demo", folder, "--recursive", "--save-coco", tmp_path / "found.json", "--coco-ids", truth)
    assert result.exit_code == 0
    wanted = faster_coco_eval.COCO(str(truth))
    scorer = faster_coco_eval.COCOeval_faster(wanted, wanted.loadRes(str(tmp_path / "found.json")), "bbox")
    scorer.run()
    assert scorer.stats[1] > 0.99


def test_coco_results_say_what_they_could_not_match(folder, tmp_path):
    (truth := tmp_path / "truth.json").write_text(annotations(["circle", "square"]))
    save = ["--save-coco", tmp_path / "found.json"]
    (folder / "new.png").write_bytes((folder / "2.png").read_bytes())
    for arguments, message in [
        ([folder, *save], "several images would have the id 2"),
        ([folder, *save, "--coco-ids", truth], "new.png exactly once"),
        ([folder / "2.png", *save, "--coco-ids", truth], "has no category for the model's triangle"),
        ([folder / "c/1.png", *save, "--coco-ids", truth], "c/1.png exactly once; it has a/1.png, a/b/1.png"),
        ([folder / "2.png", folder / "c/2.png", *save, "--coco-ids", truth], "would both have the id 72"),
        ([folder, "--coco-ids", truth], "is for the results of --save-coco"),
        ([folder / "2.png", "--save-coco", truth], "is there already"),
    ]:
        result = run("detect", "demo", *arguments)
        assert result.exit_code == 2 and message in result.stderr and not save[1].exists()
    assert run("detect", "demo", folder / "a/1.png", *save, "--coco-ids", truth, "--class", "square").exit_code == 0
    assert [(row["image_id"], row["category_id"]) for row in json.loads(save[1].read_text())] == [(70, 29)]


def test_darknets_spellings_take_cocos_ids(folder, tmp_path):
    (truth := tmp_path / "truth.json").write_text(annotations(["tv", "couch", "airplane"]))
    (names := tmp_path / "coco.names").write_text("aeroplane\nsofa\ntvmonitor")
    run("detect", "demo", folder / "a/1.png", "--names", names, "--save-coco", tmp_path / "a.json", "--coco-ids", truth)
    assert sorted(row["category_id"] for row in json.loads((tmp_path / "a.json").read_text())) == [29, 30, 30]


def test_a_name_takes_one_line_and_an_image_that_fails_costs_only_its_own_labels(folder, tmp_path):
    jdl.save(jdl.load("demo", names=["cir\ncle", "square", "triangle"]), model := tmp_path / "m.safetensors")
    Image.new("L", (900, 900)).save(huge := folder / "huge.png")
    tiles = ["--tile", "512x384", "--save-yolo", tmp_path / "set"]
    with mock.patch("jdl.inference._tiles.MAX_TILES", 2):
        result = run("detect", model, huge, folder / "a/1.png", *tiles)
    assert result.exit_code == 2 and f"{huge}: an image of 900x900 takes over 2" in result.stderr
    dataset = jdl.data.load(tmp_path / "set")
    assert dataset.names == ("cir cle", "square", "triangle") and sorted(dataset.examples[0].labels) == [1, 2, 2]


def test_thresholds_for_some_classes(folder):
    def found(*thresholds):
        result = run("detect", "demo", folder / "a/1.png", "--json", *(f"--threshold={each}" for each in thresholds))
        return sorted(row["name"] for row in json.loads(result.stdout)["detections"])

    assert (found("triangle=1"), found("2=0.5", 1)) == (["square"], ["triangle"] * 2)


def test_without_annotations_an_image_has_the_number_in_its_name(folder, tmp_path):
    result = run("detect", "demo", folder / "a/1.png", "--save-coco", tmp_path / "found.json", "--class", "square")
    assert "--coco-ids" in result.stderr
    assert [(row["image_id"], row["category_id"]) for row in json.loads((tmp_path / "found.json").read_text())] == [
        (1, 1)
    ]


def test_the_options_reach_the_library(folder):
    flags = ["--size", "320x224", "--tile", "300x200", "--tile-overlap", 0.3, "--class", 2, "--class-agnostic"]
    [line] = run("detect", "demo", folder / "a/1.png", "--json", *flags).stdout.splitlines()
    options = {"size": (224, 320), "tile": (200, 300), "tile_overlap": 0.3, "classes": [2], "class_agnostic": True}
    want = jdl.detect(jdl.for_inference(jdl.load("demo")), folder / "a/1.png", **options)
    assert len(want) > 0
    np.testing.assert_allclose([row["box"] for row in json.loads(line)["detections"]], want.xyxy, 1e-5)


def test_a_size_that_the_model_cannot_take_is_one_line(folder):
    result = run("detect", "demo", folder / "2.png", "--size", 100)
    assert result.exit_code == 2 and result.stderr.splitlines()[-1].endswith("try 96x96 or 112x112")


def test_a_closed_pipe_is_not_blamed_on_the_labels(tmp_path):
    with pytest.raises(BrokenPipeError), writing_folder(tmp_path / "labelled"):
        raise BrokenPipeError
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("flag", "inside"), [("--out", ""), ("--out", "drawn"), ("--save-coco", "found.json")])
def test_another_output_in_the_data_sets_folder_is_refused_before_any_work(folder, tmp_path, flag, inside):
    result = run("detect", "demo", folder / "2.png", "--save-yolo", tmp_path / "set", flag, tmp_path / "set" / inside)
    assert result.exit_code == 2 and "holds only the data set" in result.stderr
    assert not result.stdout and not (tmp_path / "set").exists()
