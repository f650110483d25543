"""Training for masks, keypoints and rotated boxes."""

import dataclasses
import json

import numpy as np
import pytest

import jdl
from jdl.models.own_architecture import built
from jdl.training._inputs import _fingerprint
from tests.support import assert_close
from tests.training.scenes import Tiny, TinySsd, scenes, write_cfg
from tests.training.test_train import values

OPTIONS = {"validations": 1, "devices": 1, "log": None}


def labelled(task, count, seed=0):
    """The rectangles' own corners are their outlines, keypoints and rotated boxes."""
    field = {"segment": "masks", "pose": "keypoints", "obb": "corners"}[task]
    examples = [
        dataclasses.replace(each, **{field: each.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]})
        for each in scenes(count, seed).examples
    ]
    return jdl.data.Dataset(examples, ["red", "blue"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_a_plain_detector_gets_a_new_head_and_learns_it_at_the_full_rate(tmp_path, task):
    start, lines = Tiny(classes=2), []
    start.class_names = ("red", "blue")
    validation = labelled(task, 6, seed=1)
    options = OPTIONS | {"validation": validation, "steps": 300, "learning_rate": 0.03, "log": lines.append}
    result = jdl.train(start, labelled(task, 24), tmp_path, **options)
    assert result.start_map50 is None and any("a new head" in line for line in lines)
    assert any("not mirrored" in line for line in lines) == (task == "pose")
    assert result.map50 > 0.5
    assert json.loads((tmp_path / "metrics.json").read_text())["protocol"] == result.evaluation.protocol
    opened = built("tests.training.scenes:Tiny", tmp_path / "best.safetensors")
    assert opened.detector_spec.task == task
    assert_close(values(opened), values(result.model), 0)
    with pytest.raises(jdl.JdlError, match=f"began with --task {task}"):
        jdl.train(start, labelled(task, 24), tmp_path, resume=True, task="detect", **options)


def test_the_task_is_the_models_or_the_datas_and_a_conflict_is_refused():
    poses, boxes = labelled("pose", 2), scenes(2)
    assert jdl.refit(Tiny(), poses, task="detect").detector_spec.task == "detect"
    model = jdl.refit(Tiny(), poses)
    assert model.detector_spec.task == "pose"
    with pytest.raises(jdl.JdlError, match=r"model's task is 'pose'.*task='detect' \(--task\)"):
        jdl.refit(model, boxes)
    assert jdl.refit(model, boxes, task="detect").detector_spec.task == "detect"
    with pytest.raises(jdl.DataError, match="has no masks"):
        jdl.refit(model, poses, task="segment")


def test_only_a_new_task_or_another_skeleton_is_a_new_head():
    poses = labelled("pose", 2)
    fewer = jdl.data.Dataset([dataclasses.replace(it, keypoints=it.keypoints[:, :2]) for it in poses.examples], "ab")
    model = jdl.refit(Tiny(), poses)
    others = jdl.refit(model, poses), jdl.refit(model, fewer), jdl.refit(model, poses, task="detect")
    assert [jdl.training._refitting.has_new_head(model, each) for each in others] == [False, True, False]


def test_a_model_that_cannot_take_the_task_is_refused(tmp_path):
    for model in (jdl.load(write_cfg(tmp_path)), TinySsd(3)):
        with pytest.raises(jdl.JdlError, match=r"cannot give it a head for 'obb' \(--task\)"):
            jdl.train(model, labelled("obb", 3), tmp_path / "run", log=None)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("task", "field"), [("segment", "masks"), ("pose", "keypoints"), ("obb", "corners")])
def test_a_fingerprint_covers_the_shapes(task, field):
    [example] = labelled(task, 1).examples
    shapes = example.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    same, moved = (dataclasses.replace(example, **{field: each}) for each in (shapes, shapes * np.float32(0.99)))
    assert _fingerprint(example) == _fingerprint(same) != _fingerprint(moved)
