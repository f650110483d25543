"""The part of old checkpoints' migration that needs the run's files and data; see `jdl._base.migrations`."""

import contextlib
import dataclasses
import json
import warnings
from pathlib import Path

import numpy as np

from jdl._base.errors import JdlError, JdlWarning, warn
from jdl._base.extras import require
from jdl._base.migrations import Json
from jdl._modules.trainable import trainable
from jdl.data import Dataset
from jdl.models.loading import load
from jdl.training._inputs import Inputs, Sets, held_out
from jdl.training._record import hashed


def orbax_folders(folder: Path) -> list[Path]:
    """Lists the checkpoints of versions 1 and 2."""
    return list(folder.glob("[0-9]" * 6))


def read_orbax(path: Path) -> tuple[dict[str, np.ndarray], Json]:
    orbax = require("orbax.checkpoint", "train")
    alone = {"multiprocessing_options": orbax.options.MultiprocessingOptions(primary_host=0, active_processes={0})}
    with orbax.Checkpointer(orbax.PyTreeCheckpointHandler(**alone), **alone) as checkpointer:
        arrays = checkpointer.restore(path.absolute() / "arrays")
    record = json.loads((path / "record" / "metadata").read_bytes())
    if "inputs" not in record:
        record["first_release"] = _first_release_inputs(record["run"]["identity"], path.parent.parent)
    return arrays, record


def inputs_of(record: Json) -> Inputs:
    return Inputs(**record["inputs"]) if "inputs" in record else _FirstReleaseInputs(**record["first_release"])


def _first_release_inputs(identity: Json, run: Path) -> Json:
    """Its checkpoints hold a hash of each set's labels. The run's other files have its classes and anchors."""
    inputs: Json = {"label_hashes": [identity["training set"], identity["validation set"]]}
    if (run / "names.txt").is_file():
        inputs["names"] = (run / "names.txt").read_text("utf-8", "replace").splitlines()
    with contextlib.suppress(JdlError), warnings.catch_warnings(action="ignore", category=JdlWarning):
        inputs["anchors"] = trainable(load(run / "best.cfg")).anchors()
    return inputs


@dataclasses.dataclass(frozen=True)
class _FirstReleaseInputs(Inputs):
    label_hashes: list[str] = dataclasses.field(default_factory=list)

    def same_sets(self, training: Dataset, validation: Dataset | None, skip_bad: bool) -> tuple[Dataset, Dataset]:
        """That release held images out if it missed the key of the validation split."""
        for sets in ((training, validation or training), (training, training)):
            if self._matches(sets):
                return sets
        if self._matches(sets := held_out(training)):
            return sets
        change = "its images or labels are not those that the run began with"
        if not skip_bad:
            raise JdlError(
                f"{training.source}: cannot resume, as {change}. To go on with them, add --skip-bad (skip_bad=True)"
            )
        leak = "" if validation else ", so some that are now held out may have been trained on"
        warn(training.source, change + leak)
        return sets if validation is None else (training, validation)

    def continued(self, sets: Sets, anchors: dict[str, str]) -> Inputs:
        return Inputs.of(sets, anchors)

    def _matches(self, sets: tuple[Dataset, Dataset]) -> bool:
        labels = ([(each.boxes.tobytes(), each.labels.tobytes()) for each in dataset.examples] for dataset in sets)
        return list(map(hashed, labels)) == self.label_hashes
