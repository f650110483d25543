"""Every command takes a model as a name, or as a cfg and its weights."""

import json

import numpy as np
import pytest

import jdl
from tests.cli.running import run

FILES = jdl.fetch("demo")[:2]


def test_a_name_stands_for_the_cfg_and_the_weights(tmp_path):
    jdl.demo.write_scenes(data := tmp_path / "scenes", 10)
    jdl.save_dump(jdl.load("demo"), np.ones((1, 16, 32, 3)), tmp_path / "dump.npz")
    assert run("summary", "demo").stdout == run("summary", *FILES).stdout
    assert run("compare", "demo", tmp_path / "dump.npz").exit_code == 0
    assert run("export", "demo", tmp_path / "demo.onnx", "--size", 32).exit_code == 0
    assert json.loads(run("eval", "demo", data, "--json").stdout)["map50_present"] > 0.9
    for model, fresh in [(["demo"], False), (FILES, False), (FILES[:1], True)]:
        result = run("train", *model, data, "--out", tmp_path / "run", "--preview")
        assert (result.exit_code, "fresh weights" in result.stderr) == (0, fresh)


def test_the_list_of_commands_cuts_no_sentence_short():
    listed = run("--help").stdout.partition("Commands:")[2]
    assert "quantize" in listed and "..." not in listed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["detect", *FILES], "must be (NAME | CFG WEIGHTS) IMAGE..."),
        (["export", FILES[0], "net.onnx"], "must be (NAME | CFG WEIGHTS) OUT.onnx"),
        (["eval", "demo", "data", "more"], "must be (NAME | CFG WEIGHTS) DATA"),
        (["summary", *FILES, "more"], "as the model, there is no place for more"),
        (["detect", FILES[0], "photo.jpg"], "demo.cfg and photo.jpg as the model, IMAGE is missing"),
        (["export", "demo"], "with demo as the model, OUT.onnx is missing"),
        (["detect", "no-run", "photo.jpg"], "no-run: there is no such file, folder or model"),
        (["summary", "x" * 300, "x" * 300 + "/best.weights"], "cannot be read"),
        (["summary", "deno"], "did you mean 'demo'"),
        (["train", FILES[0], "--out", "run"], "must be (NAME | CFG [WEIGHTS]) DATA"),
        (["train", *FILES, "--out", "run"], "must be (NAME | CFG [WEIGHTS]) DATA"),
        (["train", "demo", "data", "--weights", "mine", "--out", "run"], "demo gives the weights already"),
    ],
)
def test_other_arguments_get_one_line(arguments, message):
    result = run(*arguments)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


@pytest.mark.parametrize("command", ["compare", "export"])
def test_a_path_that_the_system_refuses_is_named(command):
    result = run(command, "demo", "x" * 300)
    assert result.exit_code == 2 and result.stderr.endswith(f"error: {'x' * 300}: File name too long\n")
