"""jdl demo"""

import shlex
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import jdl
from jdl._base.choices import TASKS
from jdl.cli import _images
from jdl.cli._detections import as_text
from jdl.cli._terminal import printable, table, working

_TOLERANCE = 1e-4


@click.command(short_help="Try a small detector, or write a data set of shapes.")
@click.option("--out", type=click.Path(path_type=Path), default="demo.png", help="Write the annotated image here.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Which scene to draw, or the first of --scenes.")
@click.option(
    "--scenes",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Instead, write a data set of scenes, to try jdl train on.",
)
@click.option("--count", type=click.IntRange(10, 100_000), default=200, help="Number of scenes in that data set.")
@click.option("--task", type=click.Choice(TASKS), default="detect", help="The labels in that data set.")
def demo(out: Path, seed: int, scenes: Path | None, count: int, task: str) -> None:
    """Find the shapes in a generated scene with a small trained detector, and time it beside plain JAX."""
    source_of = click.get_current_context().get_parameter_source
    for option in ("count", "task") if scenes is None else ("out",):
        if source_of(option) is ParameterSource.COMMANDLINE:
            raise jdl.JdlError(f"--{option} has no effect {'without' if scenes is None else 'with'} --scenes")
    if scenes is not None:
        with working(f"Drawing {count} scenes..."):
            jdl.demo.write_scenes(scenes, count, first_seed=seed, task=task)
        print(f"Wrote {count} labelled scenes to {printable(scenes)}.")
        return
    _images.require_replaceable([out], ())
    import jax
    import numpy as np

    from jdl._base.detector import require_spec
    from jdl.inference import plain_jax
    from jdl_kernels import cpu

    precision = None if jax.default_backend() == "cpu" else "highest"  # an accelerator would round float32 operands
    with working("Compiling and timing the network..."), jax.default_matmul_precision(precision):
        model = jdl.load("demo")
        scene = jdl.demo.scene(seed)
        predictor = jdl.for_inference(model)
        found = jdl.detect(predictor, scene.image)
        x = jax.device_put(jdl.preprocess(scene.image, require_spec("demo", model))[None])
        plain = plain_jax(model, x)
        [ours], [theirs] = jax.device_get((predictor(x), plain(x)))
        times = [_median_seconds(run, x) for run in (plain, predictor)]
    _images.save(jdl.draw(scene.image, found), out)

    kernels = f"CPU kernels, {cpu.build_name()}" if predictor.implementation == "native" else "XLA"
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    print(as_text(f"A new scene with {len(scene.labels)} shapes", found))
    print(f"\nThe annotated image is {printable(out)}.\n")
    names = ["plain JAX", f"jdl ({kernels})"]
    rows = [[name, f"{each * 1e3:.2f} ms", f"{times[0] / each:.1f}x"] for name, each in zip(names, times, strict=True)]
    print(table(["network", "time", "speed"], rows, "lrr", "  "))
    print(f"\nTheir outputs {'agree' if error < _TOLERANCE else 'DIFFER'}: the relative error is {error:.0e}.")
    print("Next, a published model on your own photo:")
    print(f"  {_command()} detect yolov4-tiny photo.jpg --out found")
    sys.exit(0 if error < _TOLERANCE else 1)


def _command() -> str:
    """`make demo` runs jdl from an environment that is not active."""
    return "jdl" if shutil.which("jdl") else shlex.join([sys.executable, "-m", "jdl"])


def _median_seconds(run: Callable[[Any], Any], x: Any) -> float:
    times = []
    for _ in range(50):
        start = time.perf_counter()
        run(x)[0].block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
