"""Walks the equations of a traced function: to run them, or to count their work."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

from jdl._backend.jax_internals import evaluate

Atom = Var | Literal


def interpret(
    equations: Iterable[JaxprEqn],
    known: dict[Var, Any],
    wanted: Iterable[Atom],
    visit: Callable[[JaxprEqn, Sequence[Any]], Sequence[Any]] = evaluate,
    literal: Callable[[Literal], Any] = lambda atom: atom.val,
) -> list[Any]:
    """Computes `wanted` from `known`. `visit` gives an equation's results, and `literal` a literal's value."""
    values = dict(known)

    def read(atoms: Iterable[Atom]) -> list[Any]:
        return [literal(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in equations:
        values |= zip(equation.outvars, visit(equation, read(equation.invars)), strict=True)
    return read(wanted)


def nested(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations, and those of every function that they call."""
    for equation in equations:
        yield equation
        for jaxpr in jaxprs_in_params(equation.params):
            yield from nested(jaxpr.eqns)


def flops(equations: Iterable[JaxprEqn]) -> int:
    """Counts two operations for each multiply-add of the convolutions and matrix products."""
    total = 0
    for equation in nested(equations):
        name = equation.primitive.name
        shapes = [getattr(each.aval, "shape", ()) for each in equation.invars]
        if name == "dot_general":
            terms = math.prod(shapes[0][axis] for axis in equation.params["dimension_numbers"][0][0])
        elif name == "conv_general_dilated":
            terms = math.prod(shapes[1][axis] for axis in equation.params["dimension_numbers"].rhs_spec[1:])
        elif name == "jdl_conv":
            terms = math.prod(shapes[1][:-1])
        else:
            continue
        total += 2 * terms * getattr(equation.outvars[0].aval, "size", 0)
    return total
