"""What a pattern sees of a traced model, and what it returns."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from jdl._backend.jax_internals import is_same_call
from jdl._backend.marks import mark_of
from jdl._graph.flattening import only_reshapes
from jdl._graph.plan import NHWC, Node, Opaque, Order, Value


class Match(NamedTuple):
    """An op that computes a site's output. One on maps is transposed to and from the model's layout."""

    op: Callable[..., jax.Array | list[jax.Array]]
    inputs: tuple[Value, ...]
    order: Order = NHWC  # the axes of the inputs that are N, H, W and C
    output_order: Order | None = None  # the same for the output, where it differs


# A string gives the reason for a near miss. None means that the site is nothing like the pattern.
Answer = Match | str | None


class Wiring(NamedTuple):
    """How the equations of a traced model are connected."""

    makers: Mapping[Value, Node]
    uses: Mapping[Value, int]
    orders: Mapping[Value, Order]  # the layouts that are known from a convolution


@dataclasses.dataclass(frozen=True)
class MatchSite:
    """An equation at which a pattern may end."""

    op: Opaque
    inputs: tuple[Value, ...]
    output: Value
    wiring: Wiring

    @property
    def params(self) -> Mapping[str, Any]:
        return self.op.equation.params

    @property
    def order(self) -> Order:
        """The axes of the inputs that are N, H, W and C. A wrong guess costs a transpose and changes no value."""
        return next((self.wiring.orders[value] for value in self.inputs if value in self.wiring.orders), NHWC)

    def maker(self, value: Value) -> "MatchSite | None":
        """Returns the equation that computes `value`, if that is its only output."""
        node = self.wiring.makers.get(value)
        if node is None or not isinstance(node.op, Opaque) or len(node.outputs) != 1:
            return None
        return MatchSite(node.op, node.inputs, value, self.wiring)

    def before(self, *primitives: str) -> "MatchSite | None":
        """Returns the maker of the first input, if it is one of these primitives and has no other reader."""
        site = self.maker(self.inputs[0])
        return site if site and site.op.name in primitives and self.wiring.uses[site.output] == 1 else None

    def behind_reshapes(self, value: Value) -> "MatchSite | None":
        """Returns the maker of a value, passing over the equations that change only its shape."""
        site = self.maker(value)
        while site and only_reshapes(site.op.equation, site.inputs, [site.output]):
            site = self.maker(site.inputs[0])
        return site

    def marked(self, op: Callable[[jax.Array], jax.Array], order: Order = NHWC) -> Answer:
        """Matches a marked call to `op`."""
        if not self.is_call_of(op):
            return "a transform such as grad or vmap has changed it"
        return Match(op, self.inputs, order)

    def is_call_of(self, function: Callable[..., jax.Array]) -> bool:
        """Whether this is a call of a marked function. The name is not enough: its derivative has that name too."""
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.inputs)
        return is_same_call(jax.make_jaxpr(function)(*shapes).eqns[-1], self.op.equation)

    @property
    def mark(self) -> str | None:
        """The name of the op of jdl's that this equation calls on one map, if any."""
        return mark_of(self.op.equation) if [len(value.shape) for value in self.inputs] == [4] else None
