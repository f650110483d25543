"""Libraries that only some features need, and that are installed as extras."""

import importlib
import importlib.metadata
import shlex
import sys
from typing import Any

from jdl._base.errors import JdlError


def require(module: str, extra: str) -> Any:
    """Imports a module, or says which command installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        command = shlex.join([sys.executable, "-m", "pip", "install", *_requirements(extra)])
        raise JdlError(f"this needs {error.name}, which comes with jdl's {extra!r} extra: {command}") from None


def _requirements(extra: str) -> list[str]:
    """The extra's own packages. Naming jdl would build it again, or fetch the other project of that name."""
    try:
        lines = importlib.metadata.requires("jdl") or []
    except importlib.metadata.PackageNotFoundError:
        lines = []
    return [line.partition(";")[0].strip() for line in lines if f"extra == '{extra}'" in line.replace('"', "'")] or [
        f".[{extra}]"
    ]
