"""The layers at which a Pallas kernel was measured to beat XLA. benchmarks/accelerator_benchmark.py records them."""

import functools
import json
from pathlib import Path
from typing import Any

import jax

from jdl._base.errors import JdlError
from jdl._base.files import read_json, writing
from jdl_kernels.families import Choice
from jdl_kernels.layers import PallasLayer

PATH = Path(__file__).with_name("measured_wins.json")
VERSION = 2
_MAX_BYTES = 256 << 20

# {kind of device: {layer: {"kernels": their family, "tiles": [...], and the measurements}}}
Table = dict[str, dict[str, dict[str, Any]]]


def read(path: Path) -> Table:
    content = read_json(path, JdlError, "a table of wins", _MAX_BYTES)
    if not isinstance(content, dict) or content.get("version") not in (1, VERSION) or "devices" not in content:
        raise JdlError(f"{path}: this is not a table of wins of version 1 or {VERSION}")
    if content["version"] == 1:  # That version had one family of kernels for each kind of device.
        for kind, won in content["devices"].items():
            for win in won.values():
                win["kernels"] = "tpu" if kind.startswith("TPU") else "triton"
    return content["devices"]


def write(path: Path, devices: Table) -> None:
    with writing(path) as file:
        file.write(json.dumps({"version": VERSION, "devices": devices}, indent=1, sort_keys=True).encode() + b"\n")


@functools.cache
def table() -> Table:
    return read(PATH)


def device_kind() -> str:
    device = jax.default_device.value
    return (device if hasattr(device, "device_kind") else jax.local_devices(backend=device)[0]).device_kind


def win_at(layer: PallasLayer) -> Choice | None:
    """The kernel that won at exactly this layer on the default device, if any did."""
    win = table().get(device_kind(), {}).get(str(layer))
    return None if win is None else Choice(win["kernels"], tuple(win["tiles"]))
