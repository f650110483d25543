"""A JAX primitive that runs one function in this process, and another in a program from `jax.export`.

An exported program may run where jdl is not installed, so it can call neither the CPU kernels nor Python. Whether
a trace is for export is known only when it is lowered.
"""

from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jdl._backend.jax_internals import is_for_export

Function = Callable[..., Sequence[jax.Array]]

stand_in_p = Primitive("jdl_stand_in")
stand_in_p.multiple_results = True


def unless_exported(function: Function, stand_in: Function, *arrays: jax.Array) -> Sequence[jax.Array]:
    """Returns `function(*arrays)`. Both functions return the same list of arrays, and neither is differentiated."""
    return stand_in_p.bind(*arrays, function=function, stand_in=stand_in)


def _lower(
    context: mlir.LoweringRuleContext, *arrays: mlir.ir.Value, function: Function, stand_in: Function
) -> Sequence[mlir.ir.Value]:
    return mlir.lower_fun(stand_in if is_for_export(context) else function)(context, *arrays)


def _abstract(*avals: jax.core.ShapedArray, function: Function, stand_in: Function) -> Sequence[object]:
    return jax.make_jaxpr(function)(*avals).out_avals


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], **functions: Function
) -> tuple[Sequence[jax.Array], list[int]]:
    results = stand_in_p.bind(*arrays, **{name: jax.vmap(each, tuple(axes)) for name, each in functions.items()})
    return results, [0] * len(results)


stand_in_p.def_impl(lambda *arrays, function, stand_in: function(*arrays))
stand_in_p.def_abstract_eval(_abstract)
mlir.register_lowering(stand_in_p, _lower)
batching.primitive_batchers[stand_in_p] = _batch
