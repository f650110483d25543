"""Runs single equations of a traced function."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params


def evaluate(equation: JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def flops(jaxpr: Any) -> int:
    """Two for each multiply-add of the convolutions and matrix products."""
    total = 0
    for equation in jaxpr.eqns:
        name, shapes = equation.primitive.name, [getattr(each.aval, "shape", ()) for each in equation.invars]
        if name == "dot_general":
            terms = math.prod(shapes[0][axis] for axis in equation.params["dimension_numbers"][0][0])
        elif name == "conv_general_dilated":
            terms = math.prod(shapes[1][axis] for axis in equation.params["dimension_numbers"].rhs_spec[1:])
        elif name in ("jdl_conv", "jdl_pallas") and len(shapes) > 1:
            terms = math.prod(shapes[1][:-1])
        else:
            total += sum(map(flops, jaxprs_in_params(equation.params)))
            continue
        total += 2 * terms * equation.outvars[0].aval.size
    return total
