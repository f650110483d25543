"""jdl export"""

from pathlib import Path

import click

import jdl
from jdl._base.formats import foreign_format
from jdl.cli._models import MODEL_HELP, GivenModel, model_and
from jdl.cli._options import dialect_option, height_and_width
from jdl.cli._terminal import printable, working

_EXTRAS = {
    "segment": "coefficients, whose product with the output prototypes [N, h, w, M] is the logits of a box's mask",
    "pose": "keypoints, as x and y in fractions of the input, with any confidence",
    "obb": "xywhr, the centre and size in the input's pixels, and the angle in radians",
}


@click.command(epilog=MODEL_HELP)
@model_and("OUT.onnx")
@click.option(
    "--outputs",
    type=click.Choice(["boxes", "raw"]),
    help="Decoded boxes and scores, or the raw input of each head.  [default: boxes, or raw if there are no heads]",
)
@click.option("--dynamic-batch", is_flag=True, help="Take any number of images, instead of one.")
@click.option("--size", callback=height_and_width, metavar="N|WxH", help="Input size; by default the model's.")
@click.option("--names", metavar="FILE", help="Class names for the file's metadata; by default the model's own.")
@click.option("--nms", is_flag=True, help="End the boxes with NMS.")
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    help="With --nms, keep scores above this.  [default: the model's, or 0.25]",
)
@click.option(
    "--iou",
    type=click.FloatRange(0, 1),
    help="With --nms, the overlap that drops a box.  [default: the model's, or 0.45]",
)
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float16"]),
    default="float32",
    help="The network's precision. The input, the decoding and the outputs stay float32.",
)
@dialect_option
def export(
    arguments: tuple[GivenModel, str],
    outputs: str | None,
    dynamic_batch: bool,
    size: tuple[int, int] | None,
    names: str | None,
    nms: bool,
    threshold: float | None,
    iou: float | None,
    dtype: str,
    dialect: str,
) -> None:
    """Write a model as ONNX, once it matches jdl in ONNX Runtime.

    Its input is float32 NCHW: pixels from 0 to 1 in the model's channel order, with any mean and standard
    deviation applied.
    """
    given, out = arguments
    if not nms and (threshold, iou) != (None, None):
        raise click.UsageError("--threshold and --iou need --nms")
    model = given.named(names, dialect)
    if Path(out).exists() and any(map(Path(out).samefile, filter(None, given.files()[:2]))):
        raise jdl.JdlError(f"{out}: is one of the model's own files; choose another name")
    if Path(out).suffix.lower() not in ("", ".onnx") and not Path(out).is_dir() and not foreign_format(out):
        raise jdl.JdlError(f"{out}: jdl exports only ONNX, so the name must end in .onnx")
    with working("Exporting and checking..."):
        error = jdl.export_onnx(
            model,
            out,
            outputs=outputs,
            dynamic_batch=dynamic_batch,
            input_shape=size,
            nms=nms,
            score_threshold=threshold,
            iou_threshold=iou,
            dtype=dtype,
        )
    print(f"Wrote {printable(out)}. ONNX Runtime matches jdl to {error:.0e}.")
    info = model.model_info()
    spec = info.spec
    assert info.input_shape
    height, width, channels = info.input_shape
    height, width = size or (height, width)
    scaling = (
        f", less the mean {_rounded(spec.mean)}, over {_rounded(spec.std)}"
        if spec and (spec.mean, spec.std) != (0, 1)
        else ""
    )
    order = "BGR " if spec and spec.bgr else ""
    pixels = "as the original takes it" if info.why_no_detector else f"{order}from 0 to 1{scaling}"
    print(f"  input   [{'N' if dynamic_batch else 1}, {channels}, {height}, {width}], {pixels}")
    if nms:
        print("  detections  a row for each: image, class, score, and x1, y1, x2, y2 in fractions of the input")
        if spec and spec.task != "detect":
            print(f"              and then its {_EXTRAS[spec.task]}")
    elif outputs is None and (reason := info.why_no_detector):
        print(f"  The outputs are raw, because {printable(reason)}")
    elif outputs != "raw" and spec:
        print(
            f"  boxes   x1, y1, x2, y2 in fractions of the input, {'before NMS' if spec.nms else 'which need no NMS'}"
        )
        detail = "with the background first" if spec.background else "with any objectness included"
        print(f"  scores  of each class for each box, {detail}")
        if spec.task != "detect":
            print(f"  {_EXTRAS[spec.task]}")


def _rounded(numbers: float | tuple[float, ...]) -> str:
    return f"({', '.join(map(_rounded, numbers))})" if isinstance(numbers, tuple) else f"{numbers:.6g}"
