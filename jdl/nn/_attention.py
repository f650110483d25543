"""Self-attention over the pixels of a map."""

import functools
from typing import Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jdl import ops
from jdl._backend.activations import Activation
from jdl._backend.dtypes import widen
from jdl._backend.sharding import reshape_images
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl._modules.building import ConvOptions, shared_options
from jdl.nn._convolution import ConvBlock


class AttentionBlock(nnx.Module):
    """The attention block of YOLO11 and YOLO26, from YOLOv10's partial self-attention (arXiv:2405.14458).

    y = x + project(softmax(q k^T / sqrt(d)) v + position(v)), and then y + contract(expand(y)). Every pixel attends to
    every other, so it suits the coarsest map. Queries and keys are half as wide as values, and `position` is a
    depthwise 3x3 convolution.

    Args:
        features: the channels of the input and the output.
        num_heads: the number of heads; by default one for every 64 channels.
        activation: the activation after `expand`. The other convolutions are linear.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Attributes:
        qkv: a 1x1 convolution whose channels hold, for each head in turn, its queries, keys and values.

    Example:
        >>> jdl.nn.AttentionBlock(16, num_heads=2, rngs=nnx.Rngs(0))(jnp.ones((1, 4, 6, 16))).shape
        (1, 4, 6, 16)
    """

    def __init__(
        self,
        features: int,
        *,
        num_heads: int | None = None,
        activation: Activation = "silu",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("AttentionBlock", options, activation, rngs)
        heads = (
            max(1, features // 64) if num_heads is None else checks.positive("AttentionBlock", "num_heads", num_heads)
        )
        if features % (2 * heads):
            raise ShapeError(f"AttentionBlock: features={features} must be a multiple of twice its {heads} heads")
        linear = functools.partial(ConvBlock, activation="linear", rngs=rngs, **options)
        self.qkv = linear(features, 2 * features, 1)
        self.position = linear(features, features, 3, feature_group_count=features)
        self.project = linear(features, features, 1)
        self.expand = ConvBlock(features, 2 * features, 1, **shared)
        self.contract = linear(2 * features, features, 1)
        self.num_heads = heads

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.qkv(x)
        _, height, width, features = x.shape
        size = features // (2 * self.num_heads)
        heads = reshape_images(qkv, height * width, self.num_heads, 4 * size)
        queries, keys, values = jnp.split(heads, [size, 2 * size], 3)
        product = functools.partial(jnp.einsum, precision=self.qkv.precision)
        weights = jax.nn.softmax(widen(product("nqhd,nkhd->nhqk", queries * size**-0.5, keys)))
        attended = reshape_images(product("nhqk,nkhd->nqhd", weights.astype(values.dtype), values), *x.shape[1:])
        y = self.project(ops.merge_sum(self.position(reshape_images(values, *x.shape[1:])), attended))
        y = ops.merge_sum(y, x.astype(y.dtype))
        return ops.merge_sum(self.contract(self.expand(y)), y)
