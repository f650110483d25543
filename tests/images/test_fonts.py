"""The only fonts here are Matplotlib's DejaVu and those that a test makes, whatever the machine has installed."""

import functools
import io

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image

import jdl
from jdl._images import fonts
from jdl.evaluation._plots import plot_confusion
from tests.evaluation.test_report import one_image

FOUND = jdl.Detections(np.array([[40.0, 150, 600, 300]]), np.array([0.5]), np.array([1]))


@pytest.fixture(autouse=True)
def _fonts_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: [*map(str, tmp_path.iterdir())])
    for name in ("_installed", "_font_with"):
        monkeypatch.setattr(fonts, name, functools.cache(getattr(fonts, name).__wrapped__))


def install(path, character):
    """Writes a font that draws this one character as a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for point in ((0, 900), (900, 900), (900, 0)):
        pen.lineTo(point)
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap({ord(character): "square"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (500, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": path.stem, "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


def drawn(name):
    return jdl.draw(np.full((320, 640), 255, np.uint8), FOUND, ["a", name])


def has_square(image):
    dark = np.asarray(image.convert("RGB")).max(2) < 20
    return np.lib.stride_tricks.sliding_window_view(dark, (8, 8)).all((2, 3)).any()


@pytest.mark.parametrize(
    ("name", "glyph"), [("猫", "CJK"), ("고양이", "HANGUL"), ("a बिल्ली", "DEVANAGARI"), ("\U0010fff0", "10FFF0")]
)
def test_a_name_that_no_font_has_becomes_its_number_and_a_warning_names_the_glyph(name, glyph):
    with pytest.warns(jdl.JdlWarning, match=f"install .*{glyph}"):
        assert drawn(name) == drawn("1")


def test_any_installed_font_is_found_and_a_name_may_need_several(tmp_path):
    (tmp_path / "damaged.ttf").write_text("no font")
    install(tmp_path / "Squares.ttf", "猫")
    assert has_square(drawn("кот 猫")) and not has_square(drawn("кот"))
    assert drawn("кот 猫") != drawn("кит 猫")
    assert has_square(Image.open(io.BytesIO(plot_confusion(one_image(["a", "кот 猫"])))))


def test_control_characters_are_spelled_out():
    assert drawn("a\nb\x1b\udc80") == drawn(r"a b\x1b\udc80")


def test_a_script_that_pillow_cannot_lay_out_gives_a_warning(monkeypatch):
    monkeypatch.setattr(fonts.features, "check", lambda _: False)
    drawn("кот")
    with pytest.warns(jdl.JdlWarning, match="install FriBiDi"):
        drawn("قطة")
