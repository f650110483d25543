"""The versions of jdl's stored formats, and the steps that bring each old one up to date.

A reader calls `upgraded` and then knows only the present version. To change a format, append a step here, and add a
folder to tests/data/formats.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jdl._base.errors import JdlError, WeightsError

Json = dict[str, Any]


class StoredFormat(NamedTuple):
    steps: tuple[Callable[[Json], None], ...]  # The first changes version 1 into 2, in place.
    error: type[JdlError] = JdlError

    @property
    def version(self) -> int:
        return len(self.steps) + 1

    def upgraded(self, content: Json, version: object, path: object) -> Json:
        if str(version) not in map(str, range(1, self.version + 1)):
            raise self.error(f"{path}: has format {version}, and this jdl reads formats 1 to {self.version}")
        for step in self.steps[int(str(version)) - 1 :]:
            step(content)
        return content


def _only_additions(content: Json) -> None:
    """The next version can hold more, and reads this one as it is."""


def _tensors_2(header: Json) -> None:
    """Version 1 held only Params and BatchStats."""
    header["has_every_variable"] = False


def _tensors_3(header: Json) -> None:
    """Only the YOLOs kept their spec. A model with names came from a run or from `load`, and so was in eval mode."""
    model = header["model"]
    model |= {"spec": (model.get("architecture") or {}).pop("spec", None), "in_eval_mode": bool(model.get("names"))}


def _checkpoint_3(record: Json) -> None:
    """Checkpoints were Orbax's folders. Their list of the run's data had a field for the first release's hashes."""
    record.get("inputs", {}).pop("label_hashes", None)


def _wins_2(table: Json) -> None:
    """Each kind of device had one family of kernels."""
    for kind, won in table["devices"].items():
        for win in won.values():
            win["kernels"] = "tpu" if kind.startswith("TPU") else "triton"


TENSORS = StoredFormat((_tensors_2, _tensors_3, _only_additions), WeightsError)  # 4 may hold arrays as int8.
CHECKPOINTS = StoredFormat((_only_additions, _checkpoint_3))  # 2 added the starting model's scores.
METRICS = StoredFormat((_only_additions,))  # 2 added start_map50.
WINS = StoredFormat((_wins_2,))
