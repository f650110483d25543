"""A run from an ONNX or a Caffe file learns to find its objects, and so does its best.onnx."""

import jax
import numpy as np
import pytest

import jdl
from tests.formats.onnx_files import runtime
from tests.formats.test_fine_tuning import KINDS, inputs, loaded, squares
from tests.support import assert_close


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_learns_to_find_the_objects(tmp_path, kind):
    data, out = squares(3), tmp_path / "run"
    settings = {"steps": 300, "validations": 2, "devices": 1, "learning_rate": 0.03, "log": None}
    result = jdl.train(loaded(kind, tmp_path), data, out, augmentation={"hue": 0, "jitter": 0.1}, **settings)
    x = inputs(result.model, kind)
    assert_close(jax.jit(result.model.__call__)(x)[0], runtime(out / "best.onnx", x)[0], 3e-4)
    predictor = jdl.for_inference(jdl.load(out / "best.onnx"))
    found = [jdl.detect(predictor, each.image, score_threshold=0.01) for each in data.examples]
    overlaps = [
        jdl.ops.box_iou(ours.xyxy[0] / ((96, 64) * 2), true.boxes[0])
        for ours, true in zip(found, data.examples, strict=True)
    ]
    is_right = [ours.class_id[0] == true.labels[0] for ours, true in zip(found, data.examples, strict=True)]
    assert np.mean((np.array(overlaps) > 0.5) & is_right) > 0.75
