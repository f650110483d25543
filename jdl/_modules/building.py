"""What jdl's modules share: the initial kernel, their arguments, their mode in linen, and the layout of cells."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Required, TypedDict

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.bridge.wrappers import current_linen_module

from jdl._backend.activations import Activation
from jdl._backend.sharding import reshape_images
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError

Norm = Callable[..., Callable[[jax.Array], jax.Array]]  # `norm(features, rngs=rngs)` makes a module


class ConvOptions(TypedDict, total=False):
    """The arguments that a block passes to all its `ConvBlock`s. Any other would change what the block is."""

    norm: Norm | None
    batch_norm: bool
    use_bias: bool | None
    epsilon: float
    momentum: float
    kernel_init: nnx.Initializer
    dtype: jax.typing.DTypeLike | None
    param_dtype: jax.typing.DTypeLike
    precision: jax.lax.PrecisionLike
    implementation: str | None


class BlockOptions(ConvOptions, total=False):
    activation: Activation
    rngs: Required[nnx.Rngs]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _uniform(key: jax.Array, size: int, dtype: jax.typing.DTypeLike) -> jax.Array:
    return jax.random.uniform(key, (size,), dtype, -1, 1)


def darknet_uniform(key: jax.Array, shape: tuple[int, ...], dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
    """Darknet's initial kernel: sqrt(2 / fan_in) * U(-1, 1)."""
    size = int(math.prod(shape))
    # The generator is slow to compile, so kernels of many shapes share a few sizes of it.
    values = _uniform(key, max(1 << 16, 1 << (size - 1).bit_length()), dtype)
    return _scaled(values, shape)


@functools.partial(jax.jit, static_argnums=1)
def _scaled(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return values[: math.prod(shape)].reshape(shape) * math.sqrt(2 / math.prod(shape[:-1]))


def kernel_shape(op: str, window: tuple[int, ...], in_features: int, out_features: int, groups: int) -> tuple[int, ...]:
    checks.positive(op, "feature_group_count", groups)
    for name, count in {"in_features": in_features, "out_features": out_features}.items():
        if checks.positive(op, name, count) % groups:
            raise ShapeError(f"{op}: feature_group_count={groups} must divide {name}={count}")
    return *window, in_features // groups, out_features


def frozen(option: Any) -> Any:
    """Lists become tuples, since jit hashes a module's options."""
    return tuple(map(frozen, option)) if isinstance(option, list | tuple) else option


def check_rngs(op: str, rngs: object) -> None:
    if not isinstance(rngs, nnx.Rngs):
        raise JdlError(f"{op}: rngs must be an nnx.Rngs, as in rngs=nnx.Rngs(0), not {type(rngs).__name__}")


def keypoint_shape(op: str, keypoints: Sequence[int]) -> tuple[int, int]:
    if not isinstance(keypoints, Sequence) or len(keypoints) != 2 or keypoints[1] not in (2, 3):
        raise JdlError(f"{op}: keypoints must be (points, 3), or (points, 2) for no confidence, not {keypoints!r}")
    return checks.positive(op, "the number of keypoints", keypoints[0]), int(keypoints[1])


def statistics_are_fixed() -> bool:
    """Whether a linen model runs this module for inference, in an `apply` that may not change "batch_stats".

    The bridge builds its module afresh for every call, so `eval()` cannot reach it.
    """
    parent = current_linen_module()
    return parent is not None and not parent.is_mutable_collection("batch_stats")


def cells_of(maps: Sequence[jax.Array], entries: int) -> jax.Array:
    """Lays a head's maps out as [N, K, entries], ordered by map, row and column."""
    return jnp.concatenate([reshape_images(y, math.prod(y.shape[1:]) // entries, entries) for y in maps], 1)


def shared_options(op: str, options: ConvOptions, activation: Activation, rngs: nnx.Rngs) -> BlockOptions:
    """Checks a block's options, and returns the arguments of each of its parts."""
    for name in options:
        checks.choice(op, "option", name, ConvOptions.__annotations__)
    if callable(options.get("batch_norm")):
        raise JdlError(
            f"{op}: its convolutions would share one module as batch_norm. Use norm, which makes one for each"
        )
    return {**options, "activation": activation, "rngs": rngs}


def without_norm(options: BlockOptions, activation: Activation = "linear") -> BlockOptions:
    """Returns the arguments of a convolution that has a bias in place of a norm, such as a head's last."""
    return {**options, "norm": None, "use_bias": True, "activation": activation}
