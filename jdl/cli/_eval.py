"""jdl eval"""

import functools
import json
from typing import Any

import click
from rich.progress import Progress

import jdl
from jdl._base.errors import counted
from jdl.cli._models import MODEL_HELP, Model, model_and
from jdl.cli._options import dialect_option, skip_bad_option, stretch_contrast_option
from jdl.cli._terminal import errors, printable, say, table


@click.command("eval", epilog=MODEL_HELP)
@model_and("DATA")
@click.option("--split", metavar="NAME", help="The split to score: by default the only one, or else val, or else test.")
@click.option("--names", metavar="FILE", help="The model's class names; by default those of a NAME or of a run.")
@click.option("--coco", is_flag=True, help="Also score by COCO's protocol.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@skip_bad_option
@stretch_contrast_option
@dialect_option
def evaluate(
    arguments: tuple[Model, str],
    split: str | None,
    names: str | None,
    coco: bool,
    as_json: bool,
    skip_bad: bool,
    stretch_contrast: bool,
    dialect: str,
) -> None:
    """Measure a detector's mAP on labelled images.

    DATA is a Darknet .data file or list, a YOLO folder or data.yaml, a Pascal VOC folder, or COCO's JSON.
    """
    given, data = arguments
    model = given.detector(names, dialect)
    console = errors()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Checking the data", total=None)

        def advance(done: int, total: int) -> None:
            bar.update(task, description="Detecting", completed=done, total=total)

        result = jdl.evaluate(
            model,
            data,
            split=split,
            coco=coco,
            skip_bad=skip_bad,
            on_picture=advance,
            stretch_contrast=stretch_contrast,
            log=functools.partial(say, console=console),
        )
    print(json.dumps(_as_dict(result)) if as_json else _as_text(result))


def _as_dict(result: "jdl.Evaluation") -> dict[str, Any]:
    rows = zip(result.names, result.objects, result.ap50, strict=True)
    classes = [{"name": name, "objects": objects, "ap50": ap} for name, objects, ap in rows]
    scores = {key: getattr(result, key) for key in ("map50", "map50_present", "protocol", "pictures")}
    return scores | {"classes": classes} | ({"coco": result.coco._asdict()} if result.coco else {})


def _as_text(result: "jdl.Evaluation") -> str:
    columns = {"class": result.names, "objects": result.objects, "AP@0.5": [f"{ap:.3f}" for ap in result.ap50]}
    lines = [f"mAP@0.5 {result.map50:.4f}  ({result.protocol})"]
    if absent := result.objects.count(0):
        lines.append(
            f"  Classes without objects ({absent}) count as 0. Over the rest it is {result.map50_present:.4f}."
        )
    if coco := result.coco:
        columns["COCO AP"] = ["-" if ap is None else f"{ap:.3f}" for ap in coco.ap]
        lines.append(f"COCO mAP {coco.map:.4f}, at 0.5 {coco.map50:.4f}, at 0.75 {coco.map75:.4f}  ({coco.protocol})")
    cells = table(list(columns), zip(*columns.values(), strict=True), "lrrr", "  ")
    return "\n".join([f"{printable(result.source)}: {counted(result.pictures, 'image')}", cells, "", *lines])
