"""The jit benchmark does what its page says. Nothing here is timed."""

import importlib
import json

import jax
import numpy as np
import pytest
from flax import nnx

import jdl
from tests.support import ROOT, needs_kernels
from tests.test_benchmarks import run


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("jit_benchmark")


@pytest.mark.parametrize("grad", [False, True])
def test_the_baseline_convolves_in_the_dtype_and_as_often_as_the_rate_counts(benchmark, grad):
    workload = benchmark.Workload(batch=2, size=32, dtype="bfloat16", grad=grad)
    case = next(benchmark.op_cases(workload))
    bound = case.candidates["lax"]()
    lines = [line for line in bound.func.lower(*bound.args).as_text().splitlines() if "stablehlo.convolution" in line]
    assert lines and all(line.endswith("xbf16>") for line in lines)
    assert case.work == len(lines) * 2 * (2 * 32 * 32) * (3 * 3 * 3 * 32)


@pytest.mark.exhaustive
def test_a_wrong_gradient_is_refused(benchmark):
    class Faulty(jdl.nn.ConvBlock):
        def __call__(self, x):
            y = super().__call__(x)
            return y if self.implementation == "xla" else 2 * y - jax.lax.stop_gradient(y)

    model = Faulty(3, 4, 3, rngs=nnx.Rngs(0))
    x = benchmark.random(2, 6, 10, 3)
    rows = {each: lambda each=each: benchmark.gradient(model, x, each) for each in ("lax", "xla", None)}
    with pytest.raises(SystemExit, match="None disagrees with lax"):
        benchmark.measure(rows, 0, benchmark.NETWORK_GRADIENT_TOLERANCE)


@needs_kernels
@pytest.mark.exhaustive
@pytest.mark.usefixtures("among_a_users_files")
@pytest.mark.parametrize(("options", "passes"), [([], 1), (["--grad", "--dtype", "bfloat16"], 3)])
def test_it_times_what_load_opens(tmp_path, options, passes):
    sources = ["demo", "yolo11n.onnx", "net.prototxt"]
    run("jit_benchmark.py", *(f"--model={each}" for each in sources), *options, "--seconds", 0, "--json", "out.json")
    found = json.loads((tmp_path / "out.json").read_text())
    assert (found["dtype"], found["grad"]) == (("bfloat16", True) if options else ("float32", False))
    assert [(row["case"].split(",")[0], row["implementation"]) for row in found["rows"]] == [
        (source, each) for source in sources for each in ("lax", "xla", "native")
    ]
    first = found["rows"][0]
    assert np.isclose(first["rate"] * first["median_ms"] * 1e6, passes * jdl.summarize(jdl.load("demo")).flops)
