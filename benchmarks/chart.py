"""Draws the CPU benchmark's rows, with a panel for each network."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from jdl._base.files import writing


def draw(rows: list[dict[str, Any]], threads: int, path: Path) -> None:
    columns = min(3, len(rows))
    lines = math.ceil(len(rows) / columns)
    figure = Figure((1 + 3 * columns, 0.4 + 1.9 * lines), layout="constrained")
    figure.suptitle(f"Milliseconds in float32 on {threads} CPU cores; shorter is faster")
    for index, row in enumerate(rows):
        axes = figure.add_subplot(lines, columns, index + 1)
        names, times = zip(*row["ms"].items(), strict=True)
        edge = 2.6 * min(times[1:])  # a far slower bar is cut here, so that the others can be told apart
        bars = axes.barh(names, [min(ms, edge) for ms in times], color=["#1b6ca8"] + ["#b9c0c7"] * (len(names) - 1))
        axes.bar_label(
            bars, [("… " if ms > edge else "") + f"{ms:.{1 if ms < 100 else 0}f}" for ms in times], padding=3
        )
        axes.set(title=row["network"], xticks=[], xlim=(0, 1.3 * edge))
        axes.tick_params(left=False, labelleft=index % columns == 0)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with writing(path) as file:
        figure.savefig(file, format="png", dpi=90)
