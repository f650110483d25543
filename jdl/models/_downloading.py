"""Downloads a file into the cache. It gets its name only once its checksum is right."""

import functools
import hashlib
import http.client
import io
import urllib.request
from pathlib import Path
from typing import cast

import rich.progress
from rich.console import Console

from jdl._base.errors import JdlError
from jdl._base.files import describe_impostor, reading, writing
from jdl.models.catalogue import Remote

_TIMEOUT = 20  # seconds without an answer


def cached(remote: Remote, folder: Path) -> Path:
    path = folder / remote.name
    if path.exists():
        with reading(path, JdlError) as file:
            if hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest() in remote.sha256:
                return path
        raise JdlError(f"{path}: its checksum is not that of the published file; delete it to fetch it again")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JdlError(f"{folder}: cannot make this folder: {error.strerror}; set JDL_CACHE to another") from None
    failures = []
    for url in remote.urls:
        try:
            data = _download(url, remote)
        except (OSError, http.client.HTTPException) as failure:
            failures.append(f"{url}: {failure}")
            continue
        with writing(path) as file:
            file.write(data)
        return path
    raise JdlError(
        f"cannot download {'; nor '.join(failures)}. If you are offline or the server refuses, get the file "
        f"some other way and save it as {path}, or give the paths of a cfg and weights instead of a name"
    )


def _download(url: str, remote: Remote) -> bytearray:
    data = bytearray()
    with urllib.request.urlopen(urllib.request.Request(url, headers={"User-Agent": "jdl"}), timeout=_TIMEOUT) as reply:
        pieces = iter(functools.partial(reply.read, 1 << 16), b"")
        for piece in rich.progress.track(pieces, remote.name, remote.max_bytes >> 16, console=Console(stderr=True)):
            data += piece
            if len(data) > remote.max_bytes:
                raise OSError(f"it is larger than the published {remote.max_bytes:,} bytes")
        if reply.length:
            raise OSError(f"it broke off after {len(data):,} bytes")
    if hashlib.sha256(data).hexdigest() not in remote.sha256:
        is_impostor = describe_impostor(bytes(data[:256]))
        raise OSError("it is a web page or a Git LFS pointer" if is_impostor else "its checksum is wrong")
    return data
