"""jdl compare"""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click

import jdl
from jdl._base.errors import some
from jdl.cli._models import MODEL_HELP, model_and
from jdl.cli._options import dialect_option
from jdl.cli._terminal import table, working

_DIFFERS = 1


@click.command(epilog=MODEL_HELP, short_help="Check each layer against another runtime.")
@model_and("[DUMP]")
@click.option("--tolerance", type=float, default=1e-4, help="Largest |jdl - dump| / (1 + |dump|) that matches.")
@click.option(
    "--layout",
    type=click.Choice(["NCHW", "NHWC"], case_sensitive=False),
    help="Layout of arrays whose shape is ambiguous.  [default: the one that matches more layers]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of the table.")
@dialect_option
def compare(arguments: Sequence[Any], tolerance: float, layout: str | None, as_json: bool, dialect: str) -> None:
    """Check each layer against another runtime's dump, and explain what differs.

    DUMP is a .npz with the arrays input, layer_0, layer_1 and so on, or a folder of raw float32 files named like
    input.bin and layer0_out.bin. Other models' layers have the names that jdl summary shows. Layers may be left
    out. An ONNX file needs no DUMP: it is checked against ONNX Runtime. If a layer differs, the exit status is 1.
    """
    given, *dump = arguments
    model = given.load(dialect)
    with working("Comparing..."):
        found = jdl.compare(model, *dump, tolerance=tolerance, layout=layout)
    print(_as_json(found) if as_json else "\n".join(_as_text(found, len(jdl.summarize(model).layers), tolerance)))
    sys.exit(0 if found.matches else _DIFFERS)


def _as_json(found: "jdl.Comparison") -> str:
    layers = [row._asdict() | {"error": row.error if math.isfinite(row.error) else None} for row in found.layers]
    first = found.first_difference and found.first_difference.layer
    return json.dumps({"matches": found.matches, "first_difference": first, "layout": found.layout, "layers": layers})


def _as_text(found: "jdl.Comparison", total: int, tolerance: float) -> Iterator[str]:
    rows = [
        [row.layer, row.type, "x".join(map(str, row.shape[1:])), f"{row.error:.1e}", "ok" if row.matches else "DIFFERS"]
        for row in found.layers
    ]
    yield table(["layer", "type", "output", "error", ""], rows, "rlrrl") + "\n"
    wrong = [row for row in found.layers if not row.matches]
    count = f"{len(rows) - len(wrong)} of {len(rows)} layers match within {tolerance:g}, read as {found.layout}."
    yield count + (f" The other {total - len(rows)} were not compared." if total > len(rows) else "")
    if not wrong:
        return
    yield f"The first that differs is layer {wrong[0].layer} [{wrong[0].type}]."
    if wrong[0].unchecked:
        yield f"The dump lacks {_layers(wrong[0].unchecked)} before it, so the fault may lie there."
    for cause in dict.fromkeys(row.cause for row in wrong):
        layers = _layers([row.layer for row in wrong if row.cause == cause])
        yield f"L{layers[1:]}: {cause or 'none of the usual causes was found'}."


def _layers(indices: Sequence[Any]) -> str:
    """Formats a list of layers, as in "layers 0-3, 7"."""
    present = set(indices)
    if isinstance(indices[0], str):
        return f"layer{'s' * (len(indices) > 1)} {some(indices, 6)}"
    starts, ends = ([index for index in indices if index + step not in present] for step in (-1, 1))
    runs = (str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
    return f"layer{'s' * (len(indices) > 1)} {', '.join(runs)}"
