"""jdl detect"""

import collections
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from rich.progress import MofNCompleteColumn, Progress

import jdl
from jdl import inference
from jdl._base.ahead import ahead
from jdl._images import video
from jdl.cli import _detections, _images, _labels
from jdl.cli._exits import BAD_INPUT
from jdl.cli._images import InputFile
from jdl.cli._models import MODEL_HELP, model_and
from jdl.cli._options import dialect_option, height_and_width, stretch_contrast_option
from jdl.cli._terminal import errors, report

_FRACTION = click.FloatRange(0, 1)
_PATH = click.Path(path_type=Path)
_MANY = 4  # images, for a progress bar

Finder = Callable[..., Iterator[Any]]  # `inference.find`, which still takes the items and the way to read them


def _thresholds(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str, float]:
    """Maps classes to their thresholds, and "" to that of the others."""
    pairs = (text.rpartition("=") for text in texts)
    return {name: _FRACTION(score, option, context) for name, _, score in pairs}


@click.command(epilog=MODEL_HELP)
@model_and("IMAGE...")
@click.option("--names", metavar="FILE", help="Class names, one to a line; by default those of a NAME or of a run.")
@click.option(
    "--threshold",
    "thresholds",
    multiple=True,
    callback=_thresholds,
    metavar="[CLASS=]SCORE",
    help="Report scores above this: the file's own, or 0.25. CLASS is a name or a number; repeatable.",
)
@click.option("--iou", type=_FRACTION, help="The overlap above which NMS drops a box: the file's own, or 0.45.")
@click.option(
    "--class-agnostic/--per-class",
    default=None,
    help="Apply NMS across classes, or within each; by default as the model's own NMS does.",
)
@click.option(
    "--best-class/--every-class",
    default=None,
    help="Give a box only its best class, or each above the threshold; by default as the model's original does.",
)
@click.option("--class", "classes", multiple=True, metavar="NAME", help="Find only this class or number; repeatable.")
@click.option("--size", callback=height_and_width, metavar="N|WxH", help="Input size; by default the model's.")
@click.option("--tile", callback=height_and_width, metavar="N|WxH", help="Also search tiles of this many pixels.")
@click.option("--tile-overlap", type=click.FloatRange(0, 0.9), default=0.2, help="The part of a side that tiles share.")
@click.option("--recursive", is_flag=True, help="Also search the subfolders of each folder.")
@click.option("--out", type=_PATH, metavar="DIR", help="Write annotated copies here.")
@click.option("--save-yolo", type=_PATH, metavar="DIR", help="Write the images and their labels as a YOLO data set.")
@click.option("--save-coco", type=_PATH, metavar="FILE", help="Write the objects as COCO's results.")
@click.option("--coco-ids", metavar="FILE", help="COCO annotations, whose image and category ids the results take.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each image or frame.")
@stretch_contrast_option
@dialect_option
def detect(
    arguments: Sequence[Any],
    names: str | None,
    thresholds: dict[str, float],
    iou: float | None,
    class_agnostic: bool | None,
    best_class: bool | None,
    classes: Sequence[str],
    size: tuple[int, int] | None,
    tile: tuple[int, int] | None,
    tile_overlap: float,
    recursive: bool,
    out: Path | None,
    save_yolo: Path | None,
    save_coco: Path | None,
    coco_ids: str | None,
    as_json: bool,
    stretch_contrast: bool,
    dialect: str,
) -> None:
    """Find the objects in images, folders of images, or videos.

    A file that cannot be read is reported, the others still run, and the exit status is 2.
    """
    model, *given = arguments
    inputs, complete = _images.expand(given, recursive, [each for each in (out, save_yolo) if each])
    if not inputs:
        sys.exit(BAD_INPUT)
    if out is not None and not out.is_dir() and out.suffix.lower() in (".png", ".jpg", ".jpeg", ".mp4"):
        raise jdl.JdlError(f"--out takes a folder for the annotated copies, and {out} looks like a file")
    for path in filter(None, (out, save_coco)):
        if save_yolo and path.resolve().is_relative_to(save_yolo.resolve()):
            raise jdl.JdlError(f"{path}: the folder of --save-yolo holds only the data set; name a place outside it")
    if coco_ids and not save_coco:
        raise jdl.JdlError("--coco-ids is for the results of --save-coco")
    if videos := [each.path for each in inputs if each.is_video]:
        if save_yolo or save_coco:
            raise jdl.JdlError(f"{videos[0]}: labels are saved only for images; --json has the boxes of a video")
        video.opencv()

    from jdl.cli import _detector_cache, _suggest

    with _suggest.helping(model, inputs, names, dialect):
        detector = _detector_cache.detector(model, names, dialect, size)
    if detector.spec.pad_to_multiple and size is None and detector.resized is None:  # It came from the cache.
        detector = detector._replace(
            resized=functools.cache(functools.partial(_detector_cache.detector, model, names, dialect))
        )
    stretch_contrast = stretch_contrast or detector.spec.stretch_contrast
    wanted = [_class(each, detector.names) for each in classes]
    own = {_class(name, detector.names): threshold for name, threshold in thresholds.items() if name}
    search = inference.Search(
        thresholds.get(""), iou, wanted or None, class_agnostic, tile, tile_overlap, own, best_class
    )
    searched = [at for at, floor in enumerate(search.floors(detector)) if floor <= 1]
    find = functools.partial(inference.find, detector, search=search)
    describe = _detections.as_json if as_json else _detections.as_text
    with contextlib.ExitStack() as stack:
        savers = [stack.enter_context(_labels.as_yolo(save_yolo, inputs, detector))] if save_yolo else []
        savers += (
            [stack.enter_context(_labels.as_coco(save_coco, coco_ids, inputs, detector, searched))] if save_coco else []
        )
        targets = [None] * len(inputs) if out is None else _images.output_paths(inputs, out)
        progress = stack.enter_context(_progress_bar(bool(videos) or len(inputs) >= _MANY))
        paths = [each.path for each in inputs if not each.is_video]
        results = find(paths, functools.partial(_read, stretch_contrast=stretch_contrast))
        for each, target in zip(progress.track(inputs, description="Files"), targets, strict=True):
            try:
                if each.is_video:
                    _each_frame(each, find, describe, target, progress)
                    continue
                pixels, found = inference.or_raise(next(results))
                print(describe(each.path, found), flush=True)
                if target:
                    _images.save(jdl.draw(pixels, found), target)
                for save in savers:
                    save(each, pixels.shape[:2], found)
            except jdl.DataError as error:
                report("error", f"{each.path}: {error}" if isinstance(error, inference.TooManyTilesError) else error)
                complete = False
    sys.exit(0 if complete else BAD_INPUT)


def _class(text: str, names: Sequence[str] | None) -> int | str:
    return int(text) if text.isdecimal() and text not in (names or ()) else text


def _read(path: str, stretch_contrast: bool) -> Any:
    from jdl._images.reading import read_pixels

    try:
        return read_pixels(path, stretch_contrast)
    except MemoryError as error:  # One huge image must not cost the results of the others.
        raise jdl.DataError(str(error) if path in str(error) else f"{path}: there is not enough memory") from None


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


def _each_frame(
    file: InputFile, find: Finder, describe: Callable[..., str], target: Path | None, progress: Progress
) -> None:
    from jdl._images.recording import recording

    film = video.Video(file.path)
    frames = iter(film)
    times = collections.deque[float]()  # of the frames that are under way

    def decode(_: int) -> Any:
        if (frame := next(frames, None)) is None:
            return None
        times.append(frame.seconds)
        return frame.pixels

    # One thread decodes, which keeps the frames in order. A fault in the file then comes after the frames before it.
    decoded = ahead(decode, itertools.count())
    upcoming = itertools.takewhile(lambda frame: frame.exception() or frame.result() is not None, decoded)
    task = progress.add_task("Frames", total=film.length)
    try:
        with recording(target, film, _images.MARK) if target else contextlib.nullcontext() as save:
            for index, result in enumerate(find(upcoming, lambda frame: frame.result())):
                pixels, found = inference.or_raise(result)
                seconds = times.popleft()
                print(describe(file.path, found, index), flush=True)
                if save:
                    save(jdl.draw(pixels, found), seconds)
                progress.advance(task)
    finally:
        progress.remove_task(task)
        decoded.close()
