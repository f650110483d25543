"""The heads that give an anchor-free detector masks, keypoints or rotated boxes."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jdl import ops
from jdl._backend.activations import Activation
from jdl._base import checks
from jdl._modules.building import BlockOptions, ConvOptions, cells_of, keypoint_shape, shared_options, without_norm
from jdl._tasks.anchor_free import COCO_KEYPOINTS
from jdl.nn._convolution import ConvBlock
from jdl.nn._necks import upsampled
from jdl.nn._sampling import ConvTranspose

PrototypeSource = Literal["finest", "all"] | None


class Prototypes(nnx.Module):
    """Makes the maps of which every mask is a weighted sum (Bolya et al., 2019, arXiv:1904.02689).

    It takes a list of [N, H, W, C] maps, the finest first, and returns [N, 2H, 2W, count] for the finest: a 3x3
    convolution, a transposed one that doubles the size, another 3x3 one, and a 1x1 one. Given several maps, it first
    adds each to the finest through a 1x1 convolution, and smooths the sum with a 3x3 one, as YOLO26 does.

    Args:
        in_features: each map's channels, the finest first.
        count: the number of prototypes.
        features: the channels inside; by default the finest map's.
        activation: the activation of all but the transposed convolution.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Example:
        >>> jdl.nn.Prototypes([8], 4, rngs=nnx.Rngs(0))([jnp.ones((1, 4, 6, 8))]).shape
        (1, 8, 12, 4)
    """

    def __init__(
        self,
        in_features: Sequence[int],
        count: int = 32,
        *,
        features: int | None = None,
        activation: Activation = "silu",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        conv = functools.partial(ConvBlock, **shared_options("Prototypes", options, activation, rngs))
        finest, *coarser = checks.channel_counts("Prototypes", in_features)
        hidden = finest if features is None else features
        self.refine = nnx.List(conv(each, finest, 1) for each in coarser)
        self.fuse = conv(finest, hidden, 3) if coarser else None
        self.enter = conv(hidden if coarser else finest, hidden, 3)
        precision, implementation = self.enter.precision, self.enter.implementation
        self.upsample = ConvTranspose(
            hidden, hidden, 2, strides=2, precision=precision, implementation=implementation, rngs=rngs
        )
        self.smooth = conv(hidden, hidden, 3)
        self.project = conv(hidden, count, 1)

    def __call__(self, maps: Sequence[jax.Array]) -> jax.Array:
        x, *coarser = checks.maps("Prototypes", maps, len(self.refine) + 1)
        for level, (refine, coarse) in enumerate(zip(self.refine, coarser, strict=True)):
            y = upsampled("Prototypes", refine(coarse), x, 2 << level)
            x = ops.merge_sum(y, x.astype(y.dtype))
        return self.project(self.smooth(self.upsample(self.enter(x if self.fuse is None else self.fuse(x)))))


class TaskHead(nnx.Module):
    """Predicts some values for every cell, with two 3x3 convolutions and a linear 1x1 one for each map.

    The last kernel starts at zero. Every cell then gives `start`, and the first gradients of a new head do not disturb
    a trained network below it.
    """

    def __init__(
        self, in_features: Sequence[int], start: Sequence[float], features: int | None, shared: BlockOptions
    ) -> None:
        in_features = checks.channel_counts(type(self).__name__, in_features)
        self.features = hidden = max(in_features[0] // 4, len(start)) if features is None else features
        conv = functools.partial(ConvBlock, **shared)
        last = functools.partial(ConvBlock, **without_norm(shared) | {"kernel_init": nnx.initializers.zeros})
        last = functools.partial(last, bias_init=lambda key, shape, dtype: jnp.array(start, dtype))
        self.layers = nnx.List(
            nnx.Sequential(conv(each, hidden, 3), conv(hidden, hidden, 3), last(hidden, len(start), 1))
            for each in in_features
        )

    def __call__(self, maps: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        maps = checks.maps(type(self).__name__, maps, len(self.layers))
        values = [layer(x) for layer, x in zip(self.layers, maps, strict=True)]
        return (cells_of(values, values[0].shape[3]),)


class MaskHead(TaskHead):
    """Turns a list of maps into each cell's coefficients [N, K, count] and the prototypes [N, 2H, 2W, count].

    `jdl.ops.assemble_masks` and `mask_loss` take the two. `DecoupledHead(task="segment")` holds one.

    Args:
        in_features: each map's channels, the finest first.
        count: the number of prototypes.
        prototypes: "finest" makes them from that map, and "all" from every map, as YOLO26 does. None leaves them out,
            for a second head that shares another's.
        features: the branches' channels; by default the larger of `count` and a quarter of the finest map's.
        activation: the 3x3 convolutions' activation.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Attributes:
        layers: the branch for each map.
        prototypes: the `Prototypes`, or None.

    Example:
        >>> head = jdl.nn.MaskHead([8, 16], 4, rngs=nnx.Rngs(0))
        >>> [each.shape for each in head([jnp.ones((1, 4, 6, 8)), jnp.ones((1, 2, 3, 16))])]
        [(1, 30, 4), (1, 8, 12, 4)]
    """

    def __init__(
        self,
        in_features: Sequence[int],
        count: int = 32,
        *,
        prototypes: PrototypeSource = "finest",
        features: int | None = None,
        activation: Activation = "silu",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("MaskHead", options, activation, rngs)
        checks.choice("MaskHead", "prototypes", prototypes or "all", ("finest", "all"))
        super().__init__(in_features, [0.0] * checks.positive("MaskHead", "count", count), features, shared)
        sources = in_features if prototypes == "all" else in_features[:1]
        self.prototypes = Prototypes(sources, count, **shared) if prototypes else None

    def __call__(self, maps: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        if self.prototypes is None:
            return super().__call__(maps)
        return *super().__call__(maps), self.prototypes(maps[: len(self.prototypes.refine) + 1])


class KeypointHead(TaskHead):
    """Turns a list of maps into a tuple of one array: each cell's keypoint logits [N, K, points * values].

    `jdl.ops.decode_keypoints` and `keypoint_loss` take them as [N, K, points, values]. A fresh head puts every point at
    its cell's centre. `DecoupledHead(task="pose")` holds one.

    Args:
        in_features: each map's channels, the finest first.
        keypoints: the number of points, and 3 or 2 values for each: with a confidence or without.
        direct: the logits are for the rule "yolo26", and not "yolov8". It changes only how they start.
        features: the branches' channels; by default the larger of all the values and a quarter of the finest map's.
        activation: the 3x3 convolutions' activation.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Example:
        >>> (logits,) = jdl.nn.KeypointHead([8], (1, 3), rngs=nnx.Rngs(0))([jnp.ones((1, 1, 2, 8))])
        >>> print(jdl.ops.decode_keypoints(logits[:, :, None], (8, 16), strides=[8])[0, :, 0])
        [[0.25 0.5  0.5 ]
         [0.75 0.5  0.5 ]]
    """

    def __init__(
        self,
        in_features: Sequence[int],
        keypoints: tuple[int, int] = COCO_KEYPOINTS,
        *,
        direct: bool = False,
        features: int | None = None,
        activation: Activation = "silu",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        self.keypoints = points, values = keypoint_shape("KeypointHead", keypoints)
        centre = 0.0 if direct else 0.25
        start = [centre, centre, 0.0][:values] * points
        super().__init__(in_features, start, features, shared_options("KeypointHead", options, activation, rngs))


class AngleHead(TaskHead):
    """Turns a list of maps into a tuple of one array: the logit of each cell's angle, [N, K, 1].

    `jdl.ops.decode_angles` turns them into radians. A fresh head gives 0, so the boxes of a trained detector stay as
    they were. `DecoupledHead(task="obb")` holds one.

    Args:
        in_features: each map's channels, the finest first.
        direct: the logits are for the rule "yolo26", and not "yolov8". It changes only how they start.
        features: the branches' channels; by default a quarter of the finest map's.
        activation: the 3x3 convolutions' activation.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Example:
        >>> (logits,) = jdl.nn.AngleHead([8], rngs=nnx.Rngs(0))([jnp.ones((1, 1, 2, 8))])
        >>> print(abs(jdl.ops.decode_angles(logits[..., 0])).round(6))
        [[0. 0.]]
    """

    def __init__(
        self,
        in_features: Sequence[int],
        *,
        direct: bool = False,
        features: int | None = None,
        activation: Activation = "silu",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        start = [0.0 if direct else -math.log(3)]  # whose sigmoid is a quarter
        super().__init__(in_features, start, features, shared_options("AngleHead", options, activation, rngs))
