"""ResNet as a detector's backbone."""

import functools
from collections.abc import Mapping, Sequence
from typing import Unpack

import jax
from flax import nnx

from jdl import ops
from jdl._backend.activations import Activation
from jdl._base import checks
from jdl._base.errors import JdlError
from jdl._modules.building import BlockOptions, ConvOptions, shared_options
from jdl._modules.state_dicts import Tensors, original_names, prefix_of
from jdl.nn._convolution import ConvBlock

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_STRIDES = (4, 8, 16, 32)
_NAMES = {
    "bn1": "conv1.norm",
    "layer*.*.bn*": "layer*.*.conv*.norm",
    "layer*.*.downsample.0": "layer*.*.downsample",
    "layer*.*.downsample.1": "layer*.*.downsample.norm",
    "fc": None,
}


class ResNetBlock(nnx.Module):
    """Two 3x3 convolutions or, if it is narrower inside, a 3x3 one between two 1x1 ones. The 3x3 has the stride."""

    def __init__(self, in_features: int, hidden: int, out_features: int, stride: int, shared: BlockOptions) -> None:
        conv = functools.partial(ConvBlock, **shared)
        linear = functools.partial(conv, activation="linear")
        is_basic = hidden == out_features
        self.conv1 = conv(in_features, hidden, 3, strides=stride) if is_basic else conv(in_features, hidden, 1)
        self.conv2 = linear(hidden, hidden, 3) if is_basic else conv(hidden, hidden, 3, strides=stride)
        self.conv3 = None if is_basic else linear(hidden, out_features, 1)
        keeps_shape = (in_features, stride) == (out_features, 1)
        self.downsample = None if keeps_shape else linear(in_features, out_features, 1, strides=stride)

    def __call__(self, x: jax.Array) -> jax.Array:
        shortcut = x if self.downsample is None else self.downsample(x)
        y = self.conv2(self.conv1(x))
        return ops.activate(ops.merge_sum(y if self.conv3 is None else self.conv3(y), shortcut), self.conv1.activation)


class ResNet(nnx.Module):
    """ResNet (He et al., 2016, arXiv:1512.03385) without its classifier. It returns a list of maps, the finest first.

    `jdl.load_state_dict(resnet, file)` fills it from the state dict of torchvision's or timm's resnet18 to resnet152.
    Those weights take RGB from 0 to 1, less `MEAN` and divided by `STD`.

    Args:
        depth: 18, 34, 50, 101 or 152.
        strides: the strides of the maps to return, from 4, 8, 16 and 32.
        width: the stem's channels, in proportion to which the others are.
        in_features: the input's channels.
        activation: the activation throughout.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Attributes:
        out_features: the channels of each map that it returns.
        conv1, layer1, layer2, layer3, layer4: the stem, and each stage's list of blocks.
        MEAN, STD: ImageNet's, for each channel.

    Example:
        >>> resnet = jdl.nn.ResNet(18, strides=(16, 32), width=2, rngs=nnx.Rngs(0))
        >>> [each.shape for each in jax.eval_shape(jdl.for_inference(resnet), jnp.ones((1, 64, 96, 3)))]
        [(1, 4, 6, 8), (1, 2, 3, 16)]
    """

    MEAN = (0.485, 0.456, 0.406)
    STD = (0.229, 0.224, 0.225)

    def __init__(
        self,
        depth: int,
        *,
        strides: Sequence[int] = (8, 16, 32),
        width: int = 64,
        in_features: int = 3,
        activation: Activation = "relu",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("ResNet", options, activation, rngs)
        if depth not in _BLOCKS:
            raise JdlError(f"ResNet: depth must be one of {', '.join(map(str, _BLOCKS))}, not {depth!r}")
        self.strides = tuple(each for each in _STRIDES if isinstance(strides, Sequence) and each in strides)
        if not self.strides or self.strides != tuple(strides):
            raise JdlError(f"ResNet: strides must list some of {_STRIDES}, in that order, not {strides!r}")
        self.conv1 = ConvBlock(in_features, checks.positive("ResNet", "width", width), 7, strides=2, **shared)
        widths = [(width << level) * (4 if depth >= 50 else 1) for level in range(4)]

        def stage(level: int) -> nnx.List:
            hidden, out = width << level, widths[level]
            first = ResNetBlock([width, *widths][level], hidden, out, 2 if level else 1, shared)
            return nnx.List(
                [first, *(ResNetBlock(out, hidden, out, 1, shared) for _ in range(1, _BLOCKS[depth][level]))]
            )

        self.layer1, self.layer2, self.layer3, self.layer4 = map(stage, range(4))
        self.out_features = tuple(widths[_STRIDES.index(stride)] for stride in self.strides)

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        x = ops.max_pool(self.conv1(x), 3, strides=2, padding=1)
        maps = {}
        for stride, stage in zip(_STRIDES, (self.layer1, self.layer2, self.layer3, self.layer4), strict=True):
            if stride <= self.strides[-1]:
                for block in stage:
                    x = block(x)
                maps[stride] = x
        return [maps[stride] for stride in self.strides]


@original_names.register
def _torchvision_names(model: ResNet, tensors: Tensors) -> Mapping[str, str | None]:
    prefix = prefix_of(tensors, "layer1.0.conv1.weight") or ""
    return {prefix.removesuffix("."): ""} | {prefix + theirs: ours for theirs, ours in _NAMES.items()}
