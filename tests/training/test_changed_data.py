"""Images that are damaged or swapped while a run is under way, or before it resumes."""

import hashlib
import json
import shutil

import orbax.checkpoint
import pytest

import jdl
from jdl.data import _image_cache
from jdl.training._checkpoints import read_checkpoint
from jdl.training._inputs import Inputs, held_out
from jdl.training._splits import Sources, training_and_validation
from tests.support import FAULTS
from tests.training.scenes import write_cfg, write_scenes


def train(folder, **options):
    options = {"steps": 8, "validations": 1, "devices": 1, "log": None} | options
    return jdl.train(jdl.darknet.load(write_cfg(folder)), folder / "data", folder / "run", **options)


@pytest.mark.exhaustive
def test_an_image_that_is_damaged_in_mid_run_loses_no_step_and_moves_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(_image_cache, "_MAX_BYTES", 0)  # as in a data set that does not fit in memory
    images = write_scenes(tmp_path / "data", train=20) / "images/train"
    with pytest.raises(jdl.DataError, match=r"3\.png: not an image") as error:
        train(tmp_path, on_step=lambda *_: (images / "3.png").write_text("damaged"))
    saved = read_checkpoint(tmp_path / "run/checkpoints").record
    assert f"saved after step {saved['run']['step']}" in error.value.__notes__[0] and 0 < saved["run"]["step"] < 8
    cfg, validation = (tmp_path / "run/best.cfg").read_text(), saved["inputs"]["validation"]

    scored, judged = [], jdl.training._loop.judged
    monkeypatch.setattr(jdl.training._loop, "judged", lambda *args: scored.extend(args[1].examples) or judged(*args))
    steps = []
    with pytest.warns(jdl.JdlWarning, match="left out|goes on without 1 image"):
        train(tmp_path, resume=True, skip_bad=True, on_step=lambda step, *_: steps.append(step))
    assert steps == list(range(saved["run"]["step"] + 1, 9))
    assert list(map(jdl.training._inputs._fingerprint, scored)) == validation
    assert (tmp_path / "run/best.cfg").read_text() == cfg  # the anchors are still those of all the images


@pytest.mark.exhaustive
def test_a_run_that_stopped_in_its_last_validation_finishes_it_and_other_images_are_refused(tmp_path):
    images = write_scenes(tmp_path / "data", train=4, val=2) / "images"
    whole = (images / "val/1.png").read_bytes()
    with pytest.raises(jdl.DataError, match=r"1\.png: not an image"):
        train(tmp_path, steps=2, on_step=lambda *_: (images / "val/1.png").write_text("damaged"))
    shutil.copy(images / "val/0.png", images / "val/1.png")
    with pytest.raises(jdl.JdlError, match=r"cannot resume.*1 are new, changed or labelled otherwise \(.*val/1\.png"):
        train(tmp_path, steps=2, resume=True, skip_bad=True)
    for path in (images / "val/1.png", tmp_path / "data/labels/val/1.txt"):
        path.rename(tmp_path / path.name)
    with pytest.raises(jdl.JdlError, match=r"it has lost 1\. To go on without them, add --skip-bad"):
        train(tmp_path, steps=2, resume=True)
    (images / "val/1.png").write_bytes(whole)
    (tmp_path / "1.txt").rename(tmp_path / "data/labels/val/1.txt")
    result = train(tmp_path, steps=2, resume=True, on_step=pytest.fail)
    assert result.history[-1]["map50"] == result.map50 and (tmp_path / "run/best.weights").exists()


@pytest.mark.parametrize("validation", ["images/val", "images/train", None])
def test_an_image_in_two_splits_is_left_out_of_training_and_stays_out_on_resuming(tmp_path, validation):
    data = write_scenes(tmp_path / "data", train=10, test=1, **{"val": 2} if validation == "images/val" else {})
    (data / "data.yaml").write_text(f"train: images/train\ntest: images/test\nval: {validation or ''}\nnames: [a, b]")
    shutil.copy(data / "images/train/3.png", data / "images/test/0.png")
    if validation == "images/val":
        shutil.copy(data / "images/train/5.png", data / "images/val/0.png")
    lines = []
    first = training_and_validation(Sources(data), lines.append, None)
    assert any(line.startswith("Leaving 1 image out of training, for being in the split test") for line in lines)
    trained, scored = ({each.image.read_bytes() for each in dataset.examples} for dataset in first[:2])
    assert len(trained) == 8 and not trained & {*scored, (data / "images/test/0.png").read_bytes()}
    again = training_and_validation(Sources(data), print, Inputs.of(first, {}))
    for ours, theirs in zip(first[:2], again[:2], strict=True):
        assert [each.image for each in ours.examples] == [each.image for each in theirs.examples]


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*too few images")
def test_a_run_of_the_first_release_keeps_the_parent_category_that_it_counted(tmp_path):
    shutil.copytree(FAULTS / "roboflow-parent-category/a", tmp_path / "data")
    names = ("shapes", "circle", "square", "triangle")
    train(tmp_path, steps=1, names=names)
    as_the_first_release_wrote(tmp_path, *[jdl.data.load(tmp_path / "data", names=names)] * 2)
    assert train(tmp_path, steps=1, resume=True).names == names


def as_the_first_release_wrote(folder, training, validation):
    arrays, record = read_checkpoint(folder / "run/checkpoints")
    shutil.rmtree(folder / "run/checkpoints")
    orbax.checkpoint.PyTreeCheckpointer().save(folder / "run/checkpoints/000001/arrays", arrays)
    (path := folder / "run/checkpoints/000001/record/metadata").parent.mkdir()
    del record["inputs"], record["run"]["start_map50"], record["run"]["start_ap50"], record["run"]["familiarity"]
    record["format"] = 1
    for role, dataset in {"training": training, "validation": validation}.items():
        labels = [(each.boxes.tobytes(), each.labels.tobytes()) for each in dataset.examples]
        record["run"]["identity"][f"{role} set"] = "#" + hashlib.sha256(ascii(labels).encode()).hexdigest()
    path.write_text(json.dumps(record))


@pytest.mark.exhaustive
def test_a_run_of_the_first_release_keeps_its_held_out_images_and_goes_on_without_a_damaged_one(tmp_path):
    data = write_scenes(tmp_path / "data", train=20, val=2)
    (data / "data.yaml").write_text("train: images/train\nnames: [a, b]")
    train(tmp_path, steps=1)
    as_the_first_release_wrote(tmp_path, *held_out(jdl.data.load(data)))
    (data / "data.yaml").write_text("train: images/train\nvalidation: images/val\nnames: [a, b]")
    lines = []
    train(tmp_path, steps=1, resume=True, log=lines.append)
    assert any(line.startswith("Validating on images held out") for line in lines)
    for path in (data / "images/train/3.png", data / "labels/train/3.txt"):
        path.unlink()
    with pytest.raises(jdl.JdlError, match=r"not those that the run began with\. To go on with them, add --skip-bad"):
        train(tmp_path, steps=2, resume=True)
    with pytest.warns(jdl.JdlWarning, match="not those that the run began with"):
        assert [row["step"] for row in train(tmp_path, steps=2, resume=True, skip_bad=True).history] == [1, 2]
    assert train(tmp_path, steps=2, resume=True).steps == 2
