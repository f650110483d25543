"""Finds the arrays of a dump. None is read until it is asked for."""

import contextlib
import functools
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np

from jdl._base.errors import DataError
from jdl._base.files import PathLike, describe_impostor, read_json, reading
from jdl._modules.layers import Layers

MAX_VALUES = 2**29  # in one array
VERSION = 1
VERSION_KEY = "jdl_dump_version"
MANIFEST = "dump.json"

DumpLike = PathLike | Mapping[Any, Any]

_SUFFIXES = (".bin", ".raw", ".f32", ".dat", ".out", ".npy", "")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, SyntaxError, TokenError, RuntimeError)


class Stored(NamedTuple):
    name: str
    read: Callable[[], np.ndarray]  # a raw file comes back flat


class Dump(NamedTuple):
    name: str
    input: Stored
    arrays: list[tuple[str, Stored]]  # the others, with their keys
    size: tuple[int, int] | None = None  # of the input, and the layout, if a manifest gives them
    layout: str | None = None
    channels: int | None = None

    def by_layer(self, layers: Layers) -> dict[int, Stored]:
        found: dict[int, Stored] = {}
        for key, stored in self.arrays:
            if (number := layers.number_of(key, stored.name)) is not None:
                if number in found:
                    raise DataError(f"{found[number].name} and {stored.name} stand for the same layer; remove one")
                found[number] = stored
        if not found:
            first = layers.layers[0]
            names = (
                f"{layers.key_of(first, in_folder=False)}, or {layers.key_of(first, in_folder=True)}.bin in a folder"
            )
            raise DataError(f"{self.name}: has no layers; they must be named like {names}")
        return found


@contextlib.contextmanager
def opened(dump: DumpLike) -> Iterator[Dump]:
    if isinstance(dump, Mapping):
        readers = {key: functools.partial(_from_mapping, dump, key) for key in dump}
        yield _indexed("the dump", [(str(key), Stored(f"the dump's {key}", readers[key])) for key in dump])
    elif Path(dump).is_dir():
        yield _folder(Path(dump))
    else:
        with reading(dump, DataError) as file:
            yield _archive(file, str(dump))


def _indexed(name: str, candidates: Iterable[tuple[str, Stored]]) -> Dump:
    inputs = []
    others = []
    for key, stored in candidates:
        if key == VERSION_KEY:
            _check_version(name, stored.read().tolist())
        elif key.lower() == "input":
            inputs.append(stored)
        else:
            others.append((key, stored))
    if len(inputs) != 1:
        raise DataError(f"{name}: has {len(inputs) or 'no'} input; one must be named input, or input.bin in a folder")
    return Dump(name, inputs[0], others)


def _check_version(name: str, version: Any) -> None:
    if version != VERSION:
        raise DataError(f"{name}: is a dump of version {version!r}, and this jdl reads version {VERSION}")


def _from_mapping(dump: Mapping[Any, Any], key: Any) -> np.ndarray:
    array = np.asarray(dump[key])
    _check_array(f"the dump's {key}", array.shape, array.dtype)
    return array


def _check_array(name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "fiu" and dtype.name != "bfloat16":
        raise DataError(f"{name}: holds {dtype.name}, and not numbers")
    if not 0 < math.prod(shape) <= MAX_VALUES:
        raise DataError(f"{name}: is empty, or over the limit of {MAX_VALUES:,} values")


def _archive(file: IO[bytes], name: str) -> Dump:
    start = file.read(256)
    try:
        archive = zipfile.ZipFile(file)
    except _DAMAGE:
        what = describe_impostor(start) or "neither a whole .npz nor a folder of raw float32 files"
        raise DataError(f"{name}: this is {what}") from None

    def stored(member: str) -> Stored:
        place = f"{name}, {member.removesuffix('.npy')}"
        return Stored(place, lambda: _npy(place, lambda: archive.open(member)))

    return _indexed(name, ((each[:-4], stored(each)) for each in archive.namelist() if each.endswith(".npy")))


def _npy(name: str, open_file: Callable[[], Any]) -> np.ndarray:
    """The header is checked first, so a small file cannot ask for much memory."""
    formats = np.lib.format
    try:
        with open_file() as file:
            old = formats.read_magic(file) == (1, 0)
            shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(file)
            _check_array(name, shape, dtype)
            file.seek(0)
            return formats.read_array(file, allow_pickle=False)
    except DataError:
        raise
    except _DAMAGE as error:
        raise DataError(f"{name}: is damaged: {error}") from None


def _folder(folder: Path) -> Dump:
    """tkDNN's exporter writes layers/input.bin and debug/layer0_out.bin; either folder, or their parent, will do."""
    try:
        files = sorted([*folder.iterdir(), *folder.glob("debug/*")])
    except OSError as cause:
        raise DataError(f"{folder}: cannot be read: {cause.strerror}") from None
    if not any(path.stem.lower() == "input" for path in files):
        files += folder.glob("../layers/input.bin" if folder.resolve().name == "debug" else "layers/input.bin")
    files = [path for path in files if path.suffix.lower() in _SUFFIXES and path.is_file()]
    dump = _indexed(str(folder), ((path.stem, Stored(str(path), functools.partial(_file, path))) for path in files))
    return _with_manifest(dump, folder / MANIFEST) if (folder / MANIFEST).is_file() else dump


def _with_manifest(dump: Dump, path: Path) -> Dump:
    facts = read_json(path, DataError, "JSON")
    if not isinstance(facts, dict) or VERSION_KEY not in facts:  # another program's file
        return dump
    _check_version(str(path), facts[VERSION_KEY])
    channels = facts["channels"] if isinstance(facts.get("channels"), int) and facts["channels"] > 0 else None
    match facts:
        case {"height": int(height), "width": int(width), "layout": "NCHW" | "NHWC"} if min(height, width) > 0:
            return dump._replace(size=(height, width), layout=facts["layout"], channels=channels)
    raise DataError(f"{path}: needs the input's height and width, and a layout of NCHW or NHWC")


def _file(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return _npy(str(path), lambda: reading(path, DataError))
    with reading(path, DataError) as file:
        values, extra = divmod(path.stat().st_size, 4)
        if extra:
            raise DataError(f"{path}: its {4 * values + extra:,} bytes are no whole number of float32 values")
        _check_array(str(path), (values,), np.dtype("<f4"))
        return np.fromfile(file, "<f4")
