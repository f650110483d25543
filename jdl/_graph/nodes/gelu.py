"""GELU, exact or in its approximation by tanh."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import erf

from jdl._backend.dtypes import widen
from jdl._graph.formulas import Formula
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op
from jdl._graph.plan import NHWC
from jdl_kernels import cpu

# Exporters scale x in either way, and multiply the three factors in any order.
_GATES: list[tuple[bool, Callable[[jax.Array], jax.Array]]] = [
    (False, lambda x: 1 + erf(x / math.sqrt(2))),
    (False, lambda x: 1 + erf(x * math.sqrt(0.5))),
    (True, lambda x: 1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    (True, lambda x: 1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))),
]
_PRODUCTS: list[Callable[[jax.Array, jax.Array], jax.Array]] = [
    lambda x, gate: x * gate * 0.5,
    lambda x, gate: x * 0.5 * gate,
    lambda x, gate: x * (0.5 * gate),
]


@functools.cache
def _formulas() -> list[tuple[bool, Formula]]:
    def spelled(gate: Callable[..., jax.Array], product: Callable[..., jax.Array]) -> Formula:
        return Formula(lambda x: product(x, gate(x)))

    of_jax = [(each, Formula(functools.partial(jax.nn.gelu, approximate=each))) for each in (False, True)]
    return of_jax + [(approximate, spelled(gate, product)) for approximate, gate in _GATES for product in _PRODUCTS]


@dataclasses.dataclass(frozen=True)
class Gelu(Op):
    approximate: bool

    on_arrays = True

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if site.op.name != "mul" or site.output.dtype != np.float32 or not _follows_a_gate(site, 3):
            return None
        for approximate, formula in _formulas():
            if (found := formula.find(site)) and found.same_constants and not found.shared:
                return Match(cls(approximate), (found.x,), site.wiring.orders.get(found.x, NHWC))
        return None

    def __call__(self, x: jax.Array, *_: jax.Array) -> jax.Array:
        gate = next(gate for approximate, gate in _GATES if approximate == self.approximate)
        return (widen(x) * gate(widen(x)) * 0.5).astype(x.dtype)

    def lower(self, call: NativeCall, node: Node) -> cpu.Array:
        x = call.activated(call.array(node.inputs[0]))
        return call.combine("tanh_gelu" if self.approximate else "gelu", x, x, x.shape)

    def __str__(self) -> str:
        return "gelu"


def _follows_a_gate(site: MatchSite, reach: int) -> bool:
    """Most models have no GELU, and this saves them the tracing of its formulas."""
    makers = filter(None, map(site.maker, site.inputs)) if reach else ()
    return any(each.op.name in ("erf", "erfc", "tanh") or _follows_a_gate(each, reach - 1) for each in makers)
