"""The layers at which a Pallas kernel was measured to beat XLA. benchmarks/accelerator_benchmark.py records them."""

import functools
import json
from pathlib import Path

import jax

from jdl._base.errors import JdlError
from jdl._base.files import read_json, writing
from jdl._base.migrations import WINS, Json
from jdl_kernels.families import Choice
from jdl_kernels.layers import PallasLayer

PATH = Path(__file__).with_name("measured_wins.json")
_MAX_BYTES = 256 << 20

# {kind of device: {layer: {"kernels": their family, "tiles": [...], and the measurements}}}
Table = dict[str, dict[str, Json]]


def read(path: Path) -> Table:
    content = read_json(path, JdlError, "a table of wins", _MAX_BYTES)
    if not isinstance(content, dict) or "devices" not in content:
        raise JdlError(f"{path}: this is not a table of wins")
    return WINS.upgraded(content, content.get("version"), path)["devices"]


def write(path: Path, devices: Table) -> None:
    content = {"version": WINS.version, "devices": devices}
    with writing(path) as file:
        file.write(json.dumps(content, indent=1, sort_keys=True).encode() + b"\n")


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
