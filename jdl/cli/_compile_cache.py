"""JAX's persistent cache of compiled programs. It is set through the environment, since JAX is not imported yet."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from jdl._base.cache import cache_folder, trim
from jdl._base.errors import JdlError

_FOLDER_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_ENTRY_NAME = r".+-[0-9a-f]{64}-cache"
_MAX_BYTES = 1 << 30


def _own_folder() -> Path | None:
    with contextlib.suppress(JdlError):  # with no home folder, nothing is kept
        return cache_folder() / "compiled"
    return None


def turn_on() -> None:
    if folder := _own_folder():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.setdefault(_FOLDER_VARIABLE, str(folder))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.03")


def turn_off() -> None:
    """A folder that the user chose stays in force."""
    if os.environ.get(_FOLDER_VARIABLE) == str(_own_folder()):
        del os.environ[_FOLDER_VARIABLE]


@contextlib.contextmanager
def bounded() -> Iterator[None]:
    """Trims the cache if the command added to it. JAX's own limit lists the whole folder at every write."""
    start = time.time()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if (folder := _own_folder()) and folder.stat().st_mtime > start - 2:  # Some disks round times to 2 s.
                trim(folder, _ENTRY_NAME, _MAX_BYTES)
