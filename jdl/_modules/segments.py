"""Cuts a function into segments, of which a gradient stores only the ends and computes the rest again."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters import ad

from jdl._backend import dispatch
from jdl._backend.equations import evaluate


def call_in_segments(function: Callable[[Any, Any], Any], weights: Any, inputs: Any) -> Any:
    """`function(weights, inputs)`, for trees of arrays."""
    traced, result = jax.make_jaxpr(function, return_shape=True)(weights, inputs)
    jaxpr = getattr(traced, "jaxpr", traced)
    values = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    values |= zip(jaxpr.invars, jax.tree.leaves((weights, inputs)), strict=True)
    last_use = {var: time for time, equation in enumerate(jaxpr.eqns) for var in _variables(equation.invars)}
    last_use |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))

    for first, end in itertools.pairwise(_cuts(jaxpr.eqns, last_use)):
        equations = jaxpr.eqns[first:end]
        reads = list(dict.fromkeys(var for each in equations for var in _variables(each.invars) if var in values))
        writes = [var for each in equations for var in each.outvars if last_use.get(var, 0) >= end]
        segment = functools.partial(_run, equations, reads, writes)
        values |= zip(writes, _recomputed(segment, writes, [values[var] for var in reads]), strict=True)
    return jax.tree.unflatten(jax.tree.structure(result), [_read(values, atom) for atom in jaxpr.outvars])


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _read(values: dict[Any, Any], atom: Any) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]


def _run(equations: Sequence[JaxprEqn], reads: list[Any], writes: list[Any], *arrays: Any) -> list[Any]:
    values = dict(zip(reads, arrays, strict=True))
    for equation in equations:
        results = evaluate(equation, [_read(values, atom) for atom in equation.invars])
        values |= zip(equation.outvars, results, strict=True)
    return [values[var] for var in writes]


def _recomputed(segment: Callable[..., list[Any]], writes: list[Any], arrays: list[Any]) -> list[Any]:
    if dispatch.default_platform() != "cpu":
        return jax.checkpoint(segment)(*arrays)
    # XLA's CPU backend may recompute every segment before it differentiates any, which saves nothing.
    # It cannot take a conditional apart, nor see that this one always goes the same way.
    always = jax.lax.optimization_barrier(np.True_)
    return jax.lax.cond(
        always, jax.checkpoint(segment), lambda *_: [ad.zeros_like_aval(v.aval) for v in writes], *arrays
    )


def _cuts(equations: Sequence[JaxprEqn], last_use: dict[Any, int]) -> list[int]:
    """Where segments start, and the end. It aims at the least sum of all that is stored and the largest segment."""
    made, crossing = np.zeros((2, len(equations) + 1))
    for time, equation in enumerate(equations):
        for var in equation.outvars:
            size = getattr(var.aval, "size", 0)
            made[time + 1 :] += size
            crossing[time + 1 : last_use.get(var, 0) + 1] += size
    plans = [_cheapest_cuts(made, crossing, made[-1] / 1.3**power) for power in range(16)]
    return min(plans, key=lambda cuts: crossing[cuts[1:-1]].sum() + np.diff(made[cuts]).max(initial=0))


def _cheapest_cuts(made: np.ndarray, crossing: np.ndarray, most: float) -> list[int]:
    """The cuts that store least, if no segment of several equations makes over `most` values."""
    cost = np.zeros(len(made))
    previous = [0] * len(made)
    for end in range(1, len(made)):
        earliest = min(int(np.searchsorted(made, made[end] - most)), end - 1)
        previous[end] = earliest + int(cost[earliest:end].argmin())
        cost[end] = cost[previous[end]] + crossing[end] + 1
    cuts = [len(made) - 1]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return cuts[::-1]
