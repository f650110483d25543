"""jdl detect"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from rich.progress import MofNCompleteColumn, Progress

import jdl
from jdl._base.ahead import ahead
from jdl._images import video
from jdl.cli import _detections, _images
from jdl.cli._exits import BAD_INPUT
from jdl.cli._models import MODEL_HELP, model_and
from jdl.cli._options import dialect_option, stretch_contrast_option
from jdl.cli._terminal import errors, report, working

_FRACTION = click.FloatRange(0, 1)
_MANY = 4  # images, for a progress bar


@click.command(epilog=MODEL_HELP)
@model_and("IMAGE...")
@click.option("--names", metavar="FILE", help="Class names, one to a line; by default those of a NAME or of a run.")
@click.option("--threshold", type=_FRACTION, default=0.25, help="Report scores above this.")
@click.option("--iou", type=_FRACTION, default=0.45, help="The overlap above which NMS drops a box.")
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Write annotated copies here.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each image or frame.")
@stretch_contrast_option
@dialect_option
def detect(
    arguments: Sequence[Any],
    names: str | None,
    threshold: float,
    iou: float,
    out: Path | None,
    as_json: bool,
    stretch_contrast: bool,
    dialect: str,
) -> None:
    """Find the objects in images, folders of images, or videos.

    A file that cannot be read is reported, the others still run, and the exit status is 2.
    """
    model, *inputs = arguments
    paths, complete = _images.expand(inputs)
    if not paths:
        sys.exit(BAD_INPUT)
    if out is not None and not out.is_dir() and out.suffix.lower() in (".png", ".jpg", ".jpeg", ".mp4"):
        raise jdl.JdlError(f"--out takes a folder for the annotated copies, and {out} looks like a file")
    if has_video := any(map(video.is_video, paths)):
        video.opencv()
    predictor = jdl.for_inference(model.detector(names, dialect))
    targets = [None] * len(paths) if out is None else _images.output_paths(paths, out)
    with working("Compiling the network..."):
        _warm_up(predictor)

    def process(path: str, pixels: Any, save: Callable[[Any], None] | None, frame: int | None = None) -> None:
        found = jdl.detect(predictor, pixels, score_threshold=threshold, iou_threshold=iou)
        print((_detections.as_json if as_json else _detections.as_text)(path, found, frame), flush=True)
        if save:
            save(jdl.draw(pixels, found))

    with _progress_bar(has_video or len(paths) >= _MANY) as progress:
        upcoming = ahead(functools.partial(_read, stretch_contrast=stretch_contrast), paths)
        readings = progress.track(upcoming, len(paths), description="Files")
        for reading, path, target in zip(readings, paths, targets, strict=True):
            try:
                if isinstance(content := reading.result(), video.Video):
                    _each_frame(content, functools.partial(process, path), target, progress)
                else:
                    process(path, content, functools.partial(_images.save, path=target) if target else None)
            except jdl.DataError as error:
                report("error", error)
                complete = False
    sys.exit(0 if complete else BAD_INPUT)


def _warm_up(predictor: "jdl.Predictor") -> None:
    import numpy as np

    jdl.detect(predictor, np.zeros((32, 32), np.uint8), score_threshold=1)


def _progress_bar(wanted: bool) -> Progress:
    console = errors()
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not wanted or not console.is_terminal,
        # Results that go to a pipe must not be sent to the bar's terminal.
        redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
    )


def _read(path: str, stretch_contrast: bool) -> Any:
    from jdl._images.reading import read_pixels

    return video.Video(path) if video.is_video(path) else read_pixels(path, stretch_contrast)


def _each_frame(film: video.Video, process: Callable[..., None], target: Path | None, progress: Progress) -> None:
    task = progress.add_task("Frames", total=film.length)
    try:
        with video.recording(target, film.rate, _images.MARK) if target else contextlib.nullcontext() as save:
            for index, frame in enumerate(film):
                process(frame, save, index)
                progress.advance(task)
    finally:
        progress.remove_task(task)
