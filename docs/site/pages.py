"""MkDocs hooks that lay the site out as the repository is, so that one link works in both."""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter
from traitlets.config import Config

ROOT = Path(__file__).parents[2]
PAGES = ("*.md", "docs/*.md", "docs/*.png", "docs/api/*.md", "docs/site/*.css", "notebooks/*.md")
LINKED_SOURCE = re.compile(r"\]\(\.\./(jdl[\w/]*\.\w+)\)")


def notebook_files(path: Path, config: MkDocsConfig) -> Iterator[File]:
    """Makes a page of the notebook with its stored outputs. The notebook itself can be downloaded from it."""
    exporter = MarkdownExporter(Config(TagRemovePreprocessor={"enabled": True, "remove_input_tags": ["hide-input"]}))
    text, resources = exporter.from_filename(str(path), {"unique_key": path.stem})
    download = f'\n\n<a href="{path.name}" download>Download this notebook</a>\n'
    yield File.generated(config, f"notebooks/{path.stem}.md", content=text + download)
    yield File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path))
    for name, image in resources["outputs"].items():
        yield File.generated(config, f"notebooks/{name}", content=image)


@event_priority(100)
def on_files(files: Files, config: MkDocsConfig) -> Files:
    paths = {path for pattern in PAGES for path in ROOT.glob(pattern)}
    sources = (name for page in ROOT.glob("docs/*.md") for name in LINKED_SOURCE.findall(page.read_text("utf-8")))
    paths |= {ROOT / name for name in sources}
    site = [file for file in files if file.src_dir != config.docs_dir]  # the theme's
    site += [File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    site += [file for path in ROOT.glob("notebooks/*.ipynb") for file in notebook_files(path, config)]
    return Files(site)


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\.ipynb(?=[)#])", ".md", markdown)


def on_page_content(content: str, **_: Any) -> str:
    """Turns formulas into MathML, which browsers show with no script."""

    def mathml(found: re.Match[str]) -> str:
        return convert(html.unescape(found[2]), display="block" if found[1] == "div" else "inline")

    return re.sub(r'<(div|span) class="arithmatex">\\[\[(](.*?)\\[\])]</\1>', mathml, content, flags=re.S)
