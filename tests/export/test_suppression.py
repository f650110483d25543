"""The NMS in an export, against `jdl.ops.nms`."""

import numpy as np
import pytest

import jdl
from tests.export.runtimes import in_onnx_runtime
from tests.support import assert_close


def decode(x, size):
    rows = x.reshape(len(x), -1, 6)
    return jdl.ops.convert_boxes(rows[..., :4] / 2 + 0.25, "cxcywh", "xyxy"), rows[..., 4:]


def test_diou_nms(tmp_path):
    spec = jdl.DetectorSpec(input_shape=(8, 10, 3), decode=decode, distance_exponent=0.6)
    jdl.export_onnx(lambda x: x, path := tmp_path / "m.onnx", detector_spec=spec, nms=True, dynamic_batch=True)
    x = np.random.default_rng(1).random((2, 8, 10, 3), np.float32)
    [rows] = in_onnx_runtime(path, x)
    want, plain = (jdl.ops.nms(*decode(x, None), max_detections=80, distance_exponent=each) for each in (0.6, None))
    assert plain.valid.sum() < want.valid.sum() == len(rows)
    for image, valid in enumerate(np.asarray(want.valid)):
        columns = [np.asarray(each)[image] for each in (want.class_id, want.scores, want.boxes)]
        assert_close(rows[rows[:, 0] == image, 1:], np.column_stack(columns)[valid])
    assert in_onnx_runtime(path, 0 * x)[0].shape == (0, 7)
    with pytest.warns(jdl.JdlWarning, match="is cut before its NMS"):
        assert jdl.load(path).detector_spec.distance_exponent == 0.6


@pytest.mark.parametrize("exponent", [None, 0.6])
def test_nms_across_classes(tmp_path, exponent):
    spec = jdl.DetectorSpec(input_shape=(8, 10, 3), decode=decode, class_agnostic=True, distance_exponent=exponent)
    jdl.export_onnx(lambda x: x, path := tmp_path / "m.onnx", detector_spec=spec, nms=True, dynamic_batch=True)
    x = np.random.default_rng(1).random((2, 8, 10, 3), np.float32)
    [rows] = in_onnx_runtime(path, x)
    want = jdl.ops.nms(*decode(x, None), max_detections=80, across_classes=True, distance_exponent=exponent)
    assert len(set(rows[:, 1])) > 1
    for image, valid in enumerate(np.asarray(want.valid)):
        columns = [np.asarray(each)[image] for each in (want.class_id, want.scores, want.boxes)]
        assert_close(rows[rows[:, 0] == image, 1:], np.column_stack(columns)[valid])
    with pytest.warns(jdl.JdlWarning, match="is cut before its NMS"):
        assert jdl.load(path).detector_spec.class_agnostic


def test_a_given_threshold_suppresses_also_where_the_head_needs_no_nms(tmp_path):
    spec = jdl.DetectorSpec(input_shape=(8, 10, 3), decode=decode, nms=False)
    x = np.random.default_rng(1).random((1, 8, 10, 3), np.float32)
    for given, used in ((None, 1.0), (0.1, 0.1)):
        jdl.export_onnx(lambda x: x, path := tmp_path / "m.onnx", detector_spec=spec, nms=True, iou_threshold=given)
        want = jdl.ops.nms(*decode(x, None), max_detections=80, iou_threshold=used)
        assert_close(
            np.sort(in_onnx_runtime(path, x)[0][:, 2]), np.sort(np.asarray(want.scores)[np.asarray(want.valid)])
        )
    with pytest.raises(jdl.JdlError, match="which all classes share"):
        jdl.export_onnx(lambda x: x, path, detector_spec=spec, nms=True, score_threshold={0: 0.1})
