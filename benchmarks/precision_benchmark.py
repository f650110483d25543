"""Times jdl in float32, bfloat16 and int8 on a CPU, beside each of those that ONNX Runtime and OpenVINO have.

Each runtime quantises the model itself, on the images in FOLDER but the last, on which the errors are then measured.
OpenVINO needs NNCF for that. The ratio sets jdl's fastest mode against the peers' fastest, accurate or not.

A MODEL is a float32 .onnx file, a name, a run's folder, CFG,WEIGHTS, or FILE:FAMILY.
"""

import functools
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import jax
import numpy as np
import sources
import with_quantizers
from measuring import THREADS, Runners, environment, median_ms

import jdl
from jdl._images.inputs import network_input
from jdl._images.reading import read_pixels
from jdl.cli._terminal import table


def modes_of(source: sources.Source, images: Sequence[Path], folder: Path) -> Runners:
    model = source.model
    if (spec := jdl.for_inference(model).detector_spec) is None:
        raise jdl.JdlError(f"{source.files[0]}: write FILE:FAMILY, so that its images can be prepared")
    *calibration, x = (network_input(read_pixels(path), spec)[None] for path in images)
    predictors = {
        "float32": jdl.for_inference(model),
        "bfloat16": jdl.for_inference(model, dtype="bfloat16"),
        "int8": jdl.for_inference(jdl.quantize(model, images[:-1], log=None)),
    }
    runners: Runners = {f"jdl {mode}": functools.partial(run, jax.device_put(x)) for mode, run in predictors.items()}
    *calibration, x = (np.ascontiguousarray(each.transpose(0, 3, 1, 2)) for each in (*calibration, x))
    peers = with_quantizers.modes(source.as_onnx(folder), calibration, THREADS, folder)
    return runners | {name: functools.partial(run, x) for name, run in peers.items()}


def relative_error(outputs: object, reference: object) -> float:
    got, want = (np.concatenate([np.ravel(y) for y in jax.tree.leaves(each)]) for each in (outputs, reference))
    return float(np.std(got - want) / np.std(want))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("--images", "count", type=click.IntRange(2), default=25, help="Number of JPEG files to take.")
@click.option("--rounds", type=click.IntRange(1), default=5, help="Number of turns for each mode.")
@click.option("--seconds", type=click.FloatRange(0), default=0.5, help="Length of each mode's turn.")
def main(folder: Path, models: Sequence[str], count: int, rounds: int, seconds: float) -> None:
    jax.config.update("jax_platforms", "cpu")
    if len(images := sorted(folder.rglob("*.jpg"))[:count]) < 2:
        raise jdl.JdlError(f"{folder} holds fewer than two .jpg files")
    rows = []
    ratios = []
    for text in models:
        click.echo(f"Timing {text}", err=True)
        with tempfile.TemporaryDirectory() as scratch:
            runners = modes_of(sources.load(text), images, Path(scratch))
        times = median_ms(runners, rounds, seconds)
        ours, theirs = (min(ms for mode, ms in times.items() if mode.startswith("jdl") == own) for own in (True, False))
        ratios.append(ours / theirs)
        for index, (mode, ms) in enumerate(times.items()):
            plain = runners["jdl float32" if mode.startswith("jdl") else "ONNX Runtime float32"]
            figures = f"{ms:.1f}", f"{relative_error(runners[mode](), plain()):.4f}", f"{ms / theirs:.2f}"
            rows.append(["" if index else text, mode, *figures])
    print(", ".join(f"{key} {value}" for key, value in (environment() | {"threads": THREADS}).items()))
    print(table(["model", "mode", "ms", "error / deviation", "over the best peer"], rows, "llrrr"))
    print(f"jdl's best over the peers' best: geometric mean {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    try:
        main()
    except jdl.JdlError as error:
        raise SystemExit(f"error: {error}") from None
