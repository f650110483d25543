"""Options that several commands share."""

import click

from jdl._base.dialects import DIALECTS

dialect_option = click.option(
    "--dialect", type=click.Choice(DIALECTS), default=DIALECTS[0], help="The fork of Darknet to follow."
)
skip_bad_option = click.option("--skip-bad", is_flag=True, help="Leave out images with faults instead of stopping.")
stretch_contrast_option = click.option(
    "--stretch-contrast", is_flag=True, help="Spread each 16-bit image's values over the whole range."
)


def height_and_width(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    sides = [] if text is None else text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() and len(side) < 10 for side in sides):
        raise click.BadParameter("write one number, or WIDTHxHEIGHT")
    return (int(sides[-1]), int(sides[0])) if sides else None
