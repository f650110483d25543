"""Cuts a function into segments, of which a gradient stores only the ends and computes the rest again."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from jax.interpreters import ad

from jdl._backend import dispatch
from jdl._backend.equations import Atom, interpret
from jdl._backend.jax_internals import opened


def call_in_segments(function: Callable[[Any, Any], Any], weights: Any, inputs: Any) -> Any:
    """`function(weights, inputs)`, for trees of arrays."""
    if dispatch.plain_convolutions.value:  # The model is being traced to find its convolutions.
        return function(weights, inputs)
    traced, result = jax.make_jaxpr(function, return_shape=True)(weights, inputs)
    jaxpr, values = opened(traced)
    values |= zip(jaxpr.invars, jax.tree.leaves((weights, inputs)), strict=True)
    last_use = {var: time for time, equation in enumerate(jaxpr.eqns) for var in _variables(equation.invars)}
    last_use |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))

    for first, end in itertools.pairwise(_cuts(jaxpr.eqns, last_use)):
        equations = jaxpr.eqns[first:end]
        reads = list(dict.fromkeys(var for each in equations for var in _variables(each.invars) if var in values))
        writes = [var for each in equations for var in each.outvars if last_use.get(var, 0) >= end]
        segment = functools.partial(_run, equations, reads, writes)
        values |= zip(writes, _recomputed(segment, writes, [values[var] for var in reads]), strict=True)
    return jax.tree.unflatten(jax.tree.structure(result), interpret([], values, jaxpr.outvars))


def _variables(atoms: Sequence[Atom]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _run(equations: Sequence[JaxprEqn], reads: list[Var], writes: list[Var], *arrays: jax.Array) -> list[jax.Array]:
    return interpret(equations, dict(zip(reads, arrays, strict=True)), writes)


def _recomputed(segment: Callable[..., list[jax.Array]], writes: list[Var], arrays: list[jax.Array]) -> list[jax.Array]:
    if dispatch.default_platform() != "cpu":
        return jax.checkpoint(segment)(*arrays)
    # XLA's CPU backend may recompute every segment before it differentiates any, which saves nothing.
    # It cannot take a conditional apart, nor see that this one always goes the same way.
    always = jax.lax.optimization_barrier(np.True_)
    return jax.lax.cond(
        always, jax.checkpoint(segment), lambda *_: [ad.zeros_like_aval(v.aval) for v in writes], *arrays
    )


def _cuts(equations: Sequence[JaxprEqn], last_use: dict[Var, int]) -> list[int]:
    """Where segments start, and the end. Minimises the stored activations plus the largest segment."""
    made, crossing = np.zeros((2, len(equations) + 1))
    for time, equation in enumerate(equations):
        for var in equation.outvars:
            size = getattr(var.aval, "size", 0)
            made[time + 1 :] += size
            crossing[time + 1 : last_use.get(var, 0) + 1] += size
    plans = [_cheapest_cuts(made, crossing, made[-1] / 1.3**power) for power in range(16)]
    return min(plans, key=lambda cuts: crossing[cuts[1:-1]].sum() + np.diff(made[cuts]).max(initial=0))


def _cheapest_cuts(made: np.ndarray, crossing: np.ndarray, limit: float) -> list[int]:
    """The cuts that store least, if no segment of several equations makes over `limit` values."""
    cost = np.zeros(len(made))
    previous = [0] * len(made)
    for end in range(1, len(made)):
        earliest = min(int(np.searchsorted(made, made[end] - limit)), end - 1)
        previous[end] = earliest + int(cost[earliest:end].argmin())
        cost[end] = cost[previous[end]] + crossing[end] + 1
    cuts = [len(made) - 1]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return cuts[::-1]
