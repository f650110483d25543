"""Writes text in any script, with the fonts that Matplotlib finds."""

import functools
import itertools
import unicodedata
from pathlib import Path

from PIL import ImageDraw, ImageFont, features

from jdl._base.errors import warn

# A font's file, or None for Pillow's own font, which has little beyond ASCII.
Font = Path | None
Colour = str | tuple[int, ...]

_NO_CHARACTER = "\U0010ffff"  # draws a font's box for a missing glyph


def legible(name: str, stand_in: object) -> str:
    """Returns the name on one line. If no installed font can draw it, warns and returns the stand-in."""
    name = "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in ("Cc", "Cs") else each for each in " ".join(name.split())
    )
    if missing := next((each for each in name if not _has(_font_with(each), each)), None):
        glyph = f"U+{ord(missing):04X} {unicodedata.name(missing, '')}".strip()
        warn("names", f"those that no font can draw are shown as numbers; install a Noto font that has {glyph}")
        return str(stand_in)
    if any(map(_needs_shaping, name)) and not features.check("raqm"):
        warn("names", "Pillow cannot join or order the letters of this script; install FriBiDi (libfribidi0 on Debian)")
    return name


def runs(text: str) -> list[tuple[str, Font]]:
    """Splits text where its font must change."""
    fonts = [_font_with(each) for each in text]
    for font in dict.fromkeys(fonts):
        if all(_has(font, each) for each in text):
            return [(text, font)]
    for index in range(1, len(text)):  # marks and spaces stay with the letter before them
        if not text[index].isalpha() and _has(fonts[index - 1], text[index]):
            fonts[index] = fonts[index - 1]
    groups = itertools.groupby(zip(text, fonts, strict=True), lambda pair: pair[1])
    return [("".join(each for each, _ in group), font) for font, group in groups]


def extent(text: str, size: int) -> tuple[float, float]:
    """The width and the height of a line."""
    width = sum(_open(font, size).getlength(part) for part, font in runs(text))
    return width, _open(None, size).getbbox("Ag")[3]


def write(
    pen: ImageDraw.ImageDraw, corner: tuple[float, float], text: str, size: int, colour: Colour, outline: int = 0
) -> None:
    """Draws a line of text from its top left corner."""
    x = corner[0]
    baseline = corner[1] + _open(None, size).getmetrics()[0]
    for part, font in runs(text):
        pen.text((x, baseline), part, colour, _open(font, size), "ls", stroke_width=outline, stroke_fill="black")
        x += _open(font, size).getlength(part)


@functools.cache
def _installed() -> list[Path]:
    """Lists Matplotlib's own DejaVu Sans, and then the system's fonts, with the plain sans-serif ones first."""
    from matplotlib import font_manager  # It is slow to import, and ASCII does not need it.

    paths = [Path(path) for path in font_manager.findSystemFonts() if "LastResort" not in path]  # It draws only boxes.
    paths.sort(key=lambda path: ("Sans" not in path.name, "Regular" not in path.name, len(path.name), path))
    return [Path(font_manager.findfont("DejaVu Sans")), *paths]


@functools.cache
def _font_with(character: str) -> Font:
    return None if character.isascii() else next((path for path in _installed() if _has(path, character)), None)


@functools.cache
def _has(font: Font, character: str) -> bool:
    if character == " " or unicodedata.category(character) == "Cf":  # joiners and the like draw nothing
        return True
    try:
        face = _open(font, 24, ImageFont.Layout.BASIC)
        return bytes(face.getmask(character)) != bytes(face.getmask(_NO_CHARACTER))
    except OSError:  # a damaged font, or one of bitmaps in fixed sizes
        return False


@functools.lru_cache(32)
def _open(font: Font, size: int, layout: ImageFont.Layout | None = None) -> ImageFont.FreeTypeFont:
    if font is None:
        return ImageFont.load_default(size)  # type: ignore[return-value]
    return ImageFont.truetype(font, size, layout_engine=layout)


def _needs_shaping(character: str) -> bool:
    return unicodedata.bidirectional(character) in ("R", "AL") or unicodedata.category(character) in ("Mn", "Mc")
