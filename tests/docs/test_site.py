"""The built site holds what the docstrings and the notebooks say."""

import re
import subprocess
import sys

import pytest
from bs4 import BeautifulSoup

from tests.docs import reference
from tests.docs.run_notebooks import NOTEBOOKS
from tests.support import ROOT


def test_the_menu_has_every_page():
    listed = re.findall(r"^ +- (?:.*: )?(\S+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.M)
    paths = [path for pattern in ("*.md", "docs/**/*.md", "notebooks/*.md") for path in ROOT.glob(pattern)]
    paths += [path.with_suffix(".md") for path in NOTEBOOKS]
    assert sorted(listed) == sorted(path.relative_to(ROOT).as_posix() for path in paths)


@pytest.mark.exhaustive
def test_the_site_has_every_public_name_and_lesson():
    subprocess.run([sys.executable, ROOT / "docs/site/build.py"], check=True)
    site = ROOT / "build/site"

    def page(path):
        return BeautifulSoup((site / path).with_suffix(".html").read_text("utf-8"), "html.parser")

    pages = {package: page(f"docs/api/{package.removeprefix('jdl.')}") for package in reference.PACKAGES}
    for package, name, each in reference.public():
        entry = pages[package.__name__].find(id=f"{package.__name__}.{name}")
        assert entry, name
        assert (">>>" in entry.parent.text) == (">>>" in each.__doc__), name
    for name, each in pages.items():
        assert not each.select("article em, article blockquote"), f"Markdown has misread a docstring of {name}"
    reorg = " ".join(pages["jdl.ops"].find(id="jdl.ops.reorg").parent.text.split())
    assert "[N, H, W, C] to [N, H/s, W/s, s*s*C]" in reorg
    assert "stride (int) – s, which must divide H and W." in reorg  # noqa: RUF001
    assert pages["jdl.nn"].find("a", href="ops.html#jdl.ops.reorg")

    for path in NOTEBOOKS:
        lesson = page(f"notebooks/{path.stem}").article
        assert lesson.img and all((site / "notebooks" / each["src"]).exists() for each in lesson("img"))
        assert "$" not in lesson.text and "\\" not in "".join(each.text for each in lesson("math")), path.name
