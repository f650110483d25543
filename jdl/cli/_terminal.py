"""Prints to the terminal, without interpreting markup or control characters in users' text."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text


def printable(text: object) -> str:
    """Spells out control characters, which a terminal would obey, and bytes that are no character."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(text))


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with status 1


def errors() -> Console:
    return _Console(stderr=True, soft_wrap=True, highlight=False)


def say(line: str, console: Console | None = None) -> None:
    """Prints a line of progress to stderr."""
    (console or errors()).print(Text(printable(line)))


def report(kind: str, message: object) -> None:
    errors().print(Text.assemble((f"{kind}: ", "bold red" if kind == "error" else "yellow"), printable(message)))
    for note in getattr(message, "__notes__", ()):  # a data set's further faults
        if "JAX_TRACEBACK_FILTERING" in note:  # JAX's remark on a traceback that is not shown
            continue
        errors().print(Text(f"       {printable(note)}"))


@contextlib.contextmanager
def working(message: str) -> Iterator[None]:
    """Shows a spinner in a terminal, and a plain line elsewhere."""
    console = errors()
    if console.is_terminal:
        with console.status(Text(printable(message))):
            yield
    else:
        console.print(Text(printable(message)))
        yield


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str, indent: str = "") -> str:
    """Lays out columns that are never cut or wrapped. `align` has an "l" or an "r" for each."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, width: int, side: str) -> str:
        space = " " * (width - cell_len(cell))
        return cell + space if side == "l" else space + cell

    return "\n".join(indent + "  ".join(map(padded, row, widths, align)).rstrip() for row in cells)
