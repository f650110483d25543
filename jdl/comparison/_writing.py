"""Writes what each layer of a network holds, for checking a port against."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jdl._base import checks
from jdl._base.files import PathLike, writing, writing_folder
from jdl._modules.layers import INPUT
from jdl._modules.submodules import layers_of
from jdl.comparison._dump import MANIFEST, VERSION, VERSION_KEY
from jdl.comparison._layouts import LAYOUTS, axes_of


def save_dump(
    model: Callable[..., Any], x: jax.Array | np.ndarray, path: PathLike, *, layout: str | None = None
) -> None:
    """Writes x [N, H, W, C] and the output of every layer for it, in eval mode, in a form that `compare` reads.

    Args:
        model: a Darknet network, or any NNX module that takes one NHWC array.
        x: the input.
        path: a name that ends in .npz gets the arrays "input", and "layer_0" and so on for a Darknet network, or
            else the submodules' paths. Any other name becomes a new folder of raw float32 files, input.bin,
            layer0_out.bin and so on, with their shapes in dump.json.
        layout: "NHWC" or "NCHW"; by default NHWC in a .npz, and Darknet's NCHW in a folder.

    Example:
        >>> jdl.save_dump(jdl.load("demo"), np.ones((1, 16, 24, 3)), tmp_path / "dump.npz")
        >>> np.load(tmp_path / "dump.npz")["input"].shape
        (1, 16, 24, 3)
    """
    checks.model("save_dump", model)
    is_archive = Path(path).suffix.lower() == ".npz"
    layout = ("NHWC" if is_archive else "NCHW") if layout is None else layout
    checks.choice("save_dump", "layout", layout, LAYOUTS)
    x = checks.floats("save_dump", "x", x, "NHWC").astype(np.float32)
    layers = layers_of(model, x.shape)
    outputs = {INPUT: np.asarray(x)}
    for layer in layers.layers:
        outputs[layer.number] = layers.run(layer, outputs)
    named = {"input": x} | {layers.key_of(layer, not is_archive): outputs[layer.number] for layer in layers.layers}
    arrays: dict[str, Any] = {
        key: np.asarray(each, "<f4").transpose(axes_of(layout) if each.ndim == 4 else range(each.ndim))
        for key, each in named.items()
    }
    if is_archive:
        arrays[VERSION_KEY] = VERSION
        with writing(path) as file:
            np.savez(file, **arrays)
        return
    facts = {VERSION_KEY: VERSION, "layout": layout, "height": x.shape[1], "width": x.shape[2], "channels": x.shape[3]}
    with writing_folder(path) as folder:
        for key, array in arrays.items():
            (folder / f"{key}.bin").write_bytes(array.tobytes())
        shapes = {f"{key}.bin": array.shape for key, array in arrays.items()}
        (folder / MANIFEST).write_text(json.dumps(facts | {"shapes": shapes}) + "\n")
