"""SSD300 on VGG16."""

import functools
from typing import Any

import jax
import numpy as np
from flax import nnx

from jdl import nn
from jdl._base import checks
from jdl._base.detector import DetectorSpec, same_functions
from jdl._base.errors import ShapeError
from jdl._modules.model import Model
from jdl._modules.tensors import architecture_of, described
from jdl.ssd._head import MultiBoxHead
from jdl.ssd._output import PriorDecoder
from jdl.ssd._priors import ssd300_maps, ssd300_priors

_INPUT = (300, 300, 3)


class SSD300(Model):
    """SSD300-VGG16: [N, 300, 300, 3] to codes [N, 8732, 4] and logits [N, 8732, num_classes].

    Its input is RGB from 0 to 255, less the mean in `detector_spec`; `jdl.detect` sees to that.

    Args:
        num_classes: the number of classes, including the background.
        variant: whose priors and mean to use: "caffe", "amdegroot" or "torchvision".
        rngs: the source of the initial weights.

    Attributes:
        detector_spec: how `jdl.detect` and `jdl.train` use it.

    Example:
        >>> model = nnx.eval_shape(lambda: jdl.ssd.SSD300(21, variant="amdegroot", rngs=nnx.Rngs(0)))
        >>> sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model)))
        26285486
    """

    detector_spec: DetectorSpec

    def __init__(self, num_classes: int, *, variant: str, rngs: nnx.Rngs) -> None:
        maps = ssd300_maps(variant)
        conv = functools.partial(nn.ConvBlock, batch_norm=False, activation="relu", rngs=rngs)

        def stack(inputs: int, outputs: int, count: int) -> list[nn.ConvBlock]:
            return [conv(outputs if index else inputs, outputs, 3) for index in range(count)]

        def extra(inputs: int, outputs: int, **options: Any) -> nnx.Sequential:
            return nnx.Sequential(conv(inputs, outputs // 2, 1), conv(outputs // 2, outputs, 3, **options))

        to_conv4_3 = [*stack(3, 64, 2), nn.MaxPool(2), *stack(64, 128, 2), nn.MaxPool(2), *stack(128, 256, 3)]
        to_conv4_3 += [nn.MaxPool(2, ceil_mode=True), *stack(256, 512, 3)]
        to_fc7 = [nn.MaxPool(2), *stack(512, 512, 3), nn.MaxPool(3, strides=1, padding=1)]
        to_fc7 += [conv(512, 1024, 3, kernel_dilation=6), conv(1024, 1024, 1)]
        extras = [extra(1024, 512, strides=2), extra(512, 256, strides=2)]
        extras += [extra(256, 256, padding="VALID") for _ in range(2)]
        self.stages = nnx.List([nnx.Sequential(*to_conv4_3), nnx.Sequential(*to_fc7), *extras])
        self.normalize = nn.L2Normalize(512)
        counts = [each.priors_per_cell for each in maps]
        self.head = MultiBoxHead([512, 1024, 512, 256, 256, 256], counts, num_classes, rngs=rngs)
        self.variant = variant
        self.detector_spec = _spec(variant)

    @property
    def priors(self) -> np.ndarray:
        """[8732, 4]."""
        return ssd300_priors(self.variant)

    def features(self, x: jax.Array) -> list[jax.Array]:
        """The six maps that the head reads. The first is normalised; the trunk goes on from it as it was."""
        x = checks.floats("SSD300", "x", x, "NHWC")
        if x.shape[1:] != _INPUT:
            raise ShapeError(f"SSD300: its priors are made for an input of [N, 300, 300, 3], not {list(x.shape)}")
        first, *others = [x := stage(x) for stage in self.stages]
        return [self.normalize(first), *others]

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.head(self.features(x))


@functools.cache  # so that two models' specs compare equal
def _spec(variant: str) -> DetectorSpec:
    priors = ssd300_priors(variant)
    if variant == "torchvision":
        return PriorDecoder(priors, max_growth=1000 / 16, clip=True).spec(
            _INPUT, (0.48235, 0.45882, 0.40784), std=1 / 255
        )
    return PriorDecoder(priors).spec(_INPUT, (123 / 255, 117 / 255, 104 / 255), std=1 / 255)


@architecture_of.register
def _architecture(model: SSD300) -> dict[str, Any] | None:
    if not same_functions(model.detector_spec, _spec(model.variant)):
        return None
    return described(model, SSD300, num_classes=model.head.num_classes, variant=model.variant)
