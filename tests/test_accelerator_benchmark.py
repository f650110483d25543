"""The accelerator benchmark, rehearsed on the interpreter. Nothing here is timed."""

import importlib
import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from jdl._backend import wins
from jdl_kernels import families
from jdl_kernels.geometry import Geometry
from jdl_kernels.layers import Convolution
from tests import oracles
from tests.pallas_support import GPU_FAMILIES, HAS_MOSAIC, only_if
from tests.support import ROOT, assert_close, normal

PADDED = Convolution((2, 3, 6, 8), (2, 2, 8, 8), "bfloat16", Geometry((1, 1), ((1, 0), (1, 0)), (1, 1)))


@pytest.fixture
def benchmark(monkeypatch):
    """With a detector of two layers in place of yolov2, and no PyTorch."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(wins, "PATH", wins.PATH)  # the command points it at its own table
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = importlib.import_module("accelerator_benchmark")
    detectors = importlib.import_module("detectors")
    monkeypatch.setattr(module, "unusual_layers", lambda: [PADDED._replace(residual=True)])
    monkeypatch.setattr(module, "padded_layers", lambda: [PADDED])
    small = detectors.Detector(lambda x: detectors.head(detectors.conv(x, 8, 2, 8)), 32)
    monkeypatch.setitem(detectors.DETECTORS, "yolov2", small)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(module, "MARGIN", 0)  # so that the interpreter wins
    monkeypatch.setitem(module.UNTUNED, "xla_backend_optimization_level", 0)  # compiles sooner
    yield module
    wins.table.cache_clear()


def rehearse(benchmark, folder):
    files = ["--table", str(folder / "wins.json"), "--json", str(folder / "all.json")]
    result = CliRunner().invoke(benchmark.main, ["yolov2", "--size", "32", "--batch", "2", "--layers", "1", *files])
    assert isinstance(result.exception, SystemExit | None), repr(result.exception)
    return result, json.loads((folder / "all.json").read_text()), wins.read(folder / "wins.json")


@pytest.mark.exhaustive
def test_rehearsal(benchmark, tmp_path):
    result, figures, won = rehearse(benchmark, tmp_path)
    assert result.exit_code == 0, result.output
    assert "say nothing of their speed" in result.output
    assert "PyTorch: not used" in result.output
    assert "Negative starts: not checked" in result.output
    assert result.output.index(str(PADDED)) < result.output.index("yolov2, batch 2"), "values come first"
    [(name, layer)] = figures["layers"].items()
    [network] = figures["networks"].values()
    assert (
        layer["pallas_us"] == min(layer[f"{family}_us"] for family in GPU_FAMILIES) == layer[f"{layer['kernels']}_us"]
    )
    assert 0 < layer["pallas_error"] <= 2**-8
    assert layer["pallas_us"] == min(us for _, us in layer["sweep"])
    assert min(layer["roofline_us"], network["xla_us"], network["pallas_us"], network["default_us"]) > 0
    assert {name: (win["kernels"], win["tiles"]) for name, win in won["cpu"].items()} == {
        name: (layer["kernels"], layer["tiles"])
    }
    assert wins.table() == won


def spoil(monkeypatch, family, is_wrong):
    """Replaces a family's kernels with XLA, which is quicker here, and makes one value wrong at some tilings."""
    kernels = families.load(family)

    def run(layer, target, x, kernel, bias, *residual, tiles):
        y = sys.modules["accelerator_layers"].reference(layer, x, *kernels.unpack(layer, kernel, bias), *residual)
        return y.at[1, 0, 0, 5].add(4 * is_wrong(tiles)).astype(x.dtype)

    monkeypatch.setattr(kernels, "run", run)


@only_if(HAS_MOSAIC)
@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.exhaustive
def test_negative_starts_are_timed_only_after_the_device_has_confirmed_them(benchmark, tmp_path, monkeypatch, wrong):
    spoil(monkeypatch, "mosaic", lambda tiles: wrong and tiles.negative_starts)
    monkeypatch.setattr(families, "candidates", lambda target: ["mosaic"])
    monkeypatch.setattr(benchmark, "layers_of", lambda *arguments: [PADDED])
    bench = benchmark.Bench({"dtype": "bfloat16"}, None, 5, benchmark.time.monotonic())
    bench.setting["negative_starts"] = benchmark.check_negative_starts(bench)
    assert ("WrongValues" if wrong else "confirmed") in bench.setting["negative_starts"]
    monkeypatch.setattr(benchmark, "STARTING_SHARE", 0)  # which leaves the networks out
    benchmark.measure_all(bench, ["yolov2"], [2], 32, None, tmp_path / "wins.json")
    [row] = bench.rows.values()
    assert not row["failures"]
    assert any(tiles.negative_starts for tiles, _ in row["sweep"]) != wrong


@pytest.mark.exhaustive
def test_wrong_values_fail_the_run_and_never_win_and_no_failure_stops_the_rest(benchmark, tmp_path, monkeypatch):
    for family in GPU_FAMILIES:
        spoil(monkeypatch, family, lambda tiles: True)
    monkeypatch.setattr(benchmark, "unusual_layers", list)
    monkeypatch.setattr(benchmark, "load_torch", lambda dtype: (object(), "broken"))
    result, figures, won = rehearse(benchmark, tmp_path)
    assert (result.exit_code, won) == (1, {"cpu": {}})
    for row in (*figures["layers"].values(), *figures["networks"].values()):
        assert "WrongValues" in row["failures"][0]
        assert row["failures"][0] in result.output
        assert row["failures"][-1].startswith("PyTorch: AttributeError")
        assert row["xla_us"]
        assert not row.get("pallas_us")


def test_it_reports_and_ends_at_the_time_limit(tmp_path):
    script = ROOT / "benchmarks" / "accelerator_benchmark.py"
    files = ["--table", tmp_path / "wins.json"]
    command = [sys.executable, script, "--size", "32", "--minutes", "0.001", *files, "--json", tmp_path / "all.json"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert (result.returncode, "Stopped at the time limit" in result.stdout) == (1, True), result.stderr
    assert json.loads((tmp_path / "all.json").read_text())["networks"] == {}


def test_late_trials_are_left_out(benchmark):
    bench = benchmark.Bench({}, None, 1, benchmark.time.monotonic() - 31)
    bench.trials["values"] += [benchmark.LayerTrial(layer) for layer in benchmark.unusual_layers()]
    bench.run(bench.trials["values"], 0.5)
    assert bench.results()["left_out"] == [trial.name for trial in bench.trials["values"]]


def test_a_cpu_cannot_write_the_real_table(benchmark):
    assert "no GPU or TPU" in CliRunner().invoke(benchmark.main, ["--size", "32"]).output


def test_only_clear_wins_are_recorded_and_other_entries_stay(benchmark, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "MARGIN", 1.05)
    path = tmp_path / "wins.json"
    old = {"kernels": "triton", "tiles": [1]}
    wins.write(path, {"cpu": {"kept": old, "close": old}, "another device": {"close": old}})
    times = {"clear": 8, "close": 9.9, "lost": 12, "unsupported": None, "wrong at another tiling": 1}
    rows = {
        name: {"xla_us": 10, "pallas_us": us, "kernels": "mosaic", "tiles": (2,), "failures": []}
        for name, us in times.items()
    }
    rows["wrong at another tiling"]["failures"] = ["WrongValues"]
    benchmark.record_wins(path, rows)
    assert {device: sorted(wins) for device, wins in wins.read(path).items()} == {
        "cpu": ["clear", "kept"],
        "another device": ["close"],
    }


@pytest.mark.parametrize("groups", [2, 6])
def test_the_reference_that_values_are_checked_against(benchmark, groups):
    geometry = Geometry((2, 1), ((0, 1), (2, 0)), (1, 2), groups)
    layer = Convolution((2, 5, 8, 6), (2, 3, 6 // groups, 12), "float32", geometry, "leaky", residual=True)
    operands = [normal(seed, *shape) for seed, shape in enumerate(layer.operands)]
    got = benchmark.jax.jit(sys.modules["accelerator_layers"].reference, static_argnums=0)(layer, *operands)
    assert_close(got, oracles.conv(*operands[:3], *geometry, "leaky") + operands[3])
