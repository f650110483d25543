"""Where jdl keeps what it can fetch or compile again."""

import contextlib
import os
import re
from pathlib import Path

import platformdirs

from jdl._base.errors import JdlError


def cache_folder() -> Path:
    try:
        return Path(os.environ.get("JDL_CACHE") or platformdirs.user_cache_dir("jdl", appauthor=False)).expanduser()
    except RuntimeError:
        raise JdlError("there is no such home folder; set JDL_CACHE to a folder for downloads") from None


def trim(folder: Path, entry_name: str, max_bytes: int) -> None:
    """Removes the entries used longest ago until the rest fit. Only files whose names match `entry_name` count."""
    total = 0
    with contextlib.suppress(OSError):  # Another process may be trimming too.
        entries = [(path.stat(), path) for path in folder.iterdir() if re.fullmatch(entry_name, path.name)]
        for status, path in sorted(entries, key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
            total += status.st_size
            if total > max_bytes:
                path.unlink()
