"""Runs the command in the test's own process."""

from click.testing import CliRunner

from jdl.cli import main


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
