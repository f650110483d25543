"""Checks that what training writes gives the same boxes in OpenCV 4, the last with a Darknet importer.

    python -m tests.training.check_opencv PYTHON_WITH_OPENCV_4 [CFG WEIGHTS IMAGE]

Without a model of your own, it trains one with a [yolo] head and one with a [region] head.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from flax import nnx

import jdl
from tests.training.scenes import REGION, YOLO, scenes, write_cfg

TOLERANCE = 1e-4
OPENCV_EPSILON = 1e-6  # of its batch norm, where Darknet has 1e-5
MIN_SCORE = 0.25  # OpenCV sets scores below 0.2 to 0, or below a [region]'s thresh


def check(python, cfg, weights, image, folder):
    model = jdl.darknet.load(cfg, weights)
    x = jdl.preprocess(image, model.input_shape)[None]
    np.save(folder / "input.npy", x)
    command = [python, Path(__file__).with_name("opencv_boxes.py"), cfg, weights, folder / "input.npy"]
    theirs = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    rows = np.array(theirs["rows"])
    print(f"OpenCV {theirs['version']}, {len(rows)} boxes, {(rows[:, 5:] > MIN_SCORE).sum()} scores")
    agrees(model, x, rows, "as Darknet computes")
    for _, node in nnx.iter_graph(model):
        if isinstance(node, jdl.nn.BatchNorm):
            node.epsilon = OPENCV_EPSILON
    return agrees(model, x, rows, "with OpenCV's epsilon")


def agrees(model, x, rows, title):
    boxes, scores = model.detector_spec.decode(jdl.for_inference(model)(x), x.shape[1:3])
    boxes, scores = np.asarray(jdl.ops.convert_boxes(boxes[0], "xyxy", "cxcywh")), np.asarray(scores[0])
    found = rows[:, 5:] > MIN_SCORE
    errors = np.abs(rows[:, :4] - boxes).max(), np.abs(rows[:, 5:] - scores)[found].max(initial=0)
    print(f"  {title}, boxes differ by at most {errors[0]:.1e} of the image, and scores by {errors[1]:.1e}")
    return max(errors) < TOLERANCE and found.flat[scores.argmax()]


def trained(head, folder):
    model, options = jdl.darknet.load(write_cfg(folder, head)), {"learning_rate": 0.02, "validations": 1, "log": None}
    jdl.train(model, scenes(40), folder, steps=300, devices=1, overwrite=True, **options)
    return folder / "best.cfg", folder / "best.weights", scenes(1, seed=1).examples[0].image


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        models = [sys.argv[2:]] if sys.argv[2:] else (trained(head, Path(scratch)) for head in (YOLO, REGION))
        sys.exit(0 if all(check(sys.argv[1], *model, Path(scratch)) for model in models) else "They differ.")
