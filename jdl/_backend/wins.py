"""The layers at which a Pallas kernel was measured to beat XLA. benchmarks/accelerator_benchmark.py records them."""

import functools
import json
from pathlib import Path
from typing import Any

import jax

from jdl._base.errors import JdlError
from jdl._base.files import MAX_LIST_BYTES, read_json, writing
from jdl_kernels.families import Choice
from jdl_kernels.layers import Layer

PATH = Path(__file__).with_name("measured_wins.json")
VERSION = 2


def read(path: Path) -> dict[str, dict[str, Any]]:
    """{kind of device: {layer: {"kernels": their family, "tiles": [...], and the measurements}}}."""
    content = read_json(path, JdlError, "a table of wins", MAX_LIST_BYTES)
    if not isinstance(content, dict) or content.get("version") not in (1, VERSION) or "devices" not in content:
        raise JdlError(f"{path}: this is not a table of wins of version 1 or {VERSION}")
    if content["version"] == 1:  # it had one family for each kind of device
        for kind, won in content["devices"].items():
            for win in won.values():
                win["kernels"] = "tpu" if kind.startswith("TPU") else "triton"
    return content["devices"]


def write(path: Path, devices: dict[str, dict[str, Any]]) -> None:
    with writing(path) as file:
        file.write(json.dumps({"version": VERSION, "devices": devices}, indent=1, sort_keys=True).encode() + b"\n")


@functools.cache
def table() -> dict[str, dict[str, Any]]:
    return read(PATH)


def device_kind() -> str:
    device = jax.default_device.value
    return (device if hasattr(device, "device_kind") else jax.local_devices(backend=device)[0]).device_kind


def win_at(layer: Layer) -> Choice | None:
    """The kernel that won at this very layer on the default device, if any did."""
    win = table().get(device_kind(), {}).get(str(layer))
    return None if win is None else Choice(win["kernels"], tuple(win["tiles"]))
