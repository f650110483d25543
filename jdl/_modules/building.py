"""What jdl's modules share: the initial kernel, checks of their arguments, and the layout of a head's cells."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jdl._backend.sharding import reshape_images
from jdl._base import checks
from jdl._base.errors import JdlError

_SHARED_OPTIONS = "batch_norm use_bias epsilon momentum kernel_init dtype param_dtype precision implementation".split()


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


def frozen(option: Any) -> Any:
    """Lists become tuples, since jit hashes a module's options."""
    return tuple(map(frozen, option)) if isinstance(option, list | tuple) else option


def check_rngs(op: str, rngs: object) -> None:
    if not isinstance(rngs, nnx.Rngs):
        raise JdlError(f"{op}: rngs must be an nnx.Rngs, as in rngs=nnx.Rngs(0), not {type(rngs).__name__}")


def cells_of(maps: Sequence[jax.Array], entries: int) -> jax.Array:
    """Lays a head's maps out as [N, K, entries], ordered by map, row and column."""
    return jnp.concatenate([reshape_images(y, math.prod(y.shape[1:]) // entries, entries) for y in maps], 1)


def shared_options(op: str, options: dict[str, Any], *others: str) -> dict[str, Any]:
    """Checks the options that a block passes to all its `ConvBlock`s. Any other would change what the block is."""
    for name in options:
        checks.choice(op, "option", name, (*_SHARED_OPTIONS, *others))
    if callable(options.get("batch_norm")):
        raise JdlError(f"{op}: batch_norm must be True or False, as all its convolutions would share one module")
    return options
