"""Reads text as people save it, and writes files whole or not at all."""

import codecs
import contextlib
import functools
import io
import json
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from jdl._base.errors import DataError, JdlError, quoted

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 4 << 20
MAX_LIST_BYTES = 2 << 30  # of a list of images, or COCO's JSON

_PARTIAL = re.compile(r"\.jdl-[0-9a-f]{32}\.partial")
_NOT_UNICODE = re.compile("[\ud800-\udfff\ufffd]")


@contextlib.contextmanager
def reading(path: PathLike, error: type[JdlError]) -> Iterator[BinaryIO]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except OSError as cause:
        raise error(f"{path}: cannot be read: {cause.strerror or cause}") from None


def read_bytes(path: PathLike, error: type[JdlError], kind: str, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Reads a file up to a size limit. `kind` says what the file should be, for the error message."""
    with reading(path, error) as file:
        size = os.fstat(file.fileno()).st_size
        data = b"" if size > max_bytes else file.read(size or max_bytes + 1)  # a pipe has no size
    if max(size, len(data)) > max_bytes:
        hint = "; are the files in the right order?" if Path(path).suffix == ".weights" else ""
        raise error(f"{path}: over {max_bytes >> 20:,} MiB, which is too large for {kind}{hint}")
    return data


def as_text(data: bytes, path: PathLike, error: type[JdlError], kind: str) -> str:
    """Decodes Unicode. Other bytes are kept as they are, which suits comments and paths; see `checked_name`."""
    with contextlib.suppress(UnicodeDecodeError):  # of broken UTF-16 or UTF-32
        if "\0" not in (text := data.decode(json.detect_encoding(data), "surrogateescape")):
            return text
    raise error(f"{path}: this is binary data, not {kind}; are the files in the right order?")


def checked_name(name: str, where: object) -> str:
    """Refuses a class name with bytes of a legacy code page, since a file does not say which one it is in."""
    if _NOT_UNICODE.search(name):
        shown = quoted(_NOT_UNICODE.sub("?", name))
        raise DataError(f"{where}: the class name {shown} is not Unicode; save the file as UTF-8")
    return name


def name_lines(names: Sequence[str]) -> bytes:
    """The content of a file of class names. Each takes exactly one line, and a blank one becomes its number."""
    return "".join(f"{' '.join(name.split()) or index}\n" for index, name in enumerate(names)).encode(errors="replace")


def read_text(path: PathLike, error: type[JdlError], kind: str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Reads a text file, and turns any line endings into newlines."""
    text = as_text(read_bytes(path, error, kind, max_bytes), path, error, kind)
    if impostor := describe_impostor(text[:256].encode(errors="replace")):
        raise error(f"{path}: this is {impostor}")
    return text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: PathLike, error: type[JdlError], kind: str, max_bytes: int = MAX_TEXT_BYTES) -> list[str]:
    return read_text(path, error, kind, max_bytes).split("\n")


def read_json(path: PathLike, error: type[JdlError], kind: str, max_bytes: int = MAX_TEXT_BYTES) -> Any:
    text = read_text(path, error, kind, max_bytes)
    try:
        return json.loads(text)
    except json.JSONDecodeError as cause:
        raise error(f"{path}, line {cause.lineno}: is not valid JSON: {cause.msg}") from None
    except RecursionError:
        raise error(f"{path}: is nested too deeply to be {kind}") from None
    except ValueError:  # Python's limit on the digits of an integer
        raise error(f"{path}: holds a number with thousands of digits") from None


def describe_impostor(start: bytes) -> str | None:
    """Recognises what a failed download leaves behind, and says what to do about it."""
    start = start[:256].removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if start.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        return "a web page; download the raw file instead"
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; run `git lfs pull` to get the file itself"
    return None


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a free name for a file or a folder, which takes the place of `path` only once it is complete.

    It lies in a hidden folder that is locked while it is in use, so a later run can tell what a killed one left.
    """
    target = Path(path).resolve()
    hidden = target.parent / f".jdl-{uuid.uuid4().hex}.partial"
    try:
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise JdlError(f"{path}: cannot be written: it is a device, not a file")
        _remove_abandoned(target.parent, int(time.monotonic()))
        hidden.mkdir()
        with _locked(hidden, wait=True):
            yield hidden / target.name
            (hidden / target.name).replace(target)
    except BrokenPipeError:  # from printing meanwhile, since a file is no pipe
        raise
    except OSError as cause:
        raise JdlError(f"{path}: cannot be written: {cause.strerror or cause}") from None
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[bool]:
    """Yields whether the lock was taken. Windows and some network file systems have none."""
    with contextlib.ExitStack() as stack:
        taken = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                taken = True
        yield taken


@functools.lru_cache(16)
def _remove_abandoned(folder: Path, second: int) -> None:
    """A folder is listed at most once a second, since thousands of files may be written to it."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for hidden in [Path(entry) for entry in entries if _PARTIAL.fullmatch(entry.name)]:
            with _locked(hidden, wait=False) as is_free:
                # A new, empty one may belong to a process that is about to lock it.
                if is_free and (any(hidden.iterdir()) or time.time() - hidden.stat().st_mtime > 60):
                    shutil.rmtree(hidden, ignore_errors=True)


class _Output(io.BufferedWriter):
    def fileno(self) -> int:
        """Given a descriptor, Pillow writes to it directly, and overlooks a write that falls short."""
        raise io.UnsupportedOperation("fileno")


@contextlib.contextmanager
def _filling(partial: Path, path: PathLike) -> Iterator[BinaryIO]:
    if Path(path).is_dir():  # said now, and not after the work
        raise JdlError(f"{path}: cannot be written: it is a folder, not a file")
    with _Output(raw := io.FileIO(partial, "w")) as file:
        yield file
        file.flush()
        os.fsync(raw.fileno())


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    with replacing(path) as partial, _filling(partial, path) as file:
        yield file


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Replaces none of the files until all of them are on the disk."""
    with contextlib.ExitStack() as stack:
        for path, content in contents.items():
            with _filling(stack.enter_context(replacing(path)), path) as file:
                file.write(content)


@contextlib.contextmanager
def writing_folder(path: PathLike) -> Iterator[Path]:
    """Yields a folder that appears at `path` once it is complete. An existing folder must be empty."""
    make_folder(Path(path).resolve().parent)
    with replacing(path) as partial:
        if Path(path).is_file() or (Path(path).is_dir() and any(Path(path).iterdir())):
            raise JdlError(f"{path}: is there already; name a new or an empty folder")
        partial.mkdir()
        yield partial


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JdlError(f"{folder}: cannot make this folder: {error.strerror}") from None
