"""Reads text as people save it, and writes files whole or not at all."""

import codecs
import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jdl._errors import JdlError

PathLike = str | os.PathLike[str]

MOST_TEXT_BYTES = 4 << 20
MOST_LIST_BYTES = 2 << 30  # of a list of pictures, or COCO's JSON


@contextlib.contextmanager
def reading(path: PathLike, error: type[JdlError]) -> Iterator[BinaryIO]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except OSError as cause:
        raise error(f"{path}: cannot be read: {cause.strerror or cause}") from None


def read_text(path: PathLike, error: type[JdlError], kind: str, most_bytes: int = MOST_TEXT_BYTES) -> str:
    """Reads UTF-8, UTF-16 or Windows-1252, with any line ends. `kind` says what the file should be."""
    with reading(path, error) as file:
        # Of a file that is too large, the start is enough to tell whether it is text at all. A pipe has no size.
        size = os.fstat(file.fileno()).st_size
        data = file.read((size if size <= most_bytes else 1 << 16) or most_bytes + 1)
    text = _decode(data)
    if "\0" in text:
        raise error(f"{path}: this is binary data, not {kind}; are the files in the right order?")
    if max(size, len(data)) > most_bytes:
        raise error(f"{path}: over {most_bytes >> 20:,} MiB, which is too large for {kind}")
    if impostor := describe_impostor(text[:256].encode(errors="replace")):
        raise error(f"{path}: this is {impostor}")
    return text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: PathLike, error: type[JdlError], kind: str, most_bytes: int = MOST_TEXT_BYTES) -> list[str]:
    return read_text(path, error, kind, most_bytes).split("\n")


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32", "replace")
    if unmarked := re.match(rb"((?:[\t-~]\0){2})|(?:\0[\t-~]){2}", data):
        return data.decode("utf-16-le" if unmarked[1] else "utf-16-be", "replace")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")


def describe_impostor(start: bytes) -> str | None:
    """Recognises what a failed download leaves behind, and says what to do about it."""
    start = start[:256].removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if start.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        return "a web page; download the raw file instead"
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; run `git lfs pull` to get the file itself"
    return None


@contextlib.contextmanager
def replacing(path: PathLike, suffix: str = ".partial") -> Iterator[Path]:
    """Yields a free name for a file or a folder, which takes the place of `path` only once it is complete."""
    target = Path(path).resolve()
    partial = target.parent / f".{uuid.uuid4().hex}{suffix}"
    try:
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise JdlError(f"{path}: cannot be written: it is a device, not a file")
        yield partial
        partial.replace(target)
    except OSError as cause:
        raise JdlError(f"{path}: cannot be written: {cause.strerror or cause}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    with replacing(path) as partial:
        if Path(path).is_dir():  # said now, and not after the work
            raise JdlError(f"{path}: cannot be written: it is a folder, not a file")
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def writing_folder(path: PathLike) -> Iterator[Path]:
    """Files that are there already are never lost."""
    with replacing(path) as partial:
        if Path(path).is_file() or (Path(path).is_dir() and any(Path(path).iterdir())):
            raise JdlError(f"{path}: is there already; name a new or an empty folder")
        partial.mkdir(parents=True)
        yield partial
