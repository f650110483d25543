"""jdl summary"""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

import jdl
from jdl._base.errors import counted
from jdl.cli._models import MODEL_HELP, GivenModel, model_and
from jdl.cli._options import dialect_option
from jdl.cli._terminal import printable, report, table
from jdl.models.sources import check_options

if TYPE_CHECKING:
    from jdl._modules.summary import Summary
    from jdl.darknet import CfgSummary


@click.command(epilog=MODEL_HELP)
@model_and(needs_weights=False)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of the table.")
@dialect_option
def summary(arguments: tuple[GivenModel], as_json: bool, dialect: str) -> None:
    """List a model's layers. For a cfg, also check that the weights fit it.

    Shapes are height x width x channels. If the weights do not fit, the exit status is 2.
    """
    files = arguments[0].files()
    cfg, weights, _, own_dialect, _ = files
    check_options(files, arguments[0].convention)
    if cfg is None or files.format == "caffe":
        layers = jdl.summarize(arguments[0].load(dialect))
        print(_as_json(layers, None if weights is None else True) if as_json else _as_table(layers))
        return
    found = jdl.darknet.summarize(cfg, weights, dialect=own_dialect or dialect)  # also of a cfg that cannot be loaded
    fits = None if weights is None else found.weights_fault is None
    print(_as_json(found, fits) if as_json else _as_table(found), flush=True)
    for index, layer in enumerate(found.layers):
        if layer.refusal:
            report("warning", f"{cfg}, line {layer.line}: layer {index} [{layer.type}]: {layer.refusal}")
    if found.weights_fault:
        raise jdl.WeightsError(found.weights_fault)
    if fits and not as_json:
        print(f"{printable(weights)} fits.")


def _as_json(found: "Summary | CfgSummary", fits: bool | None) -> str:
    layers = [layer._asdict() for layer in found.layers]
    return json.dumps(found._asdict() | {"layers": layers, "weights_fit": fits})


def _as_table(found: "Summary | CfgSummary") -> str:
    rows = [
        [
            index,
            layer.type if layer.name == index else f"{layer.type} {layer.name}",
            "" if layer.sources == (index - 1,) else ",".join(map(str, layer.sources)),
            _shapes(layer.inputs),
            _shapes([layer.shape]),
            f"{layer.weights_floats:,}" if layer.weights_floats else "",
            f"{layer.flops:,}" if layer.flops else "",
        ]
        for index, layer in enumerate(found.layers)
    ]
    totals = (
        f"{counted(len(rows), 'layer')}, {found.weights_floats:,} parameters "
        f"({4 * found.weights_floats / 1e6:,.2f} MB), {found.flops / 1e9:,.3f} GFLOPs for one image"
    )
    return f"{table(['layer', 'type', 'from', 'input', 'output', 'parameters', 'FLOPs'], rows, 'rllrrrr')}\n\n{totals}"


def _shapes(shapes: Sequence[Sequence[int]]) -> str:
    """Sources of one height and width share them: 13x13x(256,512)."""
    if len(set(shapes)) > 1 and len({shape[:2] for shape in shapes}) == 1 and {*map(len, shapes)} == {3}:
        return f"{shapes[0][0]}x{shapes[0][1]}x({','.join(str(shape[2]) for shape in shapes)})"
    return ", ".join(dict.fromkeys("x".join(map(str, shape)) for shape in shapes))
