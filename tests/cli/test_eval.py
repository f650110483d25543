import json

import pytest

import jdl
from tests.cli.running import run
from tests.support import REFERENCE, needs_reference
from tests.training.scenes import write_cfg, write_scenes


@needs_reference
def test_yolo_fastest_scores_as_in_darknet():
    model = [REFERENCE / "trained/yolo-fastest-1.1" / name for name in ("net.cfg", "net.weights")]
    result = json.loads(run("eval", *model, REFERENCE / "datasets/coco_val100/val.txt", "--json", "--coco").stdout)
    assert result["map50"] == pytest.approx(0.3425, abs=0.005)
    assert result["coco"]["map50"] == pytest.approx(result["map50_present"], abs=0.005)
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
