"""A run from an ONNX or a Caffe file learns to find its objects, and so does its best.onnx."""

import itertools

import jax
import numpy as np
import pytest

import jdl
from jdl.data import Augmentation
from tests.formats.onnx_files import runtime
from tests.formats.test_fine_tuning import KINDS, inputs, loaded
from tests.support import assert_close


def cells(side):
    """A square fills one of six places. The stand-ins see too little around a cell to find any other."""
    examples = []
    for index, (x, y) in enumerate(itertools.product((0, 32, 64), (0, 32))):
        for label in range(2):
            image = np.random.default_rng(index).integers(0, 60, (64, 96, 3), np.uint8)
            image[y : y + side, x : x + side, label] = 255
            examples.append(jdl.data.Example(image, [np.array([x, y, x + side, y + side]) / ((96, 64) * 2)], [label]))
    return jdl.data.Dataset(examples, ["red", "green"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_learns_to_find_the_objects(tmp_path, kind):
    # An end-to-end head must pick one cell, and the cells inside a large square all look alike to the stand-in.
    side, steps = (16, 1500) if kind == "end_to_end" else (32, 400)
    data, out = cells(side), tmp_path / "run"
    settings = {"steps": steps, "validations": 2, "devices": 1, "learning_rate": 0.03, "log": None}
    result = jdl.train(loaded(kind, tmp_path), data, out, validation=data, augmentation=Augmentation(), **settings)
    x = inputs(result.model, kind)
    assert_close(jax.jit(result.model.__call__)(x)[0], runtime(out / "best.onnx", x)[0], 3e-4)
    predictor = jdl.for_inference(jdl.load(out / "best.onnx"))
    hits = 0
    for example in data.examples:
        best = jdl.detect(predictor, example.image, score_threshold=0.01)[0]
        is_right = best.names[best.class_id[0]] == data.names[example.labels[0]]
        hits += is_right and jdl.ops.box_iou(best.xyxy[0] / ((96, 64) * 2), example.boxes[0]) > 0.5
    assert hits > 0.75 * len(data)
