"""Times detectors from an image file to their boxes, beside OpenCV with ONNX Runtime or OpenVINO, on a CPU.

A MODEL is a float32 .onnx file, a name, a run's folder, or CFG,WEIGHTS. Write FILE:FAMILY for an ONNX file that does
not give its own family. The peers only read, resize and run the network: their decoding and NMS count as free.
"""

import functools
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click
import cv2
import jax
import numpy as np
import sources
import with_runtimes
from measuring import THREADS, Runners, environment, median_ms

import jdl
from jdl._images.resizing import placement
from jdl.cli._terminal import table


def as_input(pixels: np.ndarray, spec: jdl.DetectorSpec) -> np.ndarray:
    """Prepares an NCHW input from BGR pixels, with the usual calls of OpenCV."""
    size = spec.input_shape[:2]
    top, left, height, width = placement(pixels.shape[:2], size, spec.letterbox)
    pixels = cv2.resize(pixels, (width, height))
    if (height, width) != size:
        margins = top, size[0] - height - top, left, size[1] - width - left
        pixels = cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=(255 * spec.pad_value,) * 3)
    mean = (255 * np.broadcast_to(spec.mean, 3)).tolist()
    return cv2.dnn.blobFromImage(pixels, 1 / (255 * float(np.mean(spec.std))), mean=mean, swapRB=not spec.bgr)


def runners_of(model: jdl.Model, file: Path, image: str) -> tuple[Runners, Runners]:
    """Returns the runners of the network alone, and those of the whole job, which needs a `detector_spec`."""
    predictor = jdl.for_inference(model)
    spec = predictor.detector_spec
    shape = model.model_info().input_shape
    assert shape is not None
    x = np.random.default_rng(0).random((1, shape[2], *shape[:2]), np.float32)
    alone: Runners = {"jdl": functools.partial(predictor, jax.device_put(x.transpose(0, 2, 3, 1)))}
    whole: Runners = {"jdl": lambda: jdl.detect(predictor, image).xyxy}

    def with_opencv(network: with_runtimes.Runner) -> list[np.ndarray]:
        assert spec
        return network(as_input(np.asarray(cv2.imread(image)), spec))

    for name, module, start in with_runtimes.OF_ONNX:
        if importlib.util.find_spec(module):
            network = start(file, THREADS)
            alone[name] = functools.partial(network, x)
            whole[name] = functools.partial(with_opencv, network)
            # Sorted, since the layouts may differ, and a head that ranks its boxes may swap near ties.
            for theirs, ours in zip(network(x), jax.tree.leaves(alone["jdl"]()), strict=True):
                if np.mean(np.isclose(np.sort(theirs, None), np.sort(ours, None), 2e-3, 2e-3)) < 0.95:
                    raise jdl.JdlError(f"{file}: {name} and jdl disagree")
    return alone, whole if spec else {}


def start_up(arguments: Sequence[str], rounds: int) -> float:
    """Returns the time of a repeated `jdl detect`, over that of importing JAX and Flax."""

    def seconds(*command: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        return time.perf_counter() - start

    detect = functools.partial(seconds, "-m", "jdl", "detect", *arguments)
    detect()
    return statistics.median(detect() / seconds("-c", "import jax, flax.nnx") for _ in range(rounds))


def compared(runners: Runners, rounds: int, seconds: float) -> list[str]:
    ours, *theirs = median_ms(runners, rounds, seconds).values()
    return [f"{ours:.1f}", f"{min(theirs):.1f}", f"{ours / min(theirs):.2f}"]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("image", type=click.Path(exists=True, dir_okay=False))
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("--rounds", type=click.IntRange(1), default=5, help="Number of turns for each runtime.")
@click.option("--seconds", type=click.FloatRange(0), default=0.5, help="Length of each runtime's turn.")
def main(image: str, models: Sequence[str], rounds: int, seconds: float) -> None:
    jax.config.update("jax_platforms", "cpu")
    rows = []
    for text in models:
        click.echo(f"Timing {text}", err=True)
        source = sources.load(text)
        with tempfile.TemporaryDirectory() as folder:
            alone, whole = runners_of(source.model, source.as_onnx(Path(folder)), image)
        row = [text, *compared(alone, rounds, seconds)]
        if whole:
            command = [*source.files, image, *(["--family", source.family] if source.family else [])]
            row += [*compared(whole, rounds, seconds), f"{start_up(command, rounds):.2f}"]
        rows.append(row + [""] * (8 - len(row)))
    print(", ".join(f"{key} {value}" for key, value in (environment() | {"threads": THREADS}).items()))
    header = ["model", "network ms", "best peer", "ratio", "whole job ms", "best peer", "ratio", "start-up ratio"]
    print(table(header, rows, "lrrrrrrr"))


if __name__ == "__main__":
    try:
        main()
    except jdl.JdlError as error:
        raise SystemExit(f"error: {error}") from None
