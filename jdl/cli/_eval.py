"""jdl eval"""

import functools
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from rich.progress import Progress

import jdl
from jdl._base.choices import TASKS
from jdl._base.errors import counted
from jdl.cli._models import MODEL_HELP, GivenModel, model_and
from jdl.cli._options import dialect_option, skip_bad_option, stretch_contrast_option
from jdl.cli._terminal import errors, printable, say, table


@click.command("eval", epilog=MODEL_HELP, short_help="Measure a detector's mAP, and find its best threshold.")
@model_and("DATA")
@click.option("--split", metavar="NAME", help="The split to score: by default the only one, or else val, or else test.")
@click.option("--names", metavar="FILE", help="The model's class names; by default those of a NAME or of a run.")
@click.option(
    "--task", type=click.Choice(TASKS), help="By default the model's. With detect, only its boxes are scored."
)
@click.option("--coco", is_flag=True, help="Also score by COCO's protocol.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Draw the precision-recall curves, the confusion matrix and the worst images here.",
)
@skip_bad_option
@click.option(
    "--skip-unknown", is_flag=True, help="Leave out objects of classes that the model lacks; keep the images."
)
@stretch_contrast_option
@dialect_option
def evaluate(
    arguments: tuple[GivenModel, str],
    split: str | None,
    names: str | None,
    task: str | None,
    coco: bool,
    as_json: bool,
    out: Path | None,
    skip_bad: bool,
    skip_unknown: bool,
    stretch_contrast: bool,
    dialect: str,
) -> None:
    """Measure a detector's mAP, precision and recall on labelled images, and find its best threshold.

    DATA is a Darknet .data file or list, a YOLO folder or data.yaml, a Pascal VOC or DOTA folder, or COCO's JSON.
    """
    from jdl import evaluation

    given, data = arguments
    model = given.detector(names, dialect)
    console = errors()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        row = bar.add_task("Checking the data", total=None)

        def advance(done: int, total: int) -> None:
            bar.update(row, description="Detecting", completed=done, total=total)

        result = jdl.evaluate(
            model,
            data,
            split=split,
            task=task,
            coco=coco,
            out=out,
            skip_bad=skip_bad,
            skip_unknown=skip_unknown,
            on_picture=advance,
            stretch_contrast=stretch_contrast,
            log=functools.partial(say, console=console),
        )
    print(evaluation.as_json(result) if as_json else as_text(result))
    if out is not None:
        say(f"{', '.join(evaluation.REPORT_FILES)} are in {out}")


def as_text(result: "jdl.Evaluation") -> str:
    header = ["class", "objects", "AP@0.5", "threshold", "precision", "recall", "F1", "hits", "false", "missed"]
    classes = zip(result.names, result.objects, result.ap50, result.per_class, strict=True)
    rows = [_row(*each) for each in (*classes, ("all classes", sum(result.objects), result.map50, result.overall))]
    lines = [f"mAP@0.5 {result.map50:.4f}  ({result.protocol})"]
    if absent := result.objects.count(0):
        lines.append(
            f"  Classes without objects ({absent}) count as 0. Over the rest it is {result.map50_present:.4f}."
        )
    if coco := result.coco:
        header.insert(3, "COCO AP")
        for row, ap in zip(rows, (*coco.ap, coco.map), strict=True):
            row.insert(3, "-" if ap is None else f"{ap:.3f}")
        lines.append(f"COCO mAP {coco.map:.4f}, at 0.5 {coco.map50:.4f}, at 0.75 {coco.map75:.4f}  ({coco.protocol})")
    cells = table(header, rows, "l".ljust(len(header), "r"), "  ")
    title = f"{printable(result.source)}: {counted(result.pictures, 'image')}"
    return "\n".join([title, cells, "", *lines, *_advice(result)])


def _row(name: str, objects: int, ap: float, point: Any) -> list[object]:
    shares = [f"{each:.3f}" for each in (point.precision, point.recall, point.f1)]
    at_threshold = (
        ["-"] * 4 + [0, "-"] if point.threshold is None else [point.threshold, *shares, point.hits, point.false]
    )
    return [name, objects, f"{ap:.3f}", *at_threshold, point.missed]


def _advice(result: "jdl.Evaluation") -> Iterator[str]:
    best = result.overall
    if best.threshold is None:
        yield "No detection is a hit, at any threshold."
        return
    yield (
        f"Best F1 {best.f1:.3f} with --threshold {best.threshold}: precision {best.precision:.3f}, recall "
        f"{best.recall:.3f}  (each class's row is at its own best threshold)"
    )
    points = enumerate(zip(result.names, result.per_class, strict=True))
    if lost := {name: own.threshold for at, (name, own) in points if own.hits and (at, at) not in result.confusion}:
        settings = [str(best.threshold), *(f"{name}={threshold}" for name, threshold in lost.items())]
        yield printable(f"  At that threshold there is no hit for {', '.join(lost)}. To find them too, give detect:")
        yield printable(f"  {' '.join(f'--threshold {shlex.quote(each)}' for each in settings)}")
    pairs = result.confusion.items()
    if unlabelled := sum(count for (_, label), count in pairs if label is not None and not result.objects[label]):
        yield f"  Classes without objects make {unlabelled:,} of the {counted(best.false, 'false detection')}."
