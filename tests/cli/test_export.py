import shutil

import numpy as np
import pytest

from tests.cli.running import run
from tests.cli.test_detect import CASE, MODEL
from tests.export.runtimes import in_onnx_runtime
from tests.formats.onnx_files import Builder
from tests.support import assert_close


def test_boxes_by_default_and_raw_on_request(tmp_path):
    want, path = np.load(CASE / "expected.npz"), tmp_path / "r\xe9seau.onnx"
    assert run("export", *MODEL, path, "--dynamic-batch").exit_code == 0
    assert_close(in_onnx_runtime(path, want["input"])[1], want["scores"])
    assert run("export", *MODEL, path, "--outputs", "raw").exit_code == 0
    assert_close(in_onnx_runtime(path, want["input"][:1])[0], want["layer_2"][:1])


def test_the_models_own_files_and_a_folder_are_not_overwritten(tmp_path):
    weights = shutil.copy(MODEL[1], tmp_path)
    for target, message in ((weights, "one of the model's own files"), (tmp_path, "a folder, not a file")):
        result = run("export", MODEL[0], weights, target)
        assert result.exit_code == 2 and message in result.stderr
    assert (tmp_path / "net.weights").read_bytes() == MODEL[1].read_bytes()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("theirs.onnx", "is not an ONNX file that jdl wrote"),
        ("notes", "is not an ONNX file that jdl wrote"),
        ("photo.jpg", "must end in .onnx"),
        ("m.tflite", "does not write the TFLite format"),
    ],
)
def test_other_files_are_not_overwritten(tmp_path, name, message):
    b = Builder()
    data = b.save(tmp_path / "m.onnx", b.Relu("images")).read_bytes()
    (tmp_path / name).write_bytes(data)
    result = run("export", "demo", tmp_path / name)
    assert result.exit_code == 2 and message in result.stderr
    assert (tmp_path / name).read_bytes() == data


def test_a_tflite_model_is_called_that(tmp_path):
    for name in ("m.tflite", "m.onnx"):
        (tmp_path / name).write_bytes(b"\x1c\0\0\0TFL3" + bytes(64))
        for words in (["summary"], ["detect", "photo.jpg"], ["export", tmp_path / "out.onnx"]):
            assert "TFLite" in run(words[0], tmp_path / name, *words[1:]).stderr
