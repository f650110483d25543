"""Finds installed fonts for text in any script, and writes with them."""

import functools
import importlib.util
import itertools
import os
import re
import unicodedata
from pathlib import Path

from PIL import ImageDraw, ImageFont, features

from jdl._base.errors import warn

# A font's file, or None for Pillow's own font, which has few letters beyond ASCII.
Font = Path | None
Colour = str | tuple[int, ...]

_FOLDERS = [
    *("/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts"),
    *("/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts"),
    *("C:/Windows/Fonts", "~/AppData/Local/Microsoft/Windows/Fonts"),
]
_PREFERRED = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "Arial Unicode.ttf", "arial.ttf")
_NO_CHARACTER = "\U0010ffff"  # draws a font's box for a missing glyph
_SCRIPT = re.compile(r"(.+?) (?:SMALL|CAPITAL|LETTER|SYLLAB|CHARACTER|CONSONANT|VOWEL|SIGN|DIGIT)")


def legible(name: str, stand_in: object) -> str:
    """Returns the name on one line. If no installed font can draw it, warns and returns the stand-in."""
    name = "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in ("Cc", "Cs") else each for each in " ".join(name.split())
    )
    if missing := next((each for each in name if not _has(_font_with(each), each)), None):
        warn("names", f"those that no installed font can draw are shown as numbers; install {_needed_for(missing)}")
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
    return width, _open(_font_with("A"), size).getbbox("Ag")[3]


def write(
    pen: ImageDraw.ImageDraw, corner: tuple[float, float], text: str, size: int, colour: Colour, outline: int = 0
) -> None:
    """Draws a line of text from its top left corner."""
    x = corner[0]
    baseline = corner[1] + _open(_font_with("A"), size).getmetrics()[0]
    for part, font in runs(text):
        pen.text((x, baseline), part, colour, _open(font, size), "ls", stroke_width=outline, stroke_fill="black")
        x += _open(font, size).getlength(part)


@functools.cache
def _installed() -> list[Path]:
    """Plain sans-serif fonts come first. Matplotlib's copy of DejaVu serves a system that has no fonts."""
    folders = map(os.path.expanduser, _FOLDERS)  # Path's method raises where there is no home
    paths = [path for folder in folders for path in Path(folder).rglob("*.[oOtT][tT][fFcC]")]
    if (matplotlib := importlib.util.find_spec("matplotlib")) and matplotlib.origin:
        paths += Path(matplotlib.origin).parent.glob("mpl-data/fonts/ttf/DejaVuSans.ttf")

    def rank(path: Path) -> tuple[object, ...]:
        place = (*_PREFERRED, path.name).index(path.name)
        return place, "Sans" not in path.name, "Regular" not in path.name, len(path.name), path

    return sorted((path for path in paths if "LastResort" not in path.name), key=rank)  # it has a box for everything


@functools.cache
def _font_with(character: str) -> Font:
    return next((path for path in _installed() if _has(path, character)), None)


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


def _needed_for(character: str) -> str:
    name = unicodedata.name(character, "")
    if character.isalpha() and unicodedata.east_asian_width(character) in ("W", "F", "H"):
        return "Noto Sans CJK (fonts-noto-cjk on Debian)"
    if unicodedata.category(character)[0] in "LMN" and (script := _SCRIPT.match(name)):
        family = "Noto Sans" if script[1] in ("LATIN", "GREEK", "CYRILLIC") else f"Noto Sans {script[1].title()}"
        return f"{family} (fonts-noto-core on Debian)"
    return f"a font that has U+{ord(character):04X} {name}".strip()
