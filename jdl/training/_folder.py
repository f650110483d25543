"""The files of a run."""

import contextlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import filelock
from PIL import Image

from jdl._base.errors import JdlError
from jdl._base.files import make_folder, name_lines, writing
from jdl._base.migrations import METRICS, Json
from jdl.evaluation import REPORT_FILES, Report, write_report
from jdl.training._checkpoints import FILE, checkpoint_in
from jdl.training._old_checkpoints import orbax_folders
from jdl.training._plot import plot

_RESULTS = "best.cfg best.weights last.weights best.safetensors last.safetensors metrics.json metrics.png".split()
_AT_THE_END = ["best.onnx", *(f"report/{name}" for name in REPORT_FILES)]
_RESULTS += _AT_THE_END


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"

    def check(self, names: Sequence[str] | None, resume: bool, overwrite: bool) -> None:
        """Raises if a run would replace anything unasked."""
        found = [name for name in (*_RESULTS, "checkpoints") if (self.path / name).exists()]
        if (
            names
            and (self.path / "names.txt").is_file()
            and (self.path / "names.txt").read_bytes() != name_lines(names)
        ):
            found.append("names.txt")
        if found and not (resume or overwrite):
            raise JdlError(
                f"{self.path}: holds a run already ({found[0]}). Go on with it with --resume, replace it with "
                "--overwrite, or choose another folder"
            )
        if resume and found and not checkpoint_in(self.checkpoints):
            lost = [name for name in found if name != "checkpoints"]
            if lost:
                raise JdlError(f"{self.path}: has {lost[0]} but no checkpoint to resume from; --overwrite starts anew")

    def claimed(self) -> contextlib.AbstractContextManager[object]:
        """Locks the folder against other runs. The system releases the lock however the process ends."""
        make_folder(self.path)
        try:
            return filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise JdlError(f"{self.path}: another run is writing to this folder") from None
        except OSError as error:
            raise JdlError(f"{self.path}: cannot be written: {error.strerror}") from None

    def clear(self) -> None:
        """Removes a run's own files, and nothing else."""
        try:
            for path in orbax_folders(self.checkpoints):
                shutil.rmtree(path)
            for name in (*_RESULTS, f"checkpoints/{FILE}"):
                (self.path / name).unlink(missing_ok=True)
        except OSError as error:
            raise JdlError(f"{error.filename}: cannot be removed: {error.strerror}") from None

    def write_start(self, names: Sequence[str], batches: Image.Image) -> None:
        with writing(self.path / "names.txt") as file:
            file.write(name_lines(names))
        with writing(self.path / "batches.jpg") as file:
            batches.save(file, "JPEG", quality=90)

    def write_report(self, report: Report) -> None:
        write_report(report, self.path / "report")

    def remove_final_files(self) -> None:
        """They are written only when a run ends, and would be stale once it goes on."""
        for name in _AT_THE_END:
            (self.path / name).unlink(missing_ok=True)

    def write_metrics(self, history: list[Json], names: Sequence[str], protocol: str, facts: Json) -> None:
        content = {"format": METRICS.version, "protocol": protocol, "names": list(names), **facts, "history": history}
        with writing(self.path / "metrics.json") as file:
            file.write(json.dumps(content).replace('{"step"', '\n{"step"').encode() + b"\n")
        if history:
            with writing(self.path / "metrics.png") as file:
                plot(history, facts.get("start_map50")).savefig(file, format="png")
