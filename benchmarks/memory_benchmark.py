"""Measures what low-memory mode saves and costs, and how inference grows with the batch and the image."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import jax
import training_steps
import with_runtimes
from detectors import DETECTORS
from flax import nnx
from measuring import THREADS, measure, random
from plans import plan_for_peers

import jdl
from jdl.cli._terminal import table

# Each program runs in a process of its own, in a folder with the network's files.
_PROGRAMS = {
    "importing JAX": "import jax",
    "ncnn": """
import ncnn, numpy
net = ncnn.Net()
net.opt.num_threads = {threads}
net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
net.load_param("net.param"), net.load_model("net.bin")
for _ in range(3):
    extractor = net.create_extractor()
    extractor.input("0", ncnn.Mat(numpy.ones((3, {side}, {side}), "f4")).clone())
    [extractor.extract(name) for name in net.output_names()]
""",
    "jdl": """
import jax, jdl, numpy
predictor = jdl.for_inference(jdl.darknet.load("net.cfg", "net.weights"))
for _ in range(3):
    jax.block_until_ready(predictor(numpy.ones((1, {side}, {side}, 3), "f4")))
""",
}
_REPORT = "\nprint(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
_PREDICTOR = """
import gc, jax, jdl, numpy, sys
def mib(field):
    return int(next(line.split()[1] for line in open("/proc/self/status") if line.startswith(field))) >> 10
jax.block_until_ready(jdl.for_inference(jdl.load("demo"))(numpy.ones((1, 32, 32, 3), "f4")))
before = mib("VmRSS")
predictor = jdl.for_inference(jdl.load(sys.argv[1]), dtype=sys.argv[2] or None)
for _ in range(3):
    jax.block_until_ready(predictor(numpy.ones((1, *predictor.detector_spec.input_shape), "f4")))
gc.collect()
print(mib("VmRSS") - before, mib("VmHWM") - before)
"""


@click.group(help=__doc__, context_settings={"show_default": True})
def main() -> None:
    pass


@main.command()
@click.option("--batch", type=click.IntRange(1), default=8, help="Batch size.")
@click.option("--size", type=click.IntRange(32), default=320, help="The side of the image; a multiple of 32.")
@click.option("--seconds", type=click.FloatRange(0), default=3.0, help="Time spent measuring each model.")
def training(batch: int, size: int, seconds: float) -> None:
    """Measures the temporary memory and time of a gradient, ordinary and with jdl.nn.LowMemory."""
    rngs = nnx.Rngs(0)
    rows = []
    stack = nnx.Sequential(*(jdl.nn.ConvBlock(32, 32, 3, rngs=rngs) for _ in range(10)))
    for name, model, x in [
        ("ten blocks", stack, random(batch, size // 4, size // 4, 32)),
        ("yolo-fastest-1.1", DETECTORS["yolo-fastest-1.1"].load(), random(batch, size, size, 3)),
    ]:
        models = {"ordinary": model, "low": jdl.nn.LowMemory(model)}
        plain, low = measure(
            {key: functools.partial(training_steps.in_jdl, each, x) for key, each in models.items()}, seconds
        )
        figures = [plain.scratch_mib, low.scratch_mib, plain.median_ms, low.median_ms]
        ratios = low.scratch_mib / plain.scratch_mib, low.median_ms / plain.median_ms
        rows.append([name, *(f"{each:.0f}" for each in figures), *(f"{each:.2f}" for each in ratios)])
    print(table(["network", "MiB", "low MiB", "ms", "low ms", "memory ratio", "time ratio"], rows, "lrrrrrr"))


@main.command()
@click.argument("name", type=click.Choice(list(DETECTORS)), default="yolov4-tiny")
@click.option("--seconds", type=click.FloatRange(0), default=2.0, help="Time spent measuring each input.")
def growth(name: str, seconds: float) -> None:
    """Measures time and temporary memory per image of the usual size, for inputs up to ten times as large."""
    usual = DETECTORS[name].size
    predictor = jdl.for_inference(DETECTORS[name].load())
    rows = []

    def bound(x: jax.Array) -> functools.partial:
        return functools.partial(predictor._for_input(x), x)

    for batch, height, width in [(1, 1, 1), (4, 1, 1), (10, 1, 1), (1, 2, 2), (1, 2, 5)]:
        x = random(batch, height * usual, width * usual, 3)
        times = batch * height * width
        [result] = measure({"jdl": functools.partial(bound, x)}, seconds)
        rows.append(
            ["x".join(map(str, x.shape[:3])), f"{result.median_ms / times:.1f}", f"{result.scratch_mib / times:.1f}"]
        )
    print(table(["input", "ms", "MiB"], rows, "lrr"))


@main.command()
@click.argument("name", type=click.Choice(list(DETECTORS)), default="yolov4")
def peak(name: str) -> None:
    """Measures the peak memory of a process that loads a network and runs it. It needs Linux and ncnn."""
    side = DETECTORS[name].size
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model = jdl.darknet.load(*DETECTORS[name].write(Path(folder)))
        with_runtimes.write_ncnn(plan_for_peers(model, (1, side, side, 3)), Path(folder, "net.param"))
        for label, program in _PROGRAMS.items():
            command = [sys.executable, "-c", program.format(side=side, threads=THREADS) + _REPORT]
            rows.append([label, int(subprocess.check_output(command, cwd=folder)) >> 10])
    print(table(["process", "peak MiB"], rows, "lr"))


@main.command()
@click.argument("name", type=click.Choice(list(DETECTORS)), default="yolov3")
def precision(name: str) -> None:
    """Measures what loading and running a network adds to a process, in each precision. It needs Linux."""
    model = DETECTORS[name].load()
    images = [jdl.demo.scene(seed).image for seed in range(4)]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        plain, small = Path(folder, "plain.safetensors"), Path(folder, "small.safetensors")
        jdl.save(model, plain)
        jdl.save(jdl.quantize(model, images, max_error=0.999, log=None), small)
        for label, file, dtype in [("float32", plain, ""), ("bfloat16", plain, "bfloat16"), ("int8", small, "")]:
            rows.append(
                [label, *subprocess.check_output([sys.executable, "-c", _PREDICTOR, file, dtype], text=True).split()]
            )
    print(table(["predictor", "MiB", "peak MiB"], rows, "lrr"))


if __name__ == "__main__":
    main()
