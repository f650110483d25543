"""Checkpoints by orbax: arrays and a JSON record, in a folder that gets its name only once it is whole."""

import contextlib
import logging
import shutil
import sys
import time
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jdl._base.errors import JdlError, JdlWarning
from jdl._base.extras import require
from jdl.training._earlier_formats import from_format_1

FORMAT = 2
_KEPT = 2


class Checkpoints:
    """Used by the first host alone, with NumPy arrays, so that the hosts need no shared disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._orbax = require("orbax.checkpoint", "train")

    def _checkpointer(self) -> Any:
        orbax = self._orbax
        alone = orbax.options.MultiprocessingOptions(primary_host=0, active_processes={0})
        handlers = orbax.DefaultCheckpointHandlerRegistry()
        arrays = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone)
        record = orbax.JsonCheckpointHandler(multiprocessing_options=alone)
        for kind in (orbax.args.PyTreeSave, orbax.args.PyTreeRestore):
            handlers.add("arrays", kind, arrays)
        for kind in (orbax.args.JsonSave, orbax.args.JsonRestore):
            handlers.add("record", kind, record)
        options = orbax.CompositeOptions(multiprocessing_options=alone)
        handler = orbax.CompositeCheckpointHandler(handler_registry=handlers, composite_options=options)
        return orbax.Checkpointer(handler, multiprocessing_options=alone)

    def _whole(self) -> list[Path]:
        """Lists the complete checkpoints, newest first."""
        found = [path for path in self._folder.glob("*") if path.name.isdecimal()]
        return sorted(found, key=lambda path: -int(path.name))

    def save(self, arrays: Any, record: dict[str, Any]) -> None:
        args = self._orbax.args
        earlier = self._whole()
        leaves = {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(arrays)) if np.size(leaf)}
        record = {"format": FORMAT, "checksums": _checksums(leaves)} | record
        content = args.Composite(arrays=args.PyTreeSave(leaves), record=args.JsonSave(record))
        path = self._folder / f"{int(earlier[0].name) + 1 if earlier else 1:06}"
        try:
            self._folder.mkdir(exist_ok=True)
            self._remove(earlier[_KEPT - 1 :])  # first, as the disk may be nearly full
            with _one_error_only(), self._checkpointer() as checkpointer:
                checkpointer.save(path, content)
        except Exception as error:  # orbax and tensorstore raise many kinds
            self._remove([])
            rest = "Make room and resume: the earlier checkpoint is whole" if earlier else "Make room and resume"
            raise JdlError(f"{path}: the checkpoint cannot be written: {_cause(error)}. {rest}") from None

    def _remove(self, paths: list[Path]) -> None:
        """Removes these checkpoints, and whatever failed attempts have left."""
        for path in paths:
            path.rename(path.with_name(f"{path.name}.old"))
        for path in self._folder.glob("[0-9]*.*"):
            shutil.rmtree(path, ignore_errors=True)

    def inputs(self) -> dict[str, Any]:
        """What the run began with. All its checkpoints agree on that, so the first that can be read will do."""
        for path in self._whole():
            with contextlib.suppress(Exception), _one_error_only(), self._checkpointer() as checkpointer:
                return self._record(path, checkpointer)["inputs"]  # `latest` reports what is wrong with one
        return {}

    def _record(self, path: Path, checkpointer: Any) -> dict[str, Any]:
        args = self._orbax.args
        record = checkpointer.restore(path, args.Composite(record=args.JsonRestore())).record
        if record["format"] == 1:
            return from_format_1(record, self._folder.parent)
        if record["format"] != FORMAT:
            raise JdlError(f"{path}: has format {record['format']}, and this jdl reads formats 1 to {FORMAT}")
        return record

    def latest(self) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
        args = self._orbax.args
        damaged = []
        for path in self._whole():
            try:
                with _one_error_only(), self._checkpointer() as checkpointer:
                    record = self._record(path, checkpointer)
                    arrays = checkpointer.restore(path, args.Composite(arrays=args.PyTreeRestore())).arrays
                if _checksums(arrays) != record["checksums"]:
                    raise ValueError("its arrays are not those that were written")
            except JdlError:
                raise
            except Exception as error:
                damaged.append((path, f"{path}: the checkpoint is damaged: {_cause(error)}"))
                continue
            for other, message in damaged:
                warnings.warn(f"{message}; the one before it is used", JdlWarning, stacklevel=1)
                self._remove([other])
            return arrays, record
        if damaged:
            raise JdlError(damaged[0][1])
        return None


def _checksums(arrays: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(array.tobytes()) for name, array in arrays.items()}


def filled(like: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Puts a checkpoint's arrays back into a tree."""
    leaves, structure = jax.tree.flatten(like)
    shapes = {str(index): np.shape(leaf) for index, leaf in enumerate(leaves) if np.size(leaf)}
    if shapes != {name: np.shape(array) for name, array in arrays.items()}:
        raise JdlError("train: the checkpoint is of another model, optimiser or choice of frozen layers")
    return jax.tree.unflatten(structure, [arrays.get(str(index), leaf) for index, leaf in enumerate(leaves)])


@contextlib.contextmanager
def _one_error_only() -> Iterator[None]:
    """Orbax logs a traceback of what it raises, and arrays still under way then report to a closed event loop."""
    hook = sys.unraisablehook
    logger = logging.getLogger("absl")
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else hook(event)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    except Exception:
        time.sleep(0.5)
        raise
    finally:
        sys.unraisablehook = hook
        logger.disabled = was_disabled


def _cause(error: Exception) -> str:
    text = " ".join(str(getattr(error, "strerror", None) or error).split())
    known = (each for each in ("No space left on device", "File too large", "Disk quota exceeded") if each in text)
    return next(known, text[:200])
