"""The loss and the validation mAP of a run, as a figure."""

from typing import TYPE_CHECKING

from jdl._base.migrations import Json

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(history: list[Json], start_map50: float | None) -> "Figure":
    from matplotlib.figure import Figure  # It is slow to import.

    figure = Figure(figsize=(10, 3.8))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.13, top=0.91)
    losses, scores = figure.subplots(1, 2, sharex=True)
    for term in history[0]["loss"]:
        losses.plot([row["step"] for row in history], [row["loss"][term] for row in history], label=term)
    losses.set(title="Training loss", xlabel="step", yscale="log", xlim=(0, None))
    losses.legend()
    validated = [row for row in history if "map50" in row]
    validated = validated if start_map50 is None else [{"step": 0, "map50": start_map50}, *validated]
    best = f", best {max(row['map50'] for row in validated):.3f}" if validated else ""
    scores.plot([row["step"] for row in validated], [row["map50"] for row in validated], "o-")
    scores.set(title=f"Validation mAP@0.5{best}", xlabel="step", ylim=(0, 1.02))
    for axes in (losses, scores):
        axes.grid(alpha=0.3)
    return figure
