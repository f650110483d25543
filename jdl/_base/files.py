"""Reads text as people save it, and writes files whole or not at all."""

import codecs
import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jdl._base.errors import JdlError, Remark, warn

PathLike = str | os.PathLike[str]

LEGACY_CODE_PAGE = "Windows-1252"
MAX_TEXT_BYTES = 4 << 20
MAX_LIST_BYTES = 2 << 30  # of a list of images, or COCO's JSON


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


def as_text(data: bytes, path: PathLike, remark: Remark, code_page: str = LEGACY_CODE_PAGE) -> str:
    """Decodes any form of Unicode. Other bytes do not say what their code page is, so the user is told."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if b"\0" not in data:  # binary data is no text in any code page
            line = error.object.count(b"\n", 0, error.start) + 1
            remark(f"{path}, line {line}", f"is not Unicode, and is read as {code_page}; save the file as UTF-8")
        return data.removeprefix(codecs.BOM_UTF8).decode(code_page, "replace")


def read_text(
    path: PathLike, error: type[JdlError], kind: str, max_bytes: int = MAX_TEXT_BYTES, remark: Remark = warn
) -> str:
    """Reads a text file, and turns any line endings into newlines."""
    text = as_text(read_bytes(path, error, kind, max_bytes), path, remark)
    if "\0" in text:
        raise error(f"{path}: this is binary data, not {kind}; are the files in the right order?")
    if impostor := describe_impostor(text[:256].encode(errors="replace")):
        raise error(f"{path}: this is {impostor}")
    return text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_lines(
    path: PathLike, error: type[JdlError], kind: str, max_bytes: int = MAX_TEXT_BYTES, remark: Remark = warn
) -> list[str]:
    return read_text(path, error, kind, max_bytes, remark).split("\n")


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
def replacing(path: PathLike, suffix: str = ".partial") -> Iterator[Path]:
    """Yields a free name for a file or a folder, which takes the place of `path` only once it is complete."""
    target = Path(path).resolve()
    partial = target.parent / f".{uuid.uuid4().hex}{suffix}"
    try:
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise JdlError(f"{path}: cannot be written: it is a device, not a file")
        yield partial
        partial.replace(target)
    except BrokenPipeError:  # from printing meanwhile, since a file is no pipe
        raise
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
    """Yields a folder that appears at `path` once it is complete. An existing folder must be empty."""
    with replacing(path) as partial:
        if Path(path).is_file() or (Path(path).is_dir() and any(Path(path).iterdir())):
            raise JdlError(f"{path}: is there already; name a new or an empty folder")
        partial.mkdir(parents=True)
        yield partial
