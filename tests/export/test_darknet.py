"""Exports of the layer cases, in ONNX Runtime and OpenCV, against what Darknet computed."""

import json

import numpy as np
import onnx
import pytest

import jdl
from tests.export.runtimes import RUNTIMES
from tests.support import DATA, SMALL_CFG, assert_close, normal, write_cfg

QUICK = """activation-bounded connected conv-stride-xy gaussian-yolo-corners local-avgpool maxpool-padding region
    reorg-round-trips reorg-indivisible-channels route-groups shortcut-spatial-mismatch-pjreddie softmax-classifier
    upsample yolo-scale-x-y""".split()
CASES = [
    pytest.param(case, id=case.name, marks=() if case.name in QUICK else pytest.mark.exhaustive)
    for case in sorted((DATA / "layers").iterdir())
]


@pytest.mark.filterwarnings("ignore:.*cfg-syntax.*:jdl.JdlWarning")
@pytest.mark.parametrize("case", CASES)
def test_every_layer_and_the_boxes(case, tmp_path):
    dialect = json.loads((case / "case.json").read_text())["fork"]
    want = np.load(case / "expected.npz")
    model = jdl.darknet.load(case / "net.cfg", case / "net.weights", dialect=dialect)
    x = want["input"]
    jdl.export_onnx(model.activations, path := tmp_path / "a.onnx", input_shape=x.shape[1:], dynamic_batch=True)
    for run in RUNTIMES:
        for index, got in zip(range(len(model.layers)), run(path, x), strict=True):
            note = f"layer {index} {run.__name__}"
            assert_close(got, want.get(f"layer_{index}_unflattened", want[f"layer_{index}"]), 1e-4, note)
    if "boxes" in want:
        jdl.export_onnx(model, path)
        for run in RUNTIMES:
            boxes, scores = run(path, x[-1:])
            assert_close(jdl.ops.convert_boxes(boxes, "xyxy", "cxcywh"), want["boxes"][-1:], 1e-4)
            assert_close(scores, want["scores"][-1:], 1e-4)


def test_yolov1(tmp_path):
    layers = "[local]\nfilters=4\nsize=3\npad=1\n[conn]\noutput=52\n[detection]\nclasses=3\nside=2\nnum=2\nsqrt=1"
    model = jdl.darknet.load(write_cfg(tmp_path, layers))
    x = normal(0, 3, 6, 10, 3)
    jdl.export_onnx(model, tmp_path / "a.onnx", dynamic_batch=True)
    wanted = model.detector_spec.decode(model(x), (6, 10))
    for run in RUNTIMES:
        for got, want in zip(run(tmp_path / "a.onnx", x), wanted, strict=True):
            assert_close(got, want)


def test_the_graph_is_plain_nchw_with_batch_norm_folded(tmp_path):
    model = jdl.darknet.load(SMALL_CFG)
    jdl.export_onnx(model, tmp_path / "a.onnx", outputs="raw", input_shape=(32, 48), dynamic_batch=True)
    file = onnx.load(tmp_path / "a.onnx")
    assert not {"Transpose", "Reshape", "Sub", "Div", "Identity"} & {node.op_type for node in file.graph.node}
    ends = {
        end.name: [dim.dim_param or dim.dim_value for dim in end.type.tensor_type.shape.dim]
        for end in (*file.graph.input, *file.graph.output)
    }
    assert ends == {"input": ["batch", 3, 32, 48], "output_0": ["batch", 24, 4, 6]}
    assert json.loads(file.metadata_props[0].value).items() >= {"version": 2, "letterbox": False}.items()
