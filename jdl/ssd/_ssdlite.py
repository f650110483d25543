"""SSDLite on MobileNetV3-Large."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jdl import nn
from jdl._base import checks
from jdl._base.detector import DetectorSpec, same_functions
from jdl._base.errors import JdlError, ShapeError
from jdl._modules.building import ConvOptions
from jdl._modules.model import Model
from jdl._modules.tensors import architecture_of, described
from jdl.ssd._head import MultiBoxHead
from jdl.ssd._output import PriorDecoder
from jdl.ssd._priors import PriorMap, prior_boxes

_INPUT = (320, 320, 3)
_NORM: ConvOptions = {"epsilon": 1e-3, "momentum": 0.97}


class MobileBlock(NamedTuple):
    kernel: int
    hidden: int
    out: int
    stride: int
    has_excite: bool


# Table 1 of the MobileNetV3 paper.
_LARGE = [
    *[(3, 16, 16, 1, False), (3, 64, 24, 2, False), (3, 72, 24, 1, False)],
    *[(5, 72, 40, 2, True), (5, 120, 40, 1, True), (5, 120, 40, 1, True)],
    *[(3, 240, 80, 2, False), (3, 200, 80, 1, False), (3, 184, 80, 1, False), (3, 184, 80, 1, False)],
    *[(3, 480, 112, 1, True), (3, 672, 112, 1, True)],
]
_RELU_BLOCKS = 6  # The later ones have hard swish.


def _rounded(channels: float) -> int:
    """Rounds to a multiple of 8, and never down by over a tenth."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 * (rounded < 0.9 * channels)


def mobilenet_blocks(width: float, reduced_tail: bool) -> list[MobileBlock]:
    tail = 80 if reduced_tail else 160
    rows = [*_LARGE, (5, 672, tail, 2, True), *[(5, 6 * tail, tail, 1, True)] * 2]
    return [
        MobileBlock(k, _rounded(hidden * width), _rounded(out * width), stride, excite)
        for k, hidden, out, stride, excite in rows
    ]


class SSDLite(Model):
    """SSDLite on MobileNetV3-Large (Howard et al., 2019, arXiv:1905.02244), as torchvision has it.

    It takes [N, 320, 320, 3], RGB from -1 to 1, and returns codes [N, 3234, 4] and logits [N, 3234, num_classes].

    Args:
        num_classes: the number of classes, including the background.
        width: multiplies the backbone's channels.
        reduced_tail: halve the channels of its last three blocks, as the published COCO weights do.
        rngs: the source of the initial weights.

    Attributes:
        detector_spec: how `jdl.detect` and `jdl.train` use it.

    Example:
        >>> model = nnx.eval_shape(lambda: jdl.ssd.SSDLite(91, rngs=nnx.Rngs(0)))
        >>> sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
        3440060
    """

    detector_spec: DetectorSpec

    def __init__(self, num_classes: int, *, width: float = 1.0, reduced_tail: bool = True, rngs: nnx.Rngs) -> None:
        if not 0 < width <= 100:
            raise JdlError(f"SSDLite: width is a factor above 0, such as 0.75, not {width!r}")
        conv = functools.partial(nn.ConvBlock, rngs=rngs, **_NORM)
        blocks = mobilenet_blocks(width, reduced_tail)
        features = _rounded(16 * width)
        layers: list[nnx.Module] = [conv(3, features, 3, strides=2, activation="hard_swish")]
        self.stages: nnx.List[nnx.Sequential] = nnx.List()
        for index, (kernel, hidden, out, stride, has_excite) in enumerate(blocks):
            if index == len(_LARGE):  # The head reads this block's widened map, before the stride.
                self.stages.append(nnx.Sequential(*layers, conv(features, hidden, 1, activation="hard_swish")))
                layers = []
                features = hidden
            activation = "relu" if index < _RELU_BLOCKS else "hard_swish"
            block = functools.partial(nn.InvertedResidual, strides=stride, activation=activation, rngs=rngs, **_NORM)
            squeezed = _rounded(hidden // 4) if has_excite else None
            layers.append(block(features, hidden, out, kernel, squeeze_features=squeezed))
            features = out
        self.stages.append(nnx.Sequential(*layers, conv(features, 6 * features, 1, activation="hard_swish")))

        channels = [blocks[len(_LARGE)].hidden, 6 * features, 512, 256, 256, 128]
        conv = functools.partial(conv, activation="relu6")
        for features, out in itertools.pairwise(channels[1:]):
            half = out // 2
            depthwise = conv(half, half, 3, strides=2, feature_group_count=half)
            self.stages.append(nnx.Sequential(conv(features, half, 1), depthwise, conv(half, out, 1)))
        self.head = MultiBoxHead(channels, [6] * len(channels), num_classes, separable=True, rngs=rngs, **_NORM)
        self.width = width
        self.reduced_tail = reduced_tail
        self.detector_spec = _spec()

    @property
    def priors(self) -> np.ndarray:
        """[3234, 4]."""
        return _priors()

    def features(self, x: jax.Array) -> list[jax.Array]:
        """Returns the six maps that the head reads."""
        x = checks.floats("SSDLite", "x", x, "NHWC")
        if x.shape[1:] != _INPUT:
            raise ShapeError(f"SSDLite: its priors are made for an input of [N, 320, 320, 3], not {list(x.shape)}")
        return [x := stage(x) for stage in self.stages]

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.head(self.features(x))


def _priors() -> np.ndarray:
    sizes = _INPUT[0] * np.array([*np.linspace(0.2, 0.95, 6), 1])
    maps = [PriorMap((side, side), [sizes[i]], [sizes[i + 1]], [2, 3]) for i, side in enumerate((20, 10, 5, 3, 2, 1))]
    return prior_boxes(_INPUT[:2], maps, clip="sizes")


@functools.cache  # so that two models' specs compare equal
def _spec() -> DetectorSpec:
    return PriorDecoder(_priors(), max_growth=1000 / 16, clip=True).spec(_INPUT, mean=0.5, std=0.5)


@architecture_of.register
def _architecture(model: SSDLite) -> dict[str, Any] | None:
    if not same_functions(model.detector_spec, _spec()):
        return None
    return described(
        model, SSDLite, num_classes=model.head.num_classes, width=model.width, reduced_tail=model.reduced_tail
    )
