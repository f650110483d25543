"""The rule for the paths in a data set's files."""

import json
import shutil

import pytest

import jdl
from tests.data_sets.test_formats import image, write
from tests.support import FAULTS


def labelled(*paths):
    for path in paths:
        image(path)
        write(path.with_suffix(".txt"), "0 .5 .5 .5 .5")


def images(path, split=None):
    return [each.image.resolve() for each in jdl.data.load(path, split).examples]


@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": "train: ../train/images\nnames: [nut, bolt]"},
        {"data.yaml": "path: ../datasets/gone\ntrain: train/images\nnames: [nut, bolt]"},
        {"data.yaml": "train: /content/new-1/train/images\nnames: [nut, bolt]"},
        {"train.txt": "../train/images/new_project.jpg"},
        {"train.txt": "a/train/images/new_project.jpg"},
        {"x.data": "train = data/list.txt", "list.txt": "data\\train\\images\\new_project.jpg"},
    ],
    ids=range(6),
)
def test_the_data_sets_own_folder_comes_before_any_other(files, tmp_path, monkeypatch):
    top = shutil.copytree(FAULTS / "other-data-set/a", tmp_path / "a")
    own = top / "datasets/new"
    shutil.copy(top / "train/images/old_project.jpg", top / "train/images/new_project.jpg")
    for name, text in files.items():
        write(own / name, text)
    monkeypatch.chdir(top)
    assert images(own / next(iter(files))) == [own / "train/images/new_project.jpg"]
    shutil.rmtree(own / "train")
    with pytest.raises(jdl.DataError, match="cannot find"):
        images(own / next(iter(files)))


@pytest.mark.parametrize(
    "text",
    [
        None,
        "val: holdout/images",
        "train: images\nval: ../images",
        "train: images\nval: /mnt/holdout/images",
        "train: /old/images\nval: /old/holdout/images",
        "train: train/images\nval: valid/images",
        "path: /old\ntrain: images\nval: holdout/images",
    ],
)
def test_a_missing_folder_never_becomes_another(text, tmp_path):
    root = shutil.copytree(FAULTS / "missing-val-becomes-train/a", tmp_path / "a")
    if text:
        write(root / "data.yaml", f"{text}\nnames: [nut]")
    with pytest.raises(jdl.DataError, match=r"data.yaml, line \d: cannot find '.*images'"):
        jdl.data.load(root, "val")


@pytest.mark.parametrize("val", ["holdout/images/1.jpg", "images/val/1.jpg", "images/2.jpg\nholdout/images/1.jpg"])
def test_a_missing_image_never_becomes_another(val, tmp_path):
    labelled(tmp_path / "images/1.jpg", tmp_path / "images/2.jpg", tmp_path / "1.jpg")
    write(tmp_path / "train.txt", "images/1.jpg")
    write(tmp_path / "val.txt", val)
    with pytest.raises(jdl.DataError, match=r"val.txt, line \d: cannot find the image '.*1.jpg'"):
        jdl.data.load(tmp_path, "val")


def test_darknets_paths_start_beside_cfg_and_data(tmp_path):
    labelled(tmp_path / "photos/1.jpg")
    write(tmp_path / "cfg/x.data", "train = data/train.txt\nnames = data/x.names")
    write(tmp_path / "data/train.txt", "photos/1.jpg")
    write(tmp_path / "data/x.names", "nut")
    assert images(tmp_path / "cfg/x.data") == images(tmp_path / "data/train.txt") == [tmp_path / "photos/1.jpg"]


def test_a_list_may_start_at_the_folder_of_its_data_yaml(tmp_path):
    labelled(tmp_path / "images/1.jpg")
    write(tmp_path / "lists/a.txt", "./images/1.jpg")
    write(tmp_path / "data.yaml", "train: lists/a.txt\nnames: [nut]")
    assert images(tmp_path) == [tmp_path / "images/1.jpg"]


def test_any_other_place_comes_with_a_warning(tmp_path, monkeypatch):
    labelled(tmp_path / "images/1.jpg")
    write(tmp_path / "lists/train.txt", "images/1.jpg")
    write(tmp_path / "a/b/data.yaml", "train: images\nnames: [nut]")
    with pytest.raises(jdl.DataError, match="cannot find 'images'"):
        images(tmp_path / "a/b")
    for path, here in (("lists/train.txt", "a"), ("a/b", ".")):
        monkeypatch.chdir(tmp_path / here)
        with pytest.warns(jdl.JdlWarning, match=f"not in its own folder, so {tmp_path}/images"):
            assert images(tmp_path / path) == [tmp_path / "images/1.jpg"]


def test_a_path_that_can_be_read_in_two_ways_is_refused(tmp_path):
    labelled(tmp_path / "train/images/1.jpg")
    write(tmp_path / "new/data.yaml", "train: ../train/images\nnames: [nut]")
    assert images(tmp_path / "new") == [tmp_path / "train/images/1.jpg"]
    labelled(tmp_path / "new/train/images/2.jpg")
    with pytest.raises(jdl.DataError, match=r"could mean .*new/train/images or .*an absolute path settles it"):
        images(tmp_path / "new")


def test_a_root_that_exists_is_the_only_place_to_look(tmp_path):
    labelled(
        *(tmp_path / name for name in ("set/train/images/1.jpg", "cfg/train/images/2.jpg", "cfg/valid/images/3.jpg"))
    )
    write(tmp_path / "cfg/x.yaml", f"path: {tmp_path}/set\ntrain: ../train/images\nval: valid/images\nnames: [nut]")
    assert images(tmp_path / "cfg", "train") == [tmp_path / "set/train/images/1.jpg"]
    with pytest.raises(jdl.DataError, match=f"cannot find 'valid/images', looking from {tmp_path}/set"):
        images(tmp_path / "cfg", "val")


def test_roboflows_missing_split_is_not_taken_from_another_project(tmp_path):
    labelled(tmp_path / "new/train/images/1.jpg", tmp_path / "valid/images/2.jpg")
    write(tmp_path / "new/data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [nut]")
    assert images(tmp_path / "new", "train") == [tmp_path / "new/train/images/1.jpg"]
    with pytest.raises(jdl.DataError, match=r"cannot find '\.\./valid/images'"):
        images(tmp_path / "new", "val")


def test_paths_from_several_machines_and_a_split_that_lies_elsewhere(tmp_path):
    root = tmp_path / "set"
    labelled(*(root / f"images/{name}.jpg" for name in ("train/1", "train/2", "val/3")), tmp_path / "far/4.jpg")
    write(root / "train.txt", "C:\\work\\images\\train\\1.jpg\n/home/b/set/images/train/2.jpg\n/mnt/images/val/3.jpg")
    assert [path.stem for path in images(root / "train.txt")] == ["1", "2", "3"]
    write(root / "data.yaml", f"train: /old/images/train\nval: /old/images/val\ntest: {tmp_path}/far\nnames: [nut]")
    assert [[path.stem for path in images(root, split)] for split in ("train", "val", "test")] == [
        ["1", "2"],
        ["3"],
        ["4"],
    ]


def test_a_lone_folder_from_another_machine_comes_with_a_warning(tmp_path):
    labelled(tmp_path / "images/1.jpg")
    write(tmp_path / "data.yaml", "train: /content/old/images\nnames: [nut]")
    with pytest.warns(jdl.JdlWarning, match=f"/content/old/images is not on this machine, so {tmp_path}/images is"):
        assert images(tmp_path) == [tmp_path / "images/1.jpg"]


def coco_file(path, name):
    content = {"images": [{"id": 1, "file_name": name}], "categories": [{"id": 1, "name": "nut"}], "annotations": []}
    write(path, json.dumps(content))


def test_a_shortened_path_never_leads_to_another_splits_image(tmp_path):
    labelled(tmp_path / "images/1.jpg")
    write(tmp_path / "train.txt", "images/1.jpg")
    write(tmp_path / "mine.txt", "/mnt/holdout/images/1.jpg")
    coco_file(tmp_path / "train.json", "1.jpg")
    coco_file(tmp_path / "val.json", "holdout/1.jpg")
    for name in ("mine.txt", "val.json"):
        with pytest.raises(jdl.DataError, match=r"cannot find the image '.*holdout/"):
            images(tmp_path / name)
    coco_file(tmp_path / "train.json", "images/7/1.jpg")  # as Label Studio writes it
    (tmp_path / "val.json").unlink()
    assert images(tmp_path / "train.json") == [tmp_path / "images/1.jpg"]
