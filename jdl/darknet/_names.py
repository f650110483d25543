"""Class names, one to a line."""

import warnings

from jdl._base.errors import DataError, JdlWarning
from jdl._base.files import PathLike, read_lines


def read_names(path: PathLike, classes: int | None = None) -> list[str]:
    """Reads a .names file. Blank lines at its end are dropped.

    Args:
        path: the file, with one name on each line.
        classes: how many names there must be. With it, stray blank lines can be told from unnamed classes.

    Example:
        >>> _ = (tmp_path / "pets.names").write_text("cat\\ndog\\n\\n")
        >>> jdl.darknet.read_names(tmp_path / "pets.names")
        ['cat', 'dog']
    """
    lines = [line.strip() for line in read_lines(path, DataError, "a list of names")]
    while lines and not lines[-1]:
        lines.pop()
    names = [line for line in lines if line]
    if not names:
        raise DataError(f"{path}: holds no names")
    if classes is not None and classes not in (len(names), len(lines)):
        raise DataError(f"{path}: has {len(names)} names, but the model has {classes} classes")
    if len(names) == len(lines):
        return names
    where = f"{path}, line {lines.index('') + 1}"
    if classes == len(lines):
        warnings.warn(f"{where}: blank names are replaced by their class numbers", JdlWarning, stacklevel=2)
        return [line or str(index) for index, line in enumerate(lines)]
    warnings.warn(f"{where}: blank lines are skipped; Darknet would count them as names", JdlWarning, stacklevel=2)
    return names
