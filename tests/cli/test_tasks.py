"""The commands on models that give masks, keypoints and rotated boxes."""

import json

import numpy as np
import pytest
from flax import nnx
from PIL import Image

import jdl
from tests.cli.running import run


@pytest.mark.exhaustive
@pytest.mark.parametrize(("task", "key"), [("segment", "mask"), ("pose", "keypoints"), ("obb", "xywhr")])
def test_saved_labels_are_what_was_printed(task, key, tmp_path):
    """A model scores perfectly on the labels that it saved itself."""
    model = jdl.yolo.YOLOv8(1, task=task, features=(8, 8, 16, 16, 32), input_size=(64, 96), rngs=nnx.Rngs(0))
    random = np.random.default_rng(0)
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        if path[0] == "head" and path[-1] == "bias":
            variable[...] = random.normal(0.5, 1, variable.shape).astype(np.float32)
            if variable.shape == (64,):  # distances of about a cell
                variable[...] = np.tile(-2 * abs(np.arange(16, dtype=np.float32) - 1), 4)
    model.eval()
    model.class_names = ("thing",)
    jdl.save(model, file := tmp_path / "model.safetensors")
    Image.fromarray(jdl.demo.scene(0).image[:100, :150]).save(image := tmp_path / "1.png")

    outputs = "--save-yolo", tmp_path / "labels", "--save-coco", tmp_path / "coco.json", "--out", tmp_path / "drawn"
    result = run("detect", file, image, "--json", "--threshold", "0.005", *outputs)
    assert result.exit_code == 0, result.stderr
    found = jdl.detect(jdl.for_inference(model), image, score_threshold=0.005)
    printed = json.loads(result.stdout)["detections"]
    assert len(printed) == len(found) > 5
    want = found.to_dicts()[0][key]
    assert printed[0][key] == (want if task == "segment" else pytest.approx(np.array(want), abs=1e-3))
    assert len(json.loads((tmp_path / "coco.json").read_text())) == len(found)
    assert "thing" in run("detect", file, image, "--threshold", "0.005").stdout

    dataset = jdl.data.load(tmp_path / "labels", task=task)
    is_inside = ((found.xyxy >= 0) & (found.xyxy <= (150, 100) * 2)).all(1)
    inside = found[is_inside]
    assert len(inside) > 2
    assert jdl.score([inside], dataset).overall.false == 0
    result = run(
        "eval",
        file,
        tmp_path / "labels",
        "--split",
        jdl.data.splits(tmp_path / "labels")[0],
        "--json",
        "--out",
        tmp_path / "report",
    )
    assert json.loads(result.stdout)["overall"]["hits"] >= len(inside)
