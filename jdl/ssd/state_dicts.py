"""Recognises and loads the state dicts of PyTorch's SSDs."""

import itertools
from collections.abc import Iterator

from flax import nnx

from jdl import nn
from jdl._base.errors import WeightsError
from jdl._modules.state_dicts import Tensors, by_path, fill, without_prefix
from jdl.ssd._ssd300 import SSD300
from jdl.ssd._ssdlite import SSDLite, mobilenet_blocks

_VGG = [0, 2, 5, 7, 10, 12, 14, 17, 19, 21]
_TORCHVISION_EXTRAS = "0.1 0.3 0.5 0.7.1 0.7.3 1.0 1.2 2.0 2.2 3.0 3.2 4.0 4.2".split()
_TORCHVISION_HEAD = ("head.regression_head.module_list", "head.classification_head.module_list")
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
        _TORCHVISION_HEAD,
    ),
}


def from_state_dict(tensors: Tensors, where: object) -> SSD300 | SSDLite | None:
    """Returns None if the tensors are not those of an SSD that jdl has."""
    return _ssd300(tensors, where) or _ssdlite(tensors, where)


def _ssd300(stored: Tensors, where: object) -> SSD300 | None:
    for variant, (scale, trunk, (codes, classes)) in _NAMES.items():
        tensors = without_prefix(stored, scale) or {}
        if (bias := tensors.get(f"{classes}.0.bias")) is not None and bias.size >= 8:
            model = nnx.eval_shape(lambda: SSD300(bias.size // 4, variant=variant, rngs=nnx.Rngs(0)))  # noqa: B023
            names = dict(zip(trunk, (f"stages.{path}" for path in by_path(model.stages, nn.ConvBlock)), strict=True))
            names |= {scale: "normalize.scale", codes: "head.code_layers", classes: "head.class_layers"}
            fill(model, tensors, names, where)
            return model
    return None


def _ssdlite(stored: Tensors, where: object) -> SSDLite | None:
    tensors = without_prefix(stored, "backbone.features.1.0.1.0.weight") or {}
    if (bias := tensors.get(f"{_TORCHVISION_HEAD[1]}.0.1.bias")) is None or bias.size < 12:
        return None
    # The hidden channels of the backbone's blocks tell its width, and whether its tail is reduced.
    found = sorted(len(array) for name, array in tensors.items() if "features" in name and array.shape[1:2] == (1,))
    widths = (thousandths / 1000 for thousandths in (1000, *range(250, 3001, 250), *range(100, 3001, 5)))
    for width, reduced in itertools.product(widths, (True, False)):
        if sorted(block.hidden for block in mobilenet_blocks(width, reduced)) == found:
            break
    else:
        raise WeightsError(f"{where}: has the names of SSDLite, but no width of MobileNetV3-Large has its channels")
    model = nnx.eval_shape(lambda: SSDLite(bias.size // 6, width=width, reduced_tail=reduced, rngs=nnx.Rngs(0)))
    fill(model, tensors, dict(_ssdlite_names(model)), where)
    return model


def _ssdlite_names(model: SSDLite) -> Iterator[tuple[str, str]]:
    def names(theirs: str, ours: str, module: object) -> Iterator[tuple[str, str]]:
        if isinstance(module, nn.ConvBlock):
            yield from ((f"{theirs}.0", ours), (f"{theirs}.1", f"{ours}.norm")) if module.norm else [(theirs, ours)]
        elif isinstance(module, nn.SqueezeExcite):
            yield from ((f"{theirs}.fc1", f"{ours}.reduce"), (f"{theirs}.fc2", f"{ours}.expand"))
        elif isinstance(module, nn.InvertedResidual):
            # torchvision cuts one block after its first convolution, and keeps the rest under their old numbers.
            is_cut = ours == "stages.1.layers.0"
            parts = (part for part in ("expand", "depthwise", "excite", "project") if getattr(module, part))
            for index, part in enumerate(parts, is_cut):
                yield from names(
                    f"{theirs}{'' if is_cut else '.block'}.{index}", f"{ours}.{part}", getattr(module, part)
                )
        elif isinstance(module, nnx.Sequential):
            for index, layer in enumerate(module.layers):
                yield from names(f"{theirs}.{index}", f"{ours}.layers.{index}", layer)

    for index, stage in enumerate(model.stages):
        yield from names(
            f"backbone.features.{index}" if index < 2 else f"backbone.extra.{index - 2}", f"stages.{index}", stage
        )
    for theirs, ours in zip(_TORCHVISION_HEAD, ("code_layers", "class_layers"), strict=True):
        for index, layer in enumerate(getattr(model.head, ours)):
            yield from names(f"{theirs}.{index}", f"head.{ours}.{index}", layer)
