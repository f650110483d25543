"""Necks, which mix the maps of a backbone. Each takes and returns a list of maps, the finest first."""

import functools
from collections.abc import Callable, Sequence
from typing import Unpack, cast

import jax
from flax import nnx

from jdl import ops
from jdl._backend.activations import Activation
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError
from jdl._modules.building import ConvOptions, shared_options
from jdl._modules.wrapping import LayerLike
from jdl.nn._convolution import ConvBlock
from jdl.nn._mobile import SeparableConv
from jdl.nn._stages import C2f, made_by

# Makes the block after a merge, from its input's and its output's channels.
StageFactory = Callable[[int, int], LayerLike]


class FPN(nnx.Module):
    """The feature pyramid network (Lin et al., 2017, arXiv:1612.03144).

    A 1x1 convolution brings each map to the same channels. From the coarsest on, each sum is upsampled and added to
    the next map, and a 3x3 convolution smooths each sum. Each map must be half the size of the one before, rounded up.

    Args:
        in_features: each map's channels, the finest first.
        features: the channels of every output.
        extra_levels: the number of coarser outputs to add, as P6 and P7 are in FCOS (arXiv:1904.01355). Each is a 3x3
            convolution at stride 2 of the output before it, with a ReLU between two of them.
        batch_norm: give the convolutions batch norm in place of a bias.
        activation: the convolutions' activation.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Example:
        >>> maps = jdl.nn.FPN([4, 8], 16, rngs=nnx.Rngs(0))([jnp.ones((1, 4, 6, 4)), jnp.ones((1, 2, 3, 8))])
        >>> [each.shape for each in maps]
        [(1, 4, 6, 16), (1, 2, 3, 16)]
    """

    def __init__(  # type: ignore[misc]  # batch_norm has its own default here
        self,
        in_features: Sequence[int],
        features: int,
        *,
        extra_levels: int = 0,
        batch_norm: bool = False,
        activation: Activation = "linear",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        if not batch_norm:
            options.setdefault("norm", None)
        if not isinstance(extra_levels, int) or extra_levels < 0:
            raise JdlError(f"FPN: extra_levels must be an integer of at least 0, not {extra_levels!r}")
        in_features = checks.channel_counts("FPN", in_features)
        conv = functools.partial(ConvBlock, **shared_options("FPN", cast(ConvOptions, options), activation, rngs))
        self.laterals = nnx.List(conv(each, features, 1) for each in in_features)
        self.outputs = nnx.List(conv(features, features, 3) for _ in in_features)
        self.extras = nnx.List(conv(features, features, 3, strides=2) for _ in range(extra_levels))

    def __call__(self, maps: Sequence[jax.Array]) -> list[jax.Array]:
        maps = checks.maps("FPN", maps, len(self.laterals))
        sums = [self.laterals[-1](maps[-1])]
        for level in reversed(range(len(maps) - 1)):
            sums.insert(0, ops.merge_sum(self.laterals[level](maps[level]), upsampled("FPN", sums[0], maps[level])))
        outputs = [output(each) for output, each in zip(self.outputs, sums, strict=True)]
        for index, extra in enumerate(self.extras):
            outputs.append(extra(ops.activate(outputs[-1], "relu") if index else outputs[-1]))
        return outputs


class PAN(nnx.Module):
    """The path aggregation neck of YOLOv5 and its successors (Liu et al., 2018, arXiv:1803.01534).

    From the coarsest map to the finest, each is upsampled, joined to the next along the channels, and goes through a
    block. Then the same happens in the other direction, with a 3x3 convolution at stride 2. Each map must be half the
    size of the one before, rounded up.

    Args:
        in_features: each map's channels, the finest first.
        out_features: each output's channels; by default the same.
        block: makes a block, given its input's and its output's channels. By default it is YOLOv8's, a `C2f` with no
            shortcuts.
        last_block: makes the coarsest output's block, if that differs.
        lateral: narrow each map with a 1x1 convolution before it is upsampled, as YOLOv5 and YOLOX do.
        separable: downsample with a `SeparableConv`.
        activation: the convolutions' activation.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`. They do not reach a `block` of your own.

    Attributes:
        laterals, top_down, downsamples, bottom_up: the modules between each map and the next, the finest first.

    Example:
        >>> maps = jdl.nn.PAN([4, 8], rngs=nnx.Rngs(0))([jnp.ones((1, 4, 6, 4)), jnp.ones((1, 2, 3, 8))])
        >>> [each.shape for each in maps]
        [(1, 4, 6, 4), (1, 2, 3, 8)]
    """

    def __init__(
        self,
        in_features: Sequence[int],
        out_features: Sequence[int] | None = None,
        *,
        block: StageFactory | None = None,
        last_block: StageFactory | None = None,
        lateral: bool = False,
        separable: bool = False,
        activation: Activation = "silu",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("PAN", options, activation, rngs)
        in_features = checks.channel_counts("PAN", in_features)
        out = checks.per_axis("PAN", "out_features", out_features or in_features, len(in_features))
        if len(out) < 2:
            raise ShapeError(f"PAN: needs at least two maps, but in_features is {in_features}")
        stage: Callable[..., LayerLike] = block or functools.partial(C2f, shortcut=False, **shared)
        gaps = range(len(out) - 1)
        coarser = [*out[1:-1], in_features[-1]]  # the channels that the top-down path brings to each gap
        passed = out if lateral else coarser
        blocks = [*[stage] * (len(gaps) - 1), last_block or stage]
        downsample = SeparableConv if separable else ConvBlock
        self.laterals = nnx.List(ConvBlock(coarser[i], out[i], 1, **shared) for i in gaps if lateral)
        self.top_down = nnx.List(made_by("PAN", stage, passed[i] + in_features[i], out[i]) for i in gaps)
        self.downsamples = nnx.List(downsample(out[i], out[i], 3, strides=2, **shared) for i in gaps)
        self.bottom_up = nnx.List(made_by("PAN", blocks[i], out[i] + passed[i], out[i + 1]) for i in gaps)

    def __call__(self, maps: Sequence[jax.Array]) -> list[jax.Array]:
        *finer, x = checks.maps("PAN", maps, len(self.top_down) + 1)
        passed: list[jax.Array] = []
        for level in reversed(range(len(finer))):
            passed.insert(0, self.laterals[level](x) if self.laterals else x)
            x = self.top_down[level](ops.concat(upsampled("PAN", passed[0], finer[level]), finer[level]))
        outputs = [x]
        for downsample, block, coarse in zip(self.downsamples, self.bottom_up, passed, strict=True):
            outputs.append(block(ops.concat(downsample(outputs[-1]), coarse)))
        return outputs


def upsampled(op: str, coarse: jax.Array, fine: jax.Array, factor: int = 2) -> jax.Array:
    """Repeats a pyramid's coarse map to the size of a finer one, whose sides may be odd."""
    height, width = fine.shape[1:3]
    if coarse.shape[1:3] != (-(-height // factor), -(-width // factor)):
        raise ShapeError(
            f"{op}: each map must be half the size of the one before it, but {coarse.shape} follows {fine.shape}"
        )
    return ops.upsample(coarse, factor)[:, :height, :width]
