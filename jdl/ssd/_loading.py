"""Loads the state dicts of the two PyTorch SSD300s."""

import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import nnx

from jdl import nn
from jdl._base.errors import WeightsError
from jdl._base.files import PathLike, describe_impostor, reading
from jdl.ssd._ssd300 import SSD300

MAX_BYTES = 2 << 30

_VGG = [0, 2, 5, 7, 10, 12, 14, 17, 19, 21]
_TORCHVISION_EXTRAS = "0.1 0.3 0.5 0.7.1 0.7.3 1.0 1.2 2.0 2.2 3.0 3.2 4.0 4.2".split()
# The L2 scale, the trunk's convolutions in order, and the prefixes of the code and class layers.
_NAMES = {
    "amdegroot": (
        "L2Norm.weight",
        [f"vgg.{i}" for i in [*_VGG, 24, 26, 28, 31, 33]] + [f"extras.{i}" for i in range(8)],
        ("loc", "conf"),
    ),
    "torchvision": (
        "backbone.scale_weight",
        [f"backbone.features.{i}" for i in _VGG] + [f"backbone.extra.{i}" for i in _TORCHVISION_EXTRAS],
        ("head.regression_head.module_list", "head.classification_head.module_list"),
    ),
}


def load_ssd300(path: PathLike) -> SSD300:
    """Loads a state dict of amdegroot/ssd.pytorch or of torchvision, saved as .npz or safetensors.

    The project and the number of classes are read from the file. Every tensor must be there, and no other.
    A .pth is a pickle, which jdl never opens. Convert one that you trust where PyTorch is installed:
    `numpy.savez("ssd.npz", **torch.load("ssd.pth", "cpu", weights_only=True))`.

    Args:
        path: the .npz or .safetensors file.

    Example:
        >>> np.savez(tmp_path / "other.npz", weight=np.zeros(3))
        >>> jdl.ssd.load_ssd300(tmp_path / "other.npz")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        jdl._base.errors.WeightsError: ...other.npz: is not a state dict of amdegroot's or torchvision's SSD300...
    """
    # DataParallel puts "module." before every name.
    tensors = {name.removeprefix("module."): array for name, array in _read_tensors(path).items()}
    variant = next((each for each, names in _NAMES.items() if names[0] in tensors), None)
    class_bias = tensors.get(f"{_NAMES[variant][2][1]}.0.bias") if variant else None
    if variant is None or class_bias is None or class_bias.size < 8:
        raise WeightsError(
            f"{path}: is not a state dict of amdegroot's or torchvision's SSD300; its names begin {list(tensors)[:3]}"
        )
    model = nnx.eval_shape(lambda: SSD300(class_bias.size // 4, variant=variant, rngs=nnx.Rngs(0)))
    variables = _variables_by_name(model)
    for fault, names in (("lacks", variables.keys() - tensors), ("has unknown", tensors.keys() - variables)):
        if names:
            raise WeightsError(f"{path}: {fault} tensors ({len(names)}), such as {min(names)}")
    for name, variable in variables.items():
        array = tensors[name]
        axes = (3, 2, 0, 1) if len(variable.shape) == 4 else (0,)
        if array.shape != (needed := tuple(variable.shape[axis] for axis in axes)):
            raise WeightsError(f"{path}: {name} has shape {array.shape}, but must have {needed}")
        if not jax.numpy.issubdtype(array.dtype, np.floating) or not np.isfinite(array).all():
            raise WeightsError(f"{path}: {name} must hold finite floats")
        variable.set_value(jax.device_put(array.astype(np.float32).transpose(np.argsort(axes))))
    model.eval()
    return model


def _variables_by_name(model: SSD300) -> dict[str, Any]:
    scale, trunk, (codes, classes) = _NAMES[model.variant]
    blocks = [layer for stage in model.stages for layer in stage.layers if isinstance(layer, nn.ConvBlock)]
    named = dict(zip(trunk, blocks, strict=True))
    for prefix, layers in ((codes, model.head.code_layers), (classes, model.head.class_layers)):
        named |= {f"{prefix}.{index}": layer for index, layer in enumerate(layers)}
    variables: dict[str, Any] = {scale: model.normalize.scale}
    for name, block in named.items():
        variables |= {f"{name}.weight": block.kernel, f"{name}.bias": block.bias}
    return variables


def _read_tensors(path: PathLike) -> dict[str, np.ndarray]:
    with reading(path, WeightsError) as file:
        start = file.read(256)
    if impostor := describe_impostor(start):
        raise WeightsError(f"{path}: this is not a weights file but {impostor}")
    try:
        members = []
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
        if start.startswith(b"\x80\x02\x8a") or any(member.filename.endswith(".pkl") for member in members):
            raise WeightsError(
                f"{path}: is a PyTorch pickle, which jdl never opens. If you trust it, convert it with "
                "numpy.savez('ssd.npz', **torch.load(path, 'cpu', weights_only=True))"
            )
        if max(Path(path).stat().st_size, sum(member.file_size for member in members)) > MAX_BYTES:
            raise WeightsError(f"{path}: holds over {MAX_BYTES >> 30} GiB, which is too much for an SSD300")
        if not members:
            return safetensors.numpy.load_file(path)
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(arrays[name]) for name in arrays}
    except WeightsError:
        raise
    except Exception as error:  # both libraries raise many kinds for a damaged file
        raise WeightsError(f"{path}: is not a whole .npz or safetensors file: {error}") from None
