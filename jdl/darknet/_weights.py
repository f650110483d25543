"""Reads and writes the bytes of a weights file. The length is checked before any value is used."""

import io
import math
import os
from collections.abc import Iterator
from typing import BinaryIO

import jax
import numpy as np

from jdl._base.errors import WeightsError, warn
from jdl._base.files import PathLike, describe_impostor, reading, writing
from jdl.darknet._config import CfgLayer
from jdl.darknet._header import Header, is_early, parse_header
from jdl.darknet._network import Network, require_network
from jdl.darknet._section import Weight
from jdl.darknet.sections.dense import Connected

_MAX_VERSION = 100_000  # above this, the file does not start with a header


def stored_weights(model: Network) -> Iterator[tuple[CfgLayer, Weight]]:
    """Every array of the model's weights file, in order."""
    transposed = model._header.transposed
    for layer, module in zip(model._config.layers, model.layers, strict=True):
        for weight in layer.section.weights(module):
            plain = transposed and isinstance(layer.section, Connected)
            yield layer, weight._replace(axes=None) if plain else weight


def floats_by_layer(model: Network) -> list[int]:
    counts = [0] * len(model.layers)
    for layer, weight in stored_weights(model):
        counts[layer.number] += math.prod(weight.file_shape)
    return counts


def count_floats(model: Network) -> int:
    return sum(floats_by_layer(model))


def read_weights(model: Network, path: PathLike, partial: bool = False) -> None:
    """Fills the model's variables from the file. If `partial`, it may end after any layer."""
    for weight, values in checked_arrays(model, path, partial):
        if weight.axes is not None:
            values = values.transpose(np.argsort(weight.axes))
        weight.variable.set_value(jax.device_put(values.astype(weight.variable.dtype, copy=False)))


def checked_arrays(model: Network, path: PathLike, partial: bool) -> Iterator[tuple[Weight, np.ndarray]]:
    """Yields the file's arrays, and gives the model the file's header."""
    with reading(path, WeightsError) as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read(4 * count_floats(model) + 1024))
        model._header, layers = _check_file(model, file, path, partial)
        for layer, weight in stored_weights(model):
            if layer.number >= layers:
                break
            values = np.empty(weight.file_shape, "<f4")
            if file.readinto(values.reshape(-1)) != values.nbytes:  # type: ignore[attr-defined]
                raise WeightsError(f"{path}: the file shrank while it was read")
            if fault := _fault(weight, values, model._config.dialect):
                raise WeightsError(f"{path}: {fault} of layer {layer.number} [{layer.name}]; {_CAUSES}")
            yield weight, values


_CAUSES = "either the training diverged, or the file is damaged or belongs to another cfg"


def _fault(weight: Weight, values: np.ndarray, dialect: str) -> str | None:
    if not np.isfinite(values).all():
        return f"NaN or infinity in the {weight.name}"
    if weight.name != "variance" or values.min() >= 0:
        return None
    # Rounding leaves such values in published models. Only AlexeyAB's epsilon is inside the root.
    if values.min() + np.float32(1e-5) <= 0:
        return "a negative value in the variance"
    return (
        None if dialect == "alexeyab" else "a negative value, which only --dialect alexeyab can take, in the variance"
    )


def _check_file(model: Network, file: BinaryIO, path: PathLike, partial: bool) -> tuple[Header, int]:
    """Returns the header and the number of layers that the file covers, and leaves the file at its first value."""
    start = file.read(256)
    size = file.seek(0, os.SEEK_END)
    header = parse_header(start, model._config.dialect)
    if impostor := describe_impostor(start):
        raise WeightsError(f"{path}: this is not a weights file but {impostor}")
    needed = 4 * count_floats(model)
    if header is None:
        raise WeightsError(f"{path}: truncated: found {size} bytes, expected {needed + 20:,}")
    if is_early(start):
        if model._config.dialect != "pjreddie":
            raise WeightsError(
                f"{path}: has the header of an early Darknet, which only pjreddie's fork reads; "
                "load it with dialect='pjreddie' (--dialect pjreddie)"
            )
    elif not all(0 <= number < _MAX_VERSION for number in header[:3]):
        raise WeightsError(f"{path}: this is not a Darknet weights file{_guess_kind(start)}")
    if not header.wide and size == header.size + 4 + needed and start[16:20] == bytes(4):
        version = f"{header.major}.{header.minor}"
        warn(path, f"its counter of images seen is read as 8 bytes, since the file fits so; version {version} has 4")
        header = header._replace(wide=True)
    file.seek(header.size)
    if size == header.size + needed:
        return header, len(model.layers)
    counts = f"{model._config.path} needs {header.size + needed:,} bytes, and the file has {size:,}"
    if size == needed + (16 if header.wide else 20):
        counts += f" (it would fit if the header's counter of images seen had {4 if header.wide else 8} bytes)"
    if size > header.size + needed:
        raise WeightsError(
            f"{path}: {size - header.size - needed:,} bytes too long: {counts}, so they go on after the last "
            f"layer, {len(model.layers) - 1}. Check that classes= and filters= are as in training{_other_fork(model)}"
        )
    layer, weight, clean = _first_missing(model, size - header.size)
    if clean and partial:
        return header, layer.number
    if clean:
        raise WeightsError(
            f"{path}: too short: {counts}; it ends just before layer {layer.number} [{layer.name}]. "
            "If it is a backbone, load it with partial=True and train the rest"
        )
    raise WeightsError(
        f"{path}: too short: {counts}; it ends in the {weight.name} of layer {layer.number} [{layer.name}]. "
        f"It is truncated, or belongs to another cfg{_other_fork(model)}"
    )


def _other_fork(model: Network) -> str:
    if not any(layer.name == "batchnorm" for layer in model._config.layers):
        return ""
    return ". Only alexeyab's Darknet stores a bias for [batchnorm], so check the dialect (--dialect) too"


def _guess_kind(start: bytes) -> str:
    if start.startswith((b"PK", b"\x80")):
        return "; it looks like a zip archive or a PyTorch checkpoint"
    if b"\0" not in start and b"\n" in start:
        return "; it is text. The cfg comes first, then the weights"
    return ": it does not start with a version number"


def _first_missing(model: Network, length: int) -> tuple[CfgLayer, Weight, bool]:
    """The first array that `length` bytes do not hold, and whether they end between two layers."""
    previous = None
    for layer, weight in stored_weights(model):
        size = 4 * math.prod(weight.file_shape)
        if size > length:
            return layer, weight, length == 0 and previous not in (None, layer.number)
        length = length - size
        previous = layer.number
    raise AssertionError("a short file ends in some layer")


def save_weights(model: Network, path: PathLike) -> None:
    """Writes a Darknet weights file atomically. An unchanged model gives back the bytes that it loaded.

    Args:
        model: a Darknet network.
        path: the file to write.

    Example:
        >>> jdl.darknet.save_weights(jdl.load("demo"), tmp_path / "copy.weights")
    """
    require_network("save_weights", model)
    with writing(path) as file:
        file.write(model._header.to_bytes())
        for layer, weight in stored_weights(model):
            values = np.asarray(weight.variable[...], "<f4")
            if fault := _fault(weight, values, model._config.dialect):
                raise WeightsError(f"{path}: not written: {fault} of layer {layer.number} [{layer.name}]")
            file.write((values if weight.axes is None else values.transpose(weight.axes)).tobytes())
