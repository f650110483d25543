"""The files of a report."""

from collections.abc import Callable
from pathlib import Path

from jdl._base.errors import JdlError
from jdl._base.files import make_folder, read_bytes, write_together
from jdl.evaluation._plots import plot_confusion, plot_curves
from jdl.evaluation._report import Report, as_json
from jdl.evaluation._worst import draw_worst

REPORT_FILES = ("report.json", "curves.png", "confusion.png", "worst.jpg")
_MAX_JSON_BYTES = 256 << 20


def check_folder(folder: Path, log: Callable[[str], None]) -> None:
    """Raises, before any work, unless a report can go there and would replace nothing but an earlier one."""
    if blocked := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise JdlError(f"{blocked}: is a file, and the report needs a folder")
    found = [name for name in REPORT_FILES if (folder / name).exists()]
    if found and not _is_report(folder / "report.json"):
        raise JdlError(f"{folder / found[0]}: is there already, and is not from a report; choose another folder")
    if found:
        log(f"Replacing the report in {folder}")


def _is_report(path: Path) -> bool:
    return path.is_file() and b'"map50_present"' in read_bytes(path, JdlError, "a report", _MAX_JSON_BYTES)


def write_report(report: Report, folder: Path) -> None:
    contents = [f"{as_json(report.evaluation)}\n".encode(), plot_curves(report), plot_confusion(report)]
    contents.append(draw_worst(report))
    make_folder(folder)
    write_together({folder / name: content for name, content in zip(REPORT_FILES, contents, strict=True)})
