import json
import shutil

import pytest

import jdl
from jdl.cli._eval import as_text
from tests.cli.running import run
from tests.evaluation.test_map import IMAGE, detector
from tests.support import FAULTS, REFERENCE, needs_reference
from tests.training.scenes import write_cfg, write_scenes


@needs_reference
@pytest.mark.exhaustive
def test_yolo_fastest_scores_as_in_darknet():
    model = [REFERENCE / "trained/yolo-fastest-1.1" / name for name in ("net.cfg", "net.weights")]
    result = json.loads(run("eval", *model, REFERENCE / "datasets/coco_val100/val.txt", "--json", "--coco").stdout)
    assert result["map50"] == pytest.approx(0.3425, abs=0.005)
    assert result["coco"]["map"] == pytest.approx(0.1749, abs=0.0005)
    assert (result["pictures"], sum(each["objects"] for each in result["classes"])) == (100, 709)


def test_classes_are_matched_by_name_and_the_protocol_is_printed(tmp_path):
    model, data = [write_cfg(tmp_path), tmp_path / "net.weights"], write_scenes(tmp_path / "data", val=1, test=3)
    jdl.darknet.save_weights(jdl.darknet.load(model[0]), model[1])
    refused = run("eval", *model, data)
    assert refused.exit_code == 2
    assert "has 2 classes, but the model has 3" in refused.stderr

    (tmp_path / "model.names").write_text("blue\n\x1b[31mgreen\nred")
    result = run("eval", *model, data, "--split", "test", "--names", tmp_path / "model.names")
    labels = [label for each in jdl.data.load(data, "test").examples for label in each.labels]
    rows = [line.split()[:2] for line in result.stdout.splitlines()[2:5]]
    assert rows == [["blue", str(labels.count(1))], ["\\x1b[31mgreen", "0"], ["red", str(labels.count(0))]]
    assert "(Darknet's protocol: IoU above 0.5" in result.stdout


def test_what_was_resolved_is_printed_first_with_any_overlap(tmp_path):
    data = shutil.copytree(FAULTS / "validation-key-ignored/a", tmp_path / "data")
    lines = run("eval", "demo", data).stderr.splitlines()
    assert lines == [
        f"Scoring {data} (YOLO, val): 1 image, 4 objects, 3 classes",
        f"  folders: {data / 'images/validation'} (1)",
        "  objects: circle (1), square (2), triangle (1)",
        "  overlap: none with the split train",
    ]
    shutil.copy(data / "images/validation/validation0.jpg", data / "images/train/train1.jpg")
    assert "1 of its 1 image can also be found in the split train" in run("eval", "demo", data).stderr


def test_classes_that_the_model_lacks_are_left_out_and_their_images_kept(tmp_path):
    jdl.demo.write_scenes(data := tmp_path / "data", 10)
    want = json.loads(run("eval", "demo", data, "--split", "train", "--json").stdout)
    (data / "classes.txt").write_text("circle\nsquare\ntriangle\nstar\n")
    for path in sorted(data.glob("labels/train/*.txt"))[:3]:
        path.write_text(f"3 .5 .5 .2 .1\n{path.read_text()}")
    refused = run("eval", "demo", data, "--split", "train")
    assert refused.exit_code == 2
    assert "unknown class 'star'" in refused.stderr and "--skip-unknown" in refused.stderr
    result = run("eval", "demo", data, "--split", "train", "--json", "--skip-unknown", "--out", tmp_path / "out")
    assert "left out 3 objects of unknown classes: star (3)" in result.stderr
    assert json.loads(result.stdout) == json.loads((tmp_path / "out/report.json").read_text()) == want


def test_a_class_that_the_best_threshold_loses_is_named_with_its_own():
    truths = [[0, 0, 0.2, 0.2], [0.3, 0, 0.5, 0.2], [0.6, 0, 0.8, 0.2]]
    rows = [(0, 0.9, *truths[0]), (0, 0.8, *truths[1]), (1, 0.1, *truths[2])]
    rows += [(0, 0.4, left, 0.5, left + 0.1, 0.6) for left in (0, 0.2, 0.4, 0.6)]
    dataset = jdl.data.Dataset([jdl.data.Example(IMAGE, truths, [0, 0, 1])], ["cat", "hot dog"])
    text = as_text(jdl.evaluate(detector(rows, 2), dataset))
    assert "no hit for hot dog" in text and "--threshold 0.6 --threshold 'hot dog=0.05'" in text
