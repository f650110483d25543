"""Fetches a file into the cache. Only one with the right checksum ever lies there under its name."""

import hashlib
import http.client
import io
import urllib.request
from pathlib import Path
from typing import BinaryIO, cast

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from jdl._base.errors import JdlError
from jdl._base.files import describe_impostor, reading, writing
from jdl.models.catalogue import Remote

_PATIENCE = 20  # seconds without an answer


class _DownloadError(Exception):
    pass


def cached(remote: Remote, folder: Path) -> Path:
    path = folder / remote.name
    failures = []
    if path.exists():
        with reading(path, JdlError) as file:
            if hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest() in remote.sha256:
                return path
        raise JdlError(f"{path}: its checksum is not that of the published file; delete it to fetch it again")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JdlError(f"{folder}: cannot make this folder: {error.strerror}; set JDL_CACHE to another") from None
    for url in remote.urls:
        try:
            with writing(path) as file:
                _download(url, remote, file)
            return path
        except _DownloadError as failure:
            failures.append(f"{url}: {failure}")
    raise JdlError(
        f"cannot download {'; nor '.join(failures)}. If you are offline or the server refuses, get the file "
        f"some other way and save it as {path}, or give the paths of a cfg and weights instead of a name"
    )


def _download(url: str, remote: Remote, file: BinaryIO) -> None:
    digest = hashlib.sha256()
    size = 0
    start = b""
    console = Console(stderr=True)
    columns = TextColumn(remote.name), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, headers={"User-Agent": "jdl"}), timeout=_PATIENCE)
    except (OSError, http.client.HTTPException) as error:
        raise _DownloadError(error if hasattr(error, "code") else getattr(error, "reason", error)) from None
    with response, Progress(*columns, console=console, redirect_stdout=False) as progress:
        expected = response.length
        task = progress.add_task("", total=expected)
        while piece := _read(response):
            size = size + len(piece)
            start = start or piece
            if size > remote.max_bytes:
                raise _DownloadError(f"it is larger than the published {remote.max_bytes:,} bytes")
            digest.update(piece)
            file.write(piece)
            progress.advance(task, len(piece))
    if digest.hexdigest() not in remote.sha256:
        if expected and size < expected:
            raise _DownloadError(f"it broke off after {size:,} of {expected:,} bytes")
        raise _DownloadError(
            "it is a web page or a Git LFS pointer" if describe_impostor(start) else "its checksum is wrong"
        )


def _read(response: http.client.HTTPResponse) -> bytes:
    """Keeps the network's errors apart from the disk's, which are OSErrors too."""
    try:
        return response.read(1 << 16)
    except (OSError, http.client.HTTPException) as error:
        raise _DownloadError(f"it broke off: {error}") from None
