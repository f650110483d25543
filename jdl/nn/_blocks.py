"""The blocks of Darknet's YOLO networks, with their parts in the order of the cfgs."""

import functools
from collections.abc import Sequence
from typing import Unpack

import jax
from flax import nnx

from jdl import ops
from jdl._backend.activations import Activation
from jdl._base import checks
from jdl._modules.building import ConvOptions, shared_options
from jdl.nn._convolution import ConvBlock
from jdl.nn._stages import Bottleneck
from jdl.nn._stateless import Reorg


class Residual(Bottleneck):
    """Darknet-53's residual block, x + 3x3(1x1(x)) (Redmon and Farhadi, 2018, arXiv:1804.02767).

    Args:
        features: the channels of the input and the output.
        hidden_features: the channels between the two convolutions; half of `features` if None.
        activation: a name that `jdl.ops.activate` knows, or a callable.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Example:
        >>> jdl.nn.Residual(8, rngs=nnx.Rngs(0))(jnp.ones((1, 4, 6, 8))).shape
        (1, 4, 6, 8)
    """

    def __init__(
        self,
        features: int,
        *,
        hidden_features: int | None = None,
        activation: Activation = "leaky",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("Residual", options, activation, rngs)
        hidden = max(1, features // 2) if hidden_features is None else hidden_features
        super().__init__(features, hidden_features=hidden, kernel_sizes=(1, 3), **shared)


class CSP(nnx.Module):
    """YOLOv4's cross-stage partial block (Wang et al., 2019, arXiv:1911.11929).

    Two 1x1 convolutions make two halves. One goes through `depth` residual blocks, the other goes around
    them, and a last 1x1 convolution joins the two.

    Args:
        in_features: the input's channels.
        out_features: the output's channels.
        depth: the number of residual blocks.
        activation: a name that `jdl.ops.activate` knows, or a callable.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Example:
        >>> jdl.nn.CSP(4, 8, depth=2, rngs=nnx.Rngs(0))(jnp.ones((1, 4, 6, 4))).shape
        (1, 4, 6, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        depth: int = 1,
        activation: Activation = "mish",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("CSP", options, activation, rngs)
        half = max(1, out_features // 2)
        depth = checks.positive("CSP", "depth", depth)
        pointwise = functools.partial(ConvBlock, kernel_size=1, **shared)
        self.bypass = pointwise(in_features, half)
        self.enter = pointwise(in_features, half)
        self.residuals = nnx.Sequential(*(Residual(half, hidden_features=half, **shared) for _ in range(depth)))
        self.leave = pointwise(half, half)
        self.join = pointwise(2 * half, out_features)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.join(ops.concat(self.leave(self.residuals(self.enter(x))), self.bypass(x)))


class SPP(nnx.Module):
    """Spatial pyramid pooling (He et al., 2014, arXiv:1406.4729), as YOLO has it.

    It joins the maxima over each window at stride 1, in the order given, and then x.

    [N, H, W, C] to [N, H, W, C * (len(windows) + 1)]. The default order is that of Darknet's cfgs.

    Args:
        windows: the windows' sizes.
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> jdl.nn.SPP()(jnp.ones((1, 4, 6, 2))).shape
        (1, 4, 6, 8)
    """

    def __init__(self, windows: Sequence[int] = (13, 9, 5), *, rngs: nnx.Rngs | None = None) -> None:
        self.windows = tuple(checks.positive("SPP", "each window", window) for window in windows)

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.concat(*(ops.max_pool(x, window, strides=1, padding="SAME") for window in self.windows), x)


class Passthrough(nnx.Module):
    """YOLOv2's passthrough: narrows a fine map with a 1x1 convolution, reorgs it, and joins a coarse map.

    [N, H, W, in_features] and [N, H/s, W/s, C] to [N, H/s, W/s, s * s * features + C].

    Args:
        in_features: the fine map's channels.
        features: the channels that it is narrowed to.
        layout: "reorg" or "reorg3d". YOLOv2's published weights need "reorg".
        stride: s, the ratio of the two maps' sizes.
        activation: a name that `jdl.ops.activate` knows, or a callable.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Example:
        >>> block = jdl.nn.Passthrough(16, 4, layout="reorg", rngs=nnx.Rngs(0))
        >>> block(jnp.ones((1, 4, 6, 16)), jnp.ones((1, 2, 3, 32))).shape
        (1, 2, 3, 48)
    """

    def __init__(
        self,
        in_features: int,
        features: int,
        *,
        layout: str,
        stride: int = 2,
        activation: Activation = "leaky",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        self.reduce = ConvBlock(in_features, features, 1, **shared_options("Passthrough", options, activation, rngs))
        self.reorg = Reorg(stride, layout=layout)

    def __call__(self, fine: jax.Array, coarse: jax.Array) -> jax.Array:
        return ops.concat(self.reorg(self.reduce(fine)), coarse)
