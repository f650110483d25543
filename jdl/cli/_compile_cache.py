"""JAX's persistent cache of compiled programs. It is set through the environment, since JAX is not imported yet."""

import contextlib
import glob
import os
import re
from pathlib import Path

from jdl._base.cache import cache_folder
from jdl._base.errors import JdlError

_FOLDER_VARIABLE = "JAX_COMPILATION_CACHE_DIR"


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


def heal(warning: object) -> bool:
    """If the warning is JAX's about a damaged entry, removes it: JAX compiles again, but never writes over one."""
    damaged = re.match("Error reading persistent compilation cache entry for '([^']+)'", str(warning))
    if not damaged or not (folder := _own_folder()) or os.environ.get(_FOLDER_VARIABLE) != str(folder):
        return False
    try:
        for path in folder.glob(f"{glob.escape(damaged[1])}-*"):
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
