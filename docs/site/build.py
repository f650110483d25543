"""Builds the manual into build/site: `make docs`. It is laid out as the repository is, so one link works in both."""

import html
import re
import shutil
import subprocess
import sys
from pathlib import Path

from latex2mathml.converter import convert
from nbconvert import MarkdownExporter
from traitlets.config import Config

ROOT = Path(__file__).parents[2]
PAGES, SITE = ROOT / "build/pages", ROOT / "build/site"
FILES = ("*.md", "docs/**/*.md", "docs/*.png", "docs/site/*.css", "notebooks/*.md", "notebooks/*.ipynb")


def gather() -> None:
    """Copies the pages, and the source files that they link to. Each notebook becomes a page too."""
    paths = {path for pattern in FILES for path in ROOT.glob(pattern)}
    text = "".join(path.read_text("utf-8") for path in paths if path.suffix == ".md")
    paths |= {ROOT / name for name in re.findall(r"\]\((?:\.\./)*([\w/]+\.(?:py|h|cc))\)", text)}
    for path in paths:
        copy = PAGES / path.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    exporter = MarkdownExporter(Config(TagRemovePreprocessor={"enabled": True, "remove_input_tags": ["hide-input"]}))
    for path in PAGES.glob("notebooks/*.ipynb"):
        text, resources = exporter.from_filename(str(path), {"unique_key": path.stem})
        download = f'\n\n<a href="{path.name}" download>Download this notebook</a>\n'
        path.with_suffix(".md").write_text(text + download, "utf-8")
        for name, image in resources["outputs"].items():
            path.with_name(name).write_bytes(image)
    for page in PAGES.rglob("*.md"):
        page.write_text(re.sub(r"\.ipynb(?=[)#])", ".md", page.read_text("utf-8")), "utf-8")


def typeset(page: Path) -> None:
    """Turns formulas into MathML, which browsers show with no script."""

    def mathml(found: re.Match[str]) -> str:
        return convert(html.unescape(found[2]), display="block" if found[1] == "div" else "inline")

    formula = re.compile(r'<(div|span) class="arithmatex">\\[\[(](.*?)\\[\])]</\1>', re.S)
    page.write_text(formula.sub(mathml, page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    gather()
    command = [sys.executable, "-m", "zensical", "build", "--strict", "--clean"]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if build.returncode or "griffe: " in build.stderr:  # --strict does not count the warnings about docstrings.
        sys.exit(build.stdout + build.stderr)
    for page in SITE.rglob("*.html"):
        typeset(page)
