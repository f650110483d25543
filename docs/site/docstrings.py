"""A Griffe extension that prepares jdl's docstrings for the site. They are plain text, which reads best in help()."""

import re
from typing import Any

import griffe


def as_markdown(docstring: str) -> str:
    """Keeps shapes, such as [N, H, W, s*s*C], from being read as Markdown, and links papers and jdl's own names."""
    prose, heading, examples = docstring.partition("\nExample:\n")
    prose = re.sub(r"`[^`]*`|\n    \*+\w+:|([*\[\]])", lambda found: "\\" + found[1] if found[1] else found[0], prose)
    prose = re.sub(r"arXiv:(\d{4}\.\d+)", r"[\g<0>](https://arxiv.org/abs/\1)", prose)
    prose = re.sub(r"`(jdl\.[\w.]+)`", r'<autoref identifier="\1" optional><code>\1</code></autoref>', prose)
    return prose + heading.replace("Example", "Examples") + examples


class PlainDocstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = as_markdown(obj.docstring.value)
        elif obj.name == "__call__" or "property" in obj.labels:
            obj.docstring = griffe.Docstring("", parent=obj)  # or else it would be left out

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """lazy_loader makes the package's `__all__` at run time, from the imports in `__init__.pyi`."""
        pkg.exports = [name for name, member in pkg.members.items() if member.is_alias and name != "lazy_loader"]
