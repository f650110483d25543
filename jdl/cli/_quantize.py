"""jdl quantize"""

from pathlib import Path
from typing import Any

import click

import jdl
from jdl.cli._models import MODEL_HELP, GivenModel, model_and
from jdl.cli._options import dialect_option
from jdl.cli._terminal import printable, say


@click.command(epilog=MODEL_HELP, short_help="Round a model to 8-bit integers.")
@model_and("IMAGE...")
@click.option("--out", type=click.Path(path_type=Path), required=True, metavar="FILE", help="A .safetensors file.")
@click.option("--eval", "data", metavar="DATA", help="Also report the mAP on these labelled images, as jdl eval does.")
@click.option(
    "--max-error",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.08,
    help="1 minus the least agreement with the original. A lower one leaves more layers in floats.",
)
@click.option("--max-images", type=click.IntRange(1), default=32, help="Of more images, take so many, evenly spaced.")
@click.option("--names", metavar="FILE", help="Class names for the file; by default the model's own.")
@dialect_option
def quantize(
    arguments: tuple[Any, ...],
    out: Path,
    data: str | None,
    max_error: float,
    max_images: int,
    names: str | None,
    dialect: str,
) -> None:
    """Round a model's convolutions to 8-bit integers, as far as its results allow.

    An IMAGE is a file, or a folder that is searched with all those in it. A few dozen like the ones that the model
    will see are enough, and they need no labels. The other commands take the result as they take any model.
    """
    given: GivenModel = arguments[0]
    _check_destination(out)
    model = given.named(names, dialect)
    if reason := model.model_info().why_no_detector:
        raise jdl.JdlError(reason)
    before = None if data is None else jdl.evaluate(model, data, log=say)  # first, so that a fault in it comes early
    small = jdl.quantize(model, arguments[1:], max_error=max_error, max_images=max_images, log=_print)
    jdl.save(small, out)
    if before and data:
        _print(f"mAP@0.5 on {before.source}: {before.map50:.4f} -> {jdl.evaluate(small, data).map50:.4f}")
    _print(f"Wrote {out}")


def _print(line: str) -> None:
    print(printable(line), flush=True)


def _check_destination(out: Path) -> None:
    from jdl._modules.tensors import stored_facts

    if out.suffix.lower() != ".safetensors":
        raise jdl.JdlError(f"{out}: --out must end in .safetensors; jdl export makes ONNX of that file")
    if not out.parent.is_dir():
        raise jdl.JdlError(f"{out}: there is no folder {out.parent}")
    if out.exists() and not ((facts := stored_facts(out)) and facts.is_quantized):
        raise jdl.JdlError(f"{out}: is there already, and is not a model that jdl quantised; choose another name")
