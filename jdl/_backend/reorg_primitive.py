"""Reorg as a JAX primitive, which a Pallas kernel or XLA lowers. It is linear, and its transpose is its inverse."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jdl._backend import dispatch, pallas, reorg_xla, sharding
from jdl._backend.jax_internals import operand_types
from jdl_kernels.layers import Reorg


class ReorgCall(NamedTuple):
    stride: int
    layout: str
    inverse: bool
    required: bool  # the caller named the implementation, so XLA may not stand in
    interpreted: str | None  # the value of `pallas.interpreted`

    def layer(self, x: jax.Array | ShapedArray) -> Reorg:
        return Reorg(x.shape, x.dtype.name, self.stride, self.layout, self.inverse)


reorg_p = Primitive("jdl_reorg")


def reorg(x: jax.Array, layer: Reorg, required: bool) -> jax.Array:
    """Computes the layer, on each device's share of the batch."""
    call = ReorgCall(layer.stride, layer.layout, layer.inverse, required, pallas.interpreted.value)
    return sharding.per_shard(functools.partial(reorg_p.bind, call=call), x)


def _abstract(x: ShapedArray, *, call: ReorgCall) -> ShapedArray:
    return x.update(shape=call.layer(x).output, weak_type=False)


def _lower(
    platform: str, context: mlir.LoweringRuleContext, x: mlir.ir.Value, *, call: ReorgCall
) -> Sequence[mlir.ir.Value]:
    layer = call.layer(*operand_types(context))
    kernel = pallas.kernel_for("reorg", layer, platform, context, call.required, call.interpreted)
    with_xla = functools.partial(reorg_xla.reorg, s=call.stride, layout=call.layout, inverse=call.inverse)
    return pallas.lower(kernel or with_xla, context, x)


def _transpose(cotangent: jax.Array, x: object, *, call: ReorgCall) -> list[jax.Array]:
    return [reorg_p.bind(cotangent, call=call._replace(inverse=not call.inverse))]


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: ReorgCall) -> tuple[jax.Array, int]:
    return dispatch.batch(functools.partial(reorg_p.bind, call=call), [0], operands, axes)


reorg_p.def_impl(dispatch.eager_rule(reorg_p, "call"))
reorg_p.def_abstract_eval(_abstract)
dispatch.register_lowerings(reorg_p, _lower)
ad.deflinear2(reorg_p, _transpose)
batching.primitive_batchers[reorg_p] = _batch
