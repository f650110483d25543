"""The text of a cfg: sections of keys and values, each with its line. It knows no kind of layer."""

import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from jdl._base.errors import CfgError, JdlWarning, quoted
from jdl._base.files import PathLike, read_lines

MAX_SECTIONS = 4096
MAX_KEYS = 65536

_MIXED_CASE = {"b1": "B1", "b2": "B2", "workspace_size_limit_mb": "workspace_size_limit_MB"}
_COMMENT = re.compile(r"[#;]|(?<![^\s\d\]])//")
_GAP = re.compile(r"(?<=\d)\s+(?=\d)")


class Line(NamedTuple):
    path: str
    number: int

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}"

    def error(self, message: str) -> CfgError:
        return CfgError(f"{self}: {message}")

    def warn(self, message: str) -> None:
        warnings.warn(f"{self}: {message}", JdlWarning, stacklevel=1)


class Entry(NamedTuple):
    key: str
    value: str
    comment: str  # what followed the value on its line
    line: Line
    gaps: int = 0  # places in the value where only spaces stood between two digits


class CfgBlock(NamedTuple):
    name: str
    line: Line
    entries: tuple[Entry, ...]

    def with_values(self, changes: Mapping[str, str | None]) -> "CfgBlock":
        """Returns a copy with these keys set. None deletes a key. A key that was there keeps its line."""
        values = {key.lower(): value for key, value in changes.items()}
        lines = {entry.key.lower(): entry.line for entry in reversed(self.entries)}
        new = [
            Entry(darknet_spelling(key), "".join(value.split()), "", lines.get(key, self.line))
            for key, value in values.items()
            if value is not None
        ]
        kept = [entry for entry in self.entries if entry.key.lower() not in values]
        return self._replace(entries=tuple(sorted(kept + new, key=lambda entry: entry.line.number)))


def darknet_spelling(key: str) -> str:
    return _MIXED_CASE.get(key.lower(), key.lower())


def read_blocks(path: PathLike, text: str | None = None) -> list[CfgBlock]:
    """Names and keys come back in their own letter case; duplicates are still there. `text` stands in for the file."""
    blocks: list[tuple[str, Line, list[Entry]]] = []
    keys = 0
    for number, raw in enumerate(read_lines(path, CfgError, "a cfg") if text is None else text.split("\n"), 1):
        # Darknet deletes inner spaces too. A BOM can sit mid-file after files are joined.
        spaced, *comment = _COMMENT.split(raw.replace("\ufeff", ""), maxsplit=1)
        text = "".join(spaced.split())
        if not text:
            continue
        line = Line(str(path), number)
        if header := re.fullmatch(r"\[([^\[\]]+)\]", text):
            if comment:
                line.warn(f"Darknet does not know a section with a comment after it; jdl reads {text}")
            if len(blocks) == MAX_SECTIONS:
                raise line.error(f"more than {MAX_SECTIONS} sections")
            blocks.append((header[1], line, []))
            continue
        key, equals, value = text.partition("=")
        if not key or not equals or text.startswith("["):
            raise line.error(f"expected [section] or key=value, found {quoted(raw.strip())}")
        if not blocks:
            raise line.error(f"{quoted(text)} comes before any section; a cfg starts with [net]")
        if (keys := keys + 1) > MAX_KEYS:
            raise line.error(f"more than {MAX_KEYS} keys")
        if gaps := len(_GAP.findall(spaced.partition("=")[2])):
            line.warn(f"a space between digits is deleted, as in Darknet, which reads {quoted(text)}")
        blocks[-1][2].append(Entry(key, value, "#" + comment[0].strip() if comment else "", line, gaps))
    return [CfgBlock(name, line, tuple(entries)) for name, line, entries in blocks]
