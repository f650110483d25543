"""The benchmarks at tiny sizes: they must run, check their values and report. Nothing here is timed."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import jdl
from tests.support import REFERENCE, ROOT, SMALL_CFG, needs_kernels, needs_reference


def run(script, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / script, *map(str, arguments)]
    environment = os.environ | {"LD_PRELOAD": ""}  # OpenVINO aborts under tcmalloc, which CI preloads.
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.exhaustive
@needs_kernels
def test_jit_benchmark(tmp_path):
    text = run(
        "jit_benchmark.py", "ops", "--cfg", SMALL_CFG, "--size", 32, "--seconds", 0, "--json", tmp_path / "out.json"
    )
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert len(text.splitlines()) == len(rows) + 2
    first, small = ([row for row in rows if row["case"].startswith(name)] for name in ("first layer", "small"))
    assert [row["implementation"] for row in small] == ["lax", "xla", "native"]
    assert round(first[0]["rate"] * first[0]["median_ms"] * 1e6) == 2 * 32 * 32 * 27 * 32
    assert small[2]["scratch_mib"] > 0


@needs_kernels
@pytest.mark.exhaustive
def test_cpu_benchmark(tmp_path):
    options = ["--rounds", 1, "--seconds", 0, "--json", tmp_path / "out.json", "--chart", tmp_path / "chart.png"]
    run("cpu_benchmark.py", "yolov4-tiny:64:2", *options)
    [row] = json.loads((tmp_path / "out.json").read_text())["rows"]
    peers = {name: ms for name, ms in row["ms"].items() if name != "jdl"}
    assert {"ONNX Runtime", "plain JAX"} <= set(peers)
    assert row["ratio"] == row["ms"]["jdl"] / min(peers.values())
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@needs_kernels
@pytest.mark.exhaustive
def test_memory_benchmark():
    _, *rows = run("memory_benchmark.py", "training", "--size", 64, "--seconds", 0).splitlines()
    assert [float(row.split()[-2]) < 1 for row in rows] == [True, True]


@needs_kernels
@pytest.mark.exhaustive
def test_job_benchmark(tmp_path):
    Image.fromarray(np.asarray(jdl.demo.scene(3).image)).save(image := tmp_path / "scene.jpg")
    name, *cells = run("job_benchmark.py", image, "demo", "--rounds", 1, "--seconds", 0).splitlines()[-1].split()
    assert name == "demo" and len(cells) == 7 and all(float(cell) > 0 for cell in cells)


@needs_kernels
@needs_reference
@pytest.mark.exhaustive
def test_mask_benchmark(tmp_path):
    Image.fromarray(np.asarray(jdl.demo.scene(3).image)).resize((160, 128)).save(image := tmp_path / "scene.jpg")
    model = REFERENCE / "zoo" / "tasks" / "yolo11n-seg" / "model.onnx"
    setting, _, ours, theirs, *_ = run("mask_benchmark.py", image, model, "--rounds", 1, "--seconds", 0).splitlines()
    assert int(setting.split()[-1]) > 0 and ours.split()[::2] == ["jdl", "1.00"] and theirs.startswith("ONNX Runtime")


@needs_kernels
@pytest.mark.exhaustive
def test_precision_benchmark(tmp_path):
    for seed in range(5):
        Image.fromarray(np.asarray(jdl.demo.scene(seed).image)).save(tmp_path / f"{seed}.jpg")
    lines = run("precision_benchmark.py", tmp_path, "demo", "--rounds", 1, "--seconds", 0).splitlines()[2:-1]
    errors = {" ".join(line.removeprefix("demo").split()[:-3]): float(line.split()[-2]) for line in lines}
    assert errors["jdl float32"] == errors["ONNX Runtime float32"] == 0
    assert errors["jdl bfloat16"] < errors["jdl int8"] < 0.1 and errors["ONNX Runtime int8"] > 0


@needs_kernels
@pytest.mark.exhaustive
def test_jit_benchmark_in_int8(tmp_path):
    run("jit_benchmark.py", "--model", "demo", "--dtype", "int8", "--seconds", 0, "--json", tmp_path / "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [row["implementation"] for row in rows] == ["lax, float32", "native, float32", "native"]


@needs_kernels
@pytest.mark.exhaustive
def test_thread_benchmark():
    name, *cells = run("thread_benchmark.py", "demo", "--rounds", 1, "--threads", 16).splitlines()[-1].split()
    assert name == "demo" and len(cells) == 3 and all(float(cell) > 0 for cell in cells)
