"""Class names, one to a line."""

import re

from jdl._base.errors import DataError, quoted, warn
from jdl._base.files import PathLike, checked_name, read_lines

_NO_NAME = re.compile(r'#\s*\w.*|```.*|sep=.|""|"[^"]+')  # a comment, or what a spreadsheet or a web page adds


def read_names(path: PathLike, classes: int | None = None) -> list[str]:
    """Reads a .names file. Blank lines at its end are dropped.

    Args:
        path: the file, with one name on each line.
        classes: how many names there must be. Without it, a blank line before the last name is an error.

    Example:
        >>> _ = (tmp_path / "pets.names").write_text("cat\\ndog\\n\\n")
        >>> jdl.darknet.read_names(tmp_path / "pets.names")
        ['cat', 'dog']
    """
    numbered = enumerate(read_lines(path, DataError, "a list of names"), 1)
    # A byte order mark can sit mid-file after files are joined.
    lines = [checked_name(" ".join(line.replace("\ufeff", "").split()), f"{path}, line {at}") for at, line in numbered]
    while lines and not lines[-1]:
        lines.pop()
    lines = _unwrapped(lines)
    names = [line for line in lines if line]
    if not names:
        raise DataError(f"{path}: holds no names")
    if classes not in (len(names), len(lines)):
        _require_only_names(lines, path)
    if classes is not None and classes not in (len(names), len(lines)):
        raise DataError(f"{path}: has {len(names)} names, but the model has {classes} classes")
    is_double_spaced = len(names) > 2 and names == lines[::2] and classes != len(lines)
    if len(names) == len(lines) or is_double_spaced:
        return names
    where = f"{path}, line {lines.index('') + 1}"
    if classes is None:
        raise DataError(f"{where}: is blank, so the numbers of the classes after it are unclear; delete it or name it")
    if classes == len(lines):
        warn(where, "blank names are replaced by their class numbers")
        return [line or str(index) for index, line in enumerate(lines)]
    warn(where, "blank lines are skipped; Darknet would count them as names")
    return names


def _unwrapped(lines: list[str]) -> list[str]:
    """Removes the commas and quotes that every line has, as in a list that was copied from a program or a table."""
    for pattern in (r"(.+?) ?[,;]", r'"(.+)"', r"'(.+)'"):
        if all(re.fullmatch(pattern, line) for line in lines if line):
            lines = [re.sub(f"^{pattern}$", r"\1", line) for line in lines]
    return lines


def _require_only_names(lines: list[str], path: PathLike) -> None:
    """Any other line would shift the numbers of the classes after it."""
    for number, line in enumerate(lines, 1):
        if _NO_NAME.fullmatch(line):
            raise DataError(f"{path}, line {number}: {quoted(line)} would count as a class; leave only the names")
    if all(re.search(r"[,;]\S", line) for line in lines if line):
        raise DataError(f"{path}, line 1: has several columns; put one name on each line, and nothing else")
