"""Modules that send one input down several paths and join the results."""

import jax
from flax import nnx

from jdl import ops
from jdl._base.errors import JdlError, ShapeError
from jdl._modules.wrapping import LayerLike, as_trainable_module


class _Branches(nnx.Module):
    def __init__(self, *paths: LayerLike, rngs: nnx.Rngs | None = None) -> None:
        if not paths:
            raise JdlError(f"{type(self).__name__}: needs at least one path")
        name = type(self).__name__
        self.paths = nnx.List([as_trainable_module(path, f"{name}, path {i}") for i, path in enumerate(paths)])

    def _results(self, x: jax.Array) -> list[jax.Array]:
        results = []
        for index, path in enumerate(self.paths):
            try:
                results.append(path(x))
            except ShapeError as error:
                raise ShapeError(f"{type(self).__name__}, path {index}: {error}") from None
        return results


class MergeSum(_Branches):
    """Gives x to every path and adds the results, which must have equal shapes.

    Pass a module itself. One that a lambda closes over is hidden from NNX and could not be trained, so jdl refuses it.

    Args:
        paths: each is a function, a module, or a list of them that run in turn; `[]` is the identity.
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> merge = jdl.nn.MergeSum([], jnp.square, [jnp.square, jnp.negative, jnp.abs])
        >>> print(merge(jnp.array([3.0])))
        [21.]
    """

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.merge_sum(*self._results(x))


class Concat(_Branches):
    """Gives x to every path and joins the results along the channels.

    Args:
        paths: each is a function, a module, or a list of them that run in turn; `[]` is the identity.
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> print(jdl.nn.Concat([], jnp.square)(jnp.array([3.0])))
        [3. 9.]
    """

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.concat(*self._results(x))
