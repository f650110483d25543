"""Reorg as a JAX primitive whose lowering is a Pallas kernel. It is linear, and its transpose is its inverse."""

import functools
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jdl._backend import dispatch, pallas, reorg_xla, sharding
from jdl_kernels.layers import Reorg

reorg_p = Primitive("jdl_reorg")


def reorg(x: jax.Array, layer: Reorg, required: bool) -> jax.Array:
    bind = functools.partial(_bind, layer=layer, required=required, family=pallas.interpreted.value)
    return sharding.per_shard(bind, x)


def _bind(x: jax.Array, *, layer: Reorg, **options: object) -> jax.Array:
    return reorg_p.bind(x, layer=layer._replace(x=x.shape), **options)  # sharding and vmap change the batch


def _lower(platform: str, context: Any, x: Any, *, layer: Reorg, required: bool, family: str | None) -> Any:
    with_xla = functools.partial(reorg_xla.reorg, s=layer.stride, layout=layer.layout, inverse=layer.inverse)
    return pallas.lower(pallas.kernel_for("reorg", layer, platform, context, required, family) or with_xla, context, x)


def _transpose(cotangent: jax.Array, x: object, *, layer: Reorg, **options: object) -> list[jax.Array]:
    return [_bind(cotangent, layer=layer._replace(inverse=not layer.inverse), **options)]


reorg_p.def_impl(dispatch.eager_rule(reorg_p, "layer", "required", "family"))
reorg_p.def_abstract_eval(lambda x, *, layer, **options: x.update(shape=layer.output, weak_type=False))
dispatch.register_lowerings(reorg_p, _lower)
ad.deflinear2(reorg_p, _transpose)
batching.primitive_batchers[reorg_p] = lambda *args, **params: dispatch.batch(
    functools.partial(_bind, **params), [0], *args
)
