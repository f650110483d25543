"""Where jdl keeps what it can fetch or compile again."""

import os
from pathlib import Path

from jdl._base.errors import JdlError


def cache_folder() -> Path:
    chosen = os.environ.get("JDL_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jdl")
    try:
        return Path(chosen).expanduser()
    except RuntimeError:
        raise JdlError(f"{chosen}: there is no such home folder; set JDL_CACHE to a folder for downloads") from None
