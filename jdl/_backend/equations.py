"""Runs single equations of a traced function."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn


def evaluate(equation: JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]
