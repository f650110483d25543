"""A run's checkpoint: its arrays and a JSON record, in one safetensors file that is replaced whole."""

import json
import zlib
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import numpy as np
import safetensors.numpy

from jdl._base.errors import JdlError
from jdl._base.files import make_folder, writing
from jdl._base.migrations import CHECKPOINTS, Json
from jdl.training._old_checkpoints import orbax_folders, read_orbax

T = TypeVar("T")

FILE = "state.safetensors"


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    record: Json

    def filled(self, like: T) -> T:
        """Puts the arrays back into a tree."""
        if _shapes(_numbered(like)) != _shapes(self.arrays):
            raise JdlError("train: the checkpoint is of another model, optimiser or choice of frozen layers")
        leaves, structure = jax.tree.flatten(like)
        return jax.tree.unflatten(structure, [self.arrays.get(str(index), leaf) for index, leaf in enumerate(leaves)])


def write_checkpoint(folder: Path, tree: object, record: Json) -> None:
    arrays = _numbered(tree)
    text = json.dumps({"format": CHECKPOINTS.version, "checksums": _checksums(arrays)} | record)
    arrays["record"] = np.frombuffer(text.encode(), np.uint8)  # A large data set's record would not fit in the header.
    make_folder(folder)
    try:
        with writing(folder / FILE) as file:
            file.write(safetensors.numpy.save(arrays))
    except JdlError as error:
        raise JdlError(f"{error}. Make room and resume: any earlier checkpoint is whole") from None


def checkpoint_in(folder: Path) -> Path | None:
    return folder / FILE if (folder / FILE).exists() else max(orbax_folders(folder), default=None)


def read_checkpoint(folder: Path) -> Checkpoint | None:
    if (path := checkpoint_in(folder)) is None:
        return None
    try:
        arrays, record = read_orbax(path) if path.is_dir() else _read(path)
        record = CHECKPOINTS.upgraded(record, record["format"], path)
        if _checksums(arrays) != record["checksums"]:
            raise ValueError("its arrays are not those that were written")
    except JdlError:
        raise
    except (OSError, ValueError, LookupError, safetensors.SafetensorError) as error:
        raise JdlError(f"{path}: the checkpoint is damaged: {error}") from None
    return Checkpoint(arrays, record)


def _read(path: Path) -> tuple[dict[str, np.ndarray], Json]:
    arrays = safetensors.numpy.load_file(path)
    return arrays, json.loads(arrays.pop("record").tobytes())


def _numbered(tree: object) -> dict[str, np.ndarray]:
    return {
        str(index): np.asarray(leaf, order="C") for index, leaf in enumerate(jax.tree.leaves(tree)) if np.size(leaf)
    }


def _shapes(arrays: dict[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def _checksums(arrays: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(array.tobytes()) for name, array in arrays.items()}
