"""The MODEL arguments of the benchmarks: a file, a name, a run's folder, CFG,WEIGHTS, or FILE:FAMILY."""

from pathlib import Path
from typing import NamedTuple

import jdl
from jdl._base.detector import info_of
from jdl._imported.families import FAMILIES


class Source(NamedTuple):
    files: list[str]
    family: str | None
    model: jdl.Model

    @property
    def input_shape(self) -> tuple[int, ...]:
        if (shape := info_of(self.model).input_shape) is None:
            raise jdl.JdlError(f"{self.files[0]}: the model has no input size of its own")
        return tuple(shape)

    def as_onnx(self, folder: Path) -> Path:
        """Returns its own ONNX file, or else exports its raw outputs to the folder."""
        if self.files[0].endswith(".onnx"):
            return Path(self.files[0])
        jdl.export_onnx(self.model, folder / "net.onnx", outputs="raw")
        return folder / "net.onnx"


def load(text: str) -> Source:
    has_family = text.endswith(tuple(f":{each}" for each in FAMILIES))
    source, _, family = text.rpartition(":") if has_family else (text, "", "")
    files = source.split(",")
    return Source(files, family or None, jdl.load(*files, family=family or None))
