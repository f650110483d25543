import shutil

import numpy as np

from tests.cli.running import run
from tests.cli.test_detect import CASE, MODEL
from tests.export.runtimes import in_onnx_runtime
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
