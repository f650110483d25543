"""The `jdl` command. Results go to stdout; progress, warnings and errors to stderr."""

import contextlib
import io
import os
import sys
import warnings
from typing import Any

import click

from jdl._cache import cache_folder
from jdl._errors import JdlError, JdlWarning
from jdl.cli import _compare, _demo, _detect, _eval, _export, _fetch, _summary, _train
from jdl.cli._terminal import BAD_INPUT, report

_COMMANDS = [
    _detect.detect,
    _summary.summary,
    _compare.compare,
    _export.export,
    _eval.evaluate,
    _train.train,
    _fetch.fetch,
    _demo.demo,
]


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("default", JdlWarning)
            warnings.showwarning = lambda message, *_, **__: report("warning", message)
            try:
                return super().invoke(context)
            except JdlError as error:
                report("error", error)
            except OSError as error:  # even asking whether a path exists fails if it is too long or out of reach
                if error.filename is None:
                    raise
                report("error", f"{error.filename}: {error.strerror}")
            sys.exit(BAD_INPUT)


@click.group(
    cls=_Commands,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="jdl")
def main() -> None:
    """Run, inspect, export and train Darknet detectors on JAX."""
    _keep_compiled_programs()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no reason to stop


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, through the environment since JAX is not imported yet."""
    folder = cache_folder() / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.03")
