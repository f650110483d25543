"""jdl export"""

from pathlib import Path

import click

import jdl
from jdl.cli._models import MODEL_HELP, Model, model_and
from jdl.cli._options import dialect_option, height_and_width
from jdl.cli._terminal import printable, working


@click.command(epilog=MODEL_HELP)
@model_and("OUT.onnx")
@click.option(
    "--outputs",
    type=click.Choice(["boxes", "raw"]),
    help="Decoded boxes and scores, or the raw input of each head.  [default: boxes, or raw if there are no heads]",
)
@click.option("--dynamic-batch", is_flag=True, help="Take any number of images, instead of one.")
@click.option("--size", callback=height_and_width, metavar="WxH", help="Input size.  [default: the model's]")
@dialect_option
def export(
    arguments: tuple[Model, str],
    outputs: str | None,
    dynamic_batch: bool,
    size: tuple[int, int] | None,
    dialect: str,
) -> None:
    """Write a model as ONNX, once it matches jdl in ONNX Runtime.

    Its input is float32 NCHW: pixels from 0 to 1 in the model's channel order, with any mean and standard
    deviation applied.
    """
    given, out = arguments
    model = given.load(dialect)
    if Path(out).exists() and any(map(Path(out).samefile, filter(None, given.files()[:2]))):
        raise jdl.JdlError(f"{out}: is one of the model's own files; choose another name")
    with working("Exporting and checking..."):
        error = jdl.export_onnx(model, out, outputs=outputs, dynamic_batch=dynamic_batch, input_shape=size)
    print(f"Wrote {printable(out)}. ONNX Runtime matches jdl to {error:.0e}.")
    spec = model.detector_spec
    height, width, channels = (spec or model).input_shape
    height, width = size or (height, width)
    scaling = f", less the mean {spec.mean}, over {spec.std}" if spec and (spec.mean, spec.std) != (0, 1) else ""
    order = "BGR " if spec and spec.bgr else ""
    print(f"  input   [{'N' if dynamic_batch else 1}, {channels}, {height}, {width}], {order}from 0 to 1{scaling}")
    if outputs != "raw" and spec:
        print("  boxes   x1, y1, x2, y2 in fractions of the input, before NMS")
        detail = "with the background first" if spec.background else "objectness included"
        print(f"  scores  of each class for each box, {detail}")
