"""The `jdl` command. Results go to stdout; progress, warnings and errors to stderr."""

import io
import sys
import warnings
from typing import Any

import click

from jdl._base.errors import JdlWarning
from jdl.cli import _compare, _compile_cache, _demo, _detect, _eval, _export, _fetch, _quantize, _summary, _train
from jdl.cli._exits import exit_statuses
from jdl.cli._terminal import report

_COMMANDS = [
    _detect.detect,
    _summary.summary,
    _compare.compare,
    _export.export,
    _eval.evaluate,
    _train.train,
    _quantize.quantize,
    _fetch.fetch,
    _demo.demo,
]


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().main(*arguments, **options)
        except OSError as error:  # Click could not print a usage error.
            with exit_statuses():
                raise error

    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        with exit_statuses():  # --help prints from here
            return super().make_context(*arguments, **options)

    def invoke(self, context: click.Context) -> Any:
        with exit_statuses(), _compile_cache.bounded(), warnings.catch_warnings():
            warnings.simplefilter("default", JdlWarning)
            warnings.showwarning = _show_warning
            return super().invoke(context)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    report("warning", message)


@click.group(
    cls=_Commands,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="jdl")
def main() -> None:
    """Run, inspect, export and train detectors on JAX."""
    _compile_cache.turn_on()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no reason to stop
