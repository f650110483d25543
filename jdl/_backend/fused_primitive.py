"""A JAX primitive for an op whose value and reverse-mode gradient have CPU kernels.

Everything else (forward mode, higher derivatives, vmap, other platforms) comes from the op's formula in plain JAX.
"""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jdl._backend import dispatch
from jdl_kernels import cpu
from jdl_kernels.geometry import Shape

Arrays = Sequence[jax.Array]

# After the operands and the op's statistics, TANGENT takes the operands' tangents and COTANGENT the result's.
VALUE, TANGENT, COTANGENT = range(3)


class TrainableOp(Protocol):
    """An op must be hashable. Its results are one array and then any statistics, which carry no gradient."""

    @property
    def arity(self) -> int: ...
    def shapes(self, x: Shape) -> Sequence[Shape]: ...
    def formula(self, operands: Arrays) -> Arrays: ...
    def forward(self, operands: Arrays) -> Arrays: ...
    def backward(self, operands: Arrays, statistics: Arrays, cotangent: jax.Array) -> Arrays: ...


fused_p = Primitive("jdl_fused")
fused_p.multiple_results = True


def run(op: TrainableOp, *operands: jax.Array) -> Arrays:
    """Runs the op on the CPU kernels if they can take it, and otherwise by its formula."""
    suitable = all(
        array.dtype == jnp.float32
        and all(isinstance(size, int) and size > 0 for size in array.shape)
        and jax.typeof(array).sharding.mesh.empty
        for array in operands
    )
    if suitable and dispatch.default_platform() == "cpu" and not cpu.unavailable():
        return fused_p.bind(*operands, op=op, mode=VALUE)
    return op.formula(operands)


def by_formula(*arrays: jax.Array, op: TrainableOp, mode: int) -> Arrays:
    operands = arrays[: op.arity]
    if mode == VALUE:
        return list(op.formula(operands))

    def result(*operands: jax.Array) -> jax.Array:
        return op.formula(operands)[0]

    if mode == TANGENT:
        return [jax.jvp(result, operands, arrays[-op.arity :])[1]]
    return list(jax.vjp(result, *operands)[1](arrays[-1]))


def _by_kernels(*arrays: jax.Array, op: TrainableOp, mode: int) -> Arrays:
    if mode == VALUE:
        return op.forward(arrays)
    return op.backward(arrays[: op.arity], arrays[op.arity : -1], arrays[-1])


def _lower(
    platform: str, context: mlir.LoweringRuleContext, *arrays: mlir.ir.Value, op: TrainableOp, mode: int
) -> Sequence[mlir.ir.Value]:
    native = platform == "cpu" and mode != TANGENT and not dispatch.must_be_portable(context)
    return mlir.lower_fun(functools.partial(_by_kernels if native else by_formula, op=op, mode=mode))(context, *arrays)


def _abstract(*avals: jax.core.ShapedArray, op: TrainableOp, mode: int) -> list[jax.core.ShapedArray]:
    shapes = [aval.shape for aval in avals[: op.arity]] if mode == COTANGENT else op.shapes(avals[0].shape)
    return [jax.core.ShapedArray(shape, jnp.float32) for shape in (shapes[:1] if mode == TANGENT else shapes)]


def _jvp(
    primals: Arrays, tangents: Arrays, *, op: TrainableOp, mode: int
) -> tuple[Arrays, Sequence[jax.Array | ad.Zero]]:
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    if mode != VALUE:
        return jax.jvp(functools.partial(by_formula, op=op, mode=mode), tuple(primals), tuple(tangents))
    y, *statistics = fused_p.bind(*primals, op=op, mode=VALUE)
    [y_dot] = fused_p.bind(*primals, *statistics, *tangents, op=op, mode=TANGENT)
    return [y, *statistics], [y_dot, *(ad.Zero(jax.typeof(each)) for each in statistics)]


def _transpose(cotangents: Arrays, *arrays: Any, op: TrainableOp, mode: int) -> list[jax.Array | None]:
    fixed = arrays[: -op.arity if mode == TANGENT else -1]
    other = COTANGENT if mode == TANGENT else TANGENT
    results = fused_p.bind(*fixed, *map(ad.instantiate_zeros, cotangents), op=op, mode=other)
    pairs = zip(arrays[len(fixed) :], results, strict=True)
    return [*(None for _ in fixed), *(result if ad.is_undefined_primal(array) else None for array, result in pairs)]


def _batch(arrays: Arrays, axes: Sequence[int | None], op: TrainableOp, mode: int) -> tuple[Arrays, list[int]]:
    results = jax.vmap(functools.partial(by_formula, op=op, mode=mode), tuple(axes))(*arrays)
    return results, [0] * len(results)


fused_p.def_impl(dispatch.eager_rule(fused_p, "op", "mode"))
fused_p.def_abstract_eval(_abstract)
dispatch.register_lowerings(fused_p, _lower)
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.primitive_batchers[fused_p] = _batch
