"""The precision-recall curves and the confusion matrix, as PNG files. Lengths are in inches."""

import collections
import functools
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jdl._images import fonts
from jdl.evaluation._darknet import by_class
from jdl.evaluation._report import Report
from jdl.evaluation._thresholds import Curve, OperatingPoint

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MAX_CLASSES = 100  # in a figure
_MAX_IN_LEGEND = 8  # More classes get a small plot each.
_COLUMNS = 10
_MAX_NAME = 22  # widths of an "n"
_LIMITS = {"xlim": (0, 1.02), "ylim": (0, 1.02)}


def plot_curves(report: Report) -> bytes:
    result = report.evaluation
    present = [label for label, count in enumerate(result.objects) if count]
    shown = sorted(sorted(present, key=lambda label: -result.objects[label])[:_MAX_CLASSES])
    rows_of = by_class(report.rows, len(result.names))
    curves = {label: Curve.of(rows_of[label], result.objects[label]) for label in shown}
    grid_rows = 0 if len(shown) <= _MAX_IN_LEGEND else -(-len(shown) // _COLUMNS)
    figure = _figure(14, 5.1 + (0.5 + 1.45 * grid_rows if grid_rows else 0))

    overall = Curve.of(report.rows, sum(result.objects))
    _plot_thresholds(_axes(figure, 0.7, 0.5, 5, 4), overall, result.overall)
    axes = _axes(figure, 6.5, 0.5, 4.2, 4)
    axes.set(title="Precision and recall; a dot marks the best F1", xlabel="recall", ylabel="precision", **_LIMITS)
    axes.grid(alpha=0.3)
    entries = {_plot_curve(axes, overall, result.overall, "black", 2.5): "all classes together"}
    if grid_rows:
        which = "Each class" if shown == present else f"The {len(shown)} classes with the most objects"
        title = f"{which}: precision (up) against recall (across), both from 0 to 1; n counts its objects"
        figure.text(0.5, 1 - 5.4 / figure.get_figheight(), title, ha="center", size=12)
    for place, (label, curve) in enumerate(curves.items()):
        point = result.per_class[label]
        if grid_rows:
            small = _axes(figure, 0.2 + 1.37 * (place % _COLUMNS), 5.95 + 1.45 * (place // _COLUMNS), 1.25, 1)
            small.set(xticks=[], yticks=[], xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
            _plot_curve(small, curve, point, "C0", 1.2)
            if point.threshold is None:
                small.text(0.5, 0.5, "no hit", ha="center", va="center", size=8.5, color="grey")
            title = f"{_name(report, label, 18)}\nAP {result.ap50[label]:.2f}, n = {curve.objects:,}"
            small.set_title(title, y=1, pad=3, size=8.5, **_as_text(title))
        else:
            line = _plot_curve(axes, curve, point, f"C{place}", 1.5)
            entries[line] = f"{_name(report, label)}: AP {result.ap50[label]:.3f}"
    # The texts are set afterwards, as Matplotlib leaves out a label that starts with an underscore.
    legend = axes.legend(entries, ["-"] * len(entries), loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    for text, entry in zip(legend.get_texts(), entries.values(), strict=True):
        text.set(text=entry, **_as_text(entry))
    return _png(figure)


def _plot_curve(axes: "Axes", curve: Curve, best: OperatingPoint, colour: str, width: float) -> "Line2D":
    # From recall 0, so that the first point shows as a line. Each precision holds over the recall that it added.
    recall = np.r_[curve.recall[:1] * 0, curve.recall]
    precision = np.r_[curve.precision[:1], curve.precision]
    [line] = axes.plot(recall, precision, color=colour, linewidth=width, drawstyle="steps-pre")
    if best.threshold is not None:
        axes.plot(best.recall, best.precision, "o", color=colour, markersize=3 * width + 1, zorder=3)
    return line


def _plot_thresholds(axes: "Axes", curve: Curve, best: OperatingPoint) -> None:
    for label, values, style in (
        ("precision", curve.precision, "--"),
        ("recall", curve.recall, ":"),
        ("F1", curve.f1, "-"),
    ):
        # A threshold below a score keeps it, down to the next score.
        points = np.append(curve.scores, curve.scores[-1:] * 0), np.append(values, values[-1:])
        axes.plot(*points, style, color="black", label=label, drawstyle="steps-post")
    title = "No threshold gives a hit"
    if best.threshold is not None:
        title = f"All classes: the best F1 is {best.f1:.3f}, at threshold {best.threshold}"
        axes.axvline(best.threshold, color="grey", linewidth=1, label="best threshold")
    axes.set(title=title, xlabel="score threshold", **_LIMITS)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower center", ncols=2)


def plot_confusion(report: Report) -> bytes:
    confusion = report.evaluation.confusion
    errors = collections.Counter[int]()
    for (truth, detected), count in confusion.items():
        errors.update({label: count * (truth != detected) for label in (truth, detected) if label is not None})
    shown = sorted(label for label, _ in errors.most_common(_MAX_CLASSES))
    counts = np.array([[confusion.get((truth, each), 0) for each in (*shown, None)] for truth in (*shown, None)])
    shares = counts / counts.sum(1, keepdims=True).clip(1)

    size = 8 if len(shown) > 20 else 11  # of the type, in points
    cell = max(4.5 / len(counts), size / 72 * max(1.6, 0.66 * len(str(counts.max()))))
    side = cell * len(counts)
    names = [_name(report, label) for label in shown]
    margin = 0.6 + max(fonts.extent(name, size)[0] for name in (*names, "(not detected)")) / 72 * 1.1
    figure = _figure(margin + side + 1.2, 0.6 + side + margin)
    axes = _axes(figure, margin, 0.6, side, side)
    image = axes.imshow(shares, "Blues", vmin=0, vmax=1, interpolation="none")
    figure.colorbar(image, _axes(figure, margin + side + 0.2, 0.6, 0.2, min(side, 4.5)), label="share of the row")
    title = f"Counts at threshold {report.threshold}"
    if len(shown) < len(errors):
        title += f", among the {len(shown)} classes with the most errors"
    axes.set(title=title, xlabel="detected class", ylabel="true class")
    axes.set_xticks(range(len(counts)), [*names, "(not detected)"], rotation=90, size=size, **_as_text("".join(names)))
    axes.set_yticks(range(len(counts)), [*names, "(no object)"], size=size, **_as_text("".join(names)))
    edges = np.arange(len(shown)) + 0.5
    colours = ["0.88"] * (len(shown) - 1) + ["0.3"]
    axes.hlines(edges, -0.5, len(shown) + 0.5, colours, linewidth=0.6)
    axes.vlines(edges, -0.5, len(shown) + 0.5, colours, linewidth=0.6)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", size=size, color=colour)
    return _png(figure)


def _name(report: Report, label: int, limit: int = _MAX_NAME) -> str:
    """Long names are cut in the middle, since they often differ only at one end."""
    name = fonts.legible(report.evaluation.names[label], label)
    if fonts.extent(name, 10)[0] <= fonts.extent("n" * limit, 10)[0]:
        return name
    half = int(len(name) * fonts.extent("n" * (limit - 2), 10)[0] / fonts.extent(name, 10)[0]) // 2
    return f"{name[:half]}…{name[len(name) - half :]}"


def _as_text(text: str) -> dict[str, Any]:
    """The properties that draw a user's text as it is written, with the fonts that it needs."""
    families = [_family(font) for _, font in fonts.runs(text.replace("\n", " ")) if font]
    return {"family": list(dict.fromkeys(["DejaVu Sans", *families])), "parse_math": False, "usetex": False}


@functools.cache
def _family(font: Path) -> str:
    """Matplotlib's own list of fonts is cached, and lacks those that were installed since."""
    from matplotlib import font_manager

    font_manager.fontManager.addfont(font)
    return font_manager.get_font(font).family_name


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # It is slow to import.

    return Figure(figsize=(width, height), layout="none")  # type: ignore[arg-type]


def _axes(figure: "Figure", left: float, top: float, width: float, height: float) -> "Axes":
    across, down = figure.get_size_inches()
    return figure.add_axes((left / across, 1 - (top + height) / down, width / across, height / down))


def _png(figure: "Figure") -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    return file.getvalue()
