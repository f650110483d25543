"""jdl fetch"""

import click

import jdl
from jdl.cli._models import NAMES_HELP


@click.command(epilog=NAMES_HELP, short_help="Download a published model, and print its paths.")
@click.argument("name")
def fetch(name: str) -> None:
    """Download a model, and print the paths of its cfg and its weights, or of its ONNX file.

    The other commands take a NAME too, so this is for working offline, or with the files themselves.
    """
    print(*jdl.fetch(name)[:-1], sep="\n")
