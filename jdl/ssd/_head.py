"""The convolutions that predict a code and class logits for every prior."""

import functools
from collections.abc import Sequence
from typing import Any, Unpack

import jax
from flax import nnx

from jdl import nn
from jdl._backend.activations import Activation
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl._modules.building import ConvOptions, cells_of, shared_options, without_norm
from jdl._modules.trainable import RARE_OBJECT, Refit, refit_head, set_bias, take_filters


class MultiBoxHead(nnx.Module):
    """SSD's head (Liu et al., 2016, arXiv:1512.02325). It takes a list of [N, H, W, C] maps in the priors' order.

    Returns codes [N, K, 4] and logits [N, K, num_classes].

    Args:
        in_features: each map's channels.
        priors_per_cell: each map's number of priors in a cell.
        num_classes: the number of classes, including the background.
        separable: in place of a 3x3 convolution, use a depthwise one with batch norm and then a 1x1 one, as
            SSDLite does.
        activation: the depthwise convolution's activation.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Attributes:
        code_layers, class_layers: the layer for each map. Its channels are prior major.

    Example:
        >>> head = jdl.ssd.MultiBoxHead([8, 16], [4, 6], num_classes=3, rngs=nnx.Rngs(0))
        >>> [each.shape for each in head([jnp.ones((1, 4, 6, 8)), jnp.ones((1, 2, 3, 16))])]
        [(1, 132, 4), (1, 132, 3)]
    """

    def __init__(
        self,
        in_features: Sequence[int],
        priors_per_cell: Sequence[int],
        num_classes: int,
        *,
        separable: bool = False,
        activation: Activation = "relu6",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("MultiBoxHead", options, activation, rngs)
        if len(in_features) != len(priors_per_cell) or not in_features:
            raise ShapeError(
                f"MultiBoxHead: {len(in_features)} in_features, but {len(priors_per_cell)} priors_per_cell"
            )

        def layer(features: int, outputs: int) -> nnx.Module:
            linear = functools.partial(nn.ConvBlock, **without_norm(shared))
            if not separable:
                return linear(features, outputs, 3)
            depthwise = nn.ConvBlock(features, features, 3, feature_group_count=features, **shared)
            return nnx.Sequential(depthwise, linear(features, outputs, 1))

        pairs = list(zip(in_features, priors_per_cell, strict=True))
        self.code_layers = nnx.List(layer(features, priors * 4) for features, priors in pairs)
        self.class_layers = nnx.List(layer(features, priors * num_classes) for features, priors in pairs)
        self.num_classes = int(num_classes)

    def __call__(self, maps: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        maps = checks.maps("MultiBoxHead", maps, len(self.code_layers))

        def predict(layers: nnx.List, entries: int) -> jax.Array:
            return cells_of([layer(x) for layer, x in zip(layers, maps, strict=True)], entries)

        return predict(self.code_layers, 4), predict(self.class_layers, self.num_classes)


@refit_head.register
def _with_classes(head: MultiBoxHead, refit: Refit) -> None:
    entries = refit.classes + 1  # with the background
    if refit.changes(head.num_classes - 1):
        for layer in head.class_layers:
            last: Any = layer.layers[-1] if isinstance(layer, nnx.Sequential) else layer
            if refit.keeps_any:
                take_filters(last, last, head.num_classes, refit.entries(1), RARE_OBJECT)
            else:
                take_filters(last, last, head.num_classes, [None] * entries, 0)
                set_bias(last.bias, entries, 0, -RARE_OBJECT)
        head.num_classes = entries
