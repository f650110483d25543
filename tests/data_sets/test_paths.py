"""The rule for the paths in a data set's files."""

import shutil

import pytest

import jdl
from tests.data_sets.test_formats import picture, write
from tests.support import FAULTS


def labelled(*paths):
    for path in paths:
        picture(path)
        write(path.with_suffix(".txt"), "0 .5 .5 .5 .5")


def pictures(path, split=None):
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
    assert pictures(own / next(iter(files))) == [own / "train/images/new_project.jpg"]
    shutil.rmtree(own / "train")
    with pytest.raises(jdl.DataError, match="cannot find"):
        pictures(own / next(iter(files)))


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
def test_a_missing_picture_never_becomes_another(val, tmp_path):
    labelled(tmp_path / "images/1.jpg", tmp_path / "images/2.jpg", tmp_path / "1.jpg")
    write(tmp_path / "train.txt", "images/1.jpg")
    write(tmp_path / "val.txt", val)
    with pytest.raises(jdl.DataError, match=r"val.txt, line \d: cannot find the picture '.*1.jpg'"):
        jdl.data.load(tmp_path, "val")


def test_darknets_paths_start_beside_cfg_and_data(tmp_path):
    labelled(tmp_path / "photos/1.jpg")
    write(tmp_path / "cfg/x.data", "train = data/train.txt\nnames = data/x.names")
    write(tmp_path / "data/train.txt", "photos/1.jpg")
    write(tmp_path / "data/x.names", "nut")
    assert pictures(tmp_path / "cfg/x.data") == pictures(tmp_path / "data/train.txt") == [tmp_path / "photos/1.jpg"]


def test_a_list_may_start_at_the_folder_of_its_data_yaml(tmp_path):
    labelled(tmp_path / "images/1.jpg")
    write(tmp_path / "lists/a.txt", "./images/1.jpg")
    write(tmp_path / "data.yaml", "train: lists/a.txt\nnames: [nut]")
    assert pictures(tmp_path) == [tmp_path / "images/1.jpg"]


def test_any_other_place_comes_with_a_warning(tmp_path, monkeypatch):
    labelled(tmp_path / "images/1.jpg")
    write(tmp_path / "lists/train.txt", "images/1.jpg")
    write(tmp_path / "a/b/data.yaml", "train: images\nnames: [nut]")
    with pytest.raises(jdl.DataError, match="cannot find 'images'"):
        pictures(tmp_path / "a/b")
    for path, here in (("lists/train.txt", "a"), ("a/b", ".")):
        monkeypatch.chdir(tmp_path / here)
        with pytest.warns(jdl.JdlWarning, match=f"not in its own folder, so {tmp_path}/images"):
            assert pictures(tmp_path / path) == [tmp_path / "images/1.jpg"]


def test_a_path_that_can_be_read_in_two_ways_comes_with_a_warning(tmp_path):
    labelled(tmp_path / "train/images/1.jpg")
    write(tmp_path / "new/data.yaml", "train: ../train/images\nnames: [nut]")
    assert pictures(tmp_path / "new") == [tmp_path / "train/images/1.jpg"]
    labelled(tmp_path / "new/train/images/2.jpg")
    with pytest.warns(jdl.JdlWarning, match="new/train/images is read, and not .*an absolute path settles it"):
        assert pictures(tmp_path / "new") == [tmp_path / "new/train/images/2.jpg"]
