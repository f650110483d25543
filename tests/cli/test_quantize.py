import json

import pytest

import jdl
from tests.cli.running import run


def test_the_result_serves_the_other_commands(tmp_path):
    jdl.demo.write_scenes(data := tmp_path / "data", 10)
    out = tmp_path / "small.safetensors"
    result = run("quantize", "demo", data, "--out", out, "--max-images", 6, "--eval", data)
    assert result.exit_code == 0, result.stderr
    for words in ("6 of 10 images", "In int8: ", "Size of", "Agreement with the original's detections", "Time for"):
        assert words in result.stdout
    [line] = [line for line in result.stdout.splitlines() if line.startswith("mAP@0.5")]
    assert line.endswith(f"-> {json.loads(run('eval', out, data, '--json').stdout)['map50']:.4f}")
    assert "convolutional int8" in run("summary", out).stdout
    assert "quantised already" in run("quantize", out, data, "--out", out).stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [("floats.safetensors", "is there already"), ("small.onnx", "must end in"), ("no/m.safetensors", "no folder")],
)
def test_a_bad_destination_is_refused_before_any_work(tmp_path, name, message):
    jdl.save(jdl.nn.L2Normalize(2), kept := tmp_path / "floats.safetensors")
    before = kept.read_bytes()
    result = run("quantize", "demo", tmp_path / "no images", "--out", tmp_path / name)
    assert result.exit_code == 2 and message in result.stderr and kept.read_bytes() == before
