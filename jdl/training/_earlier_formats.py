"""Brings checkpoints of format 1, which two releases wrote, to the present format.

The second release's lack only the starting model's score. The first release's do not list the run's data either: they
have a hash of each set's labels, and the run's other files have its classes and anchors.
"""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jdl._base.errors import JdlError, JdlWarning, warn
from jdl._modules.trainable import trainable
from jdl.data import Dataset, are_numbers
from jdl.models.loading import load
from jdl.training._inputs import Inputs
from jdl.training._record import hashed

Pair = tuple[Dataset, Dataset]


def from_format_1(record: dict[str, Any], run: Path) -> dict[str, Any]:
    """Such a run trained everything at the full rate, as for a model that knows nothing, and it goes on so."""
    inputs = record.get("inputs")
    if inputs is None:
        inputs = {"label_hashes": [record["run"]["identity"][f"{role} set"] for role in ("training", "validation")]}
        if (run / "names.txt").is_file():
            inputs["names"] = (run / "names.txt").read_text("utf-8", "replace").splitlines()
        with contextlib.suppress(JdlError), warnings.catch_warnings(action="ignore", category=JdlWarning):
            inputs["anchors"] = trainable(load(run / "best.cfg")).anchors()
    return record | {
        "run": record["run"] | {"start_map50": None, "start_ap50": None, "familiarity": 0.0},
        "inputs": inputs,
    }


def missed_names(earlier: Inputs) -> bool:
    """Whether the run has numbers for classes, since the first release did not find every list of them."""
    return bool(earlier.label_hashes and earlier.names and are_numbers(earlier.names))


def sets_by_label_hashes(
    training: Dataset, validation: Dataset | None, held_out: Callable[[Dataset], Pair], earlier: Inputs, skip_bad: bool
) -> Pair:
    """Finds the sets of a run of the first release, which held images out if it missed the validation key."""
    for sets in ((training, validation or training), (training, training)):
        if _label_hashes(sets) == earlier.label_hashes:
            return sets
    if _label_hashes(sets := held_out(training)) == earlier.label_hashes:
        return sets
    change = "its images or labels are not those that the run began with"
    if not skip_bad:
        raise JdlError(
            f"{training.source}: cannot resume, as {change}. To go on with them, add --skip-bad (skip_bad=True)"
        )
    warn(training.source, change + ("" if validation else ", so some that are now held out may have been trained on"))
    return sets if validation is None else (training, validation)


def _label_hashes(sets: Sequence[Dataset]) -> list[str]:
    return [hashed([(each.boxes.tobytes(), each.labels.tobytes()) for each in dataset.examples]) for dataset in sets]
