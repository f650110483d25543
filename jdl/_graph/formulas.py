"""Finds an elementwise function of one array among a model's equations, by comparing the two as graphs."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jdl._graph.flattening import Flattener
from jdl._graph.matching import MatchSite
from jdl._graph.plan import Value

_COMMUTATIVE = ("add", "mul", "max", "min")

Pairs = dict[Value, Value]  # maps the formula's values to the model's


class Found(NamedTuple):
    x: Value
    constants: list[tuple[np.ndarray, np.ndarray]]  # the formula's, each with the model's
    shared: bool  # something else reads one of its intermediate values

    @property
    def same_constants(self) -> bool:
        return all((theirs == ours).all() for ours, theirs in self.constants)


class Formula:
    """The traced equations of an elementwise function, used as a pattern."""

    def __init__(self, function: Callable[[jax.Array], jax.Array]) -> None:
        flattener = Flattener()
        self._x = Value((1, 1, 1, 2), np.dtype(np.float32))
        [self._y] = flattener.call(function, [self._x])
        self._makers = {node.outputs[0]: node for node in flattener.nodes}

    def find(self, site: MatchSite) -> Found | None:
        """Returns the function's argument, if the equations that end at `site` have the function's form."""
        pairs = next(self._pair(site, [(self._y, site.output)], {}), None)
        if pairs is None:
            return None
        constants = [(ours.constant, theirs.constant) for ours, theirs in pairs.items() if ours.constant is not None]
        inside = {pairs[value] for value in self._makers if value in pairs}
        reads = collections.Counter(read for value in inside for read in site.wiring.makers[value].inputs)
        return Found(
            pairs[self._x],
            constants,
            shared=any(site.wiring.uses[value] > reads[value] for value in inside - {site.output}),
        )

    def _pair(self, site: MatchSite, waiting: Sequence[tuple[Value, Value]], pairs: Pairs) -> Iterator[Pairs]:
        """Yields each way to extend `pairs` with the waiting pairs and all that they are computed from."""
        if not waiting:
            yield pairs
            return
        (ours, theirs), *rest = waiting
        if ours in pairs:
            if pairs[ours] is theirs:
                yield from self._pair(site, rest, pairs)
            return
        pairs = pairs | {ours: theirs}
        if ours.constant is not None:
            if theirs.constant is not None:
                yield from self._pair(site, rest, pairs)
            return
        dtype = ours.dtype if ours.dtype == bool else site.output.dtype
        if theirs.constant is not None or (theirs.shape, theirs.dtype) != (site.output.shape, dtype):
            return
        if ours is self._x:
            yield from self._pair(site, rest, pairs)
            return
        node = self._makers[ours]
        maker = site.maker(theirs)
        if maker and maker.op.is_like(node.op) and len(maker.inputs) == len(node.inputs):
            swapped = [maker.inputs[::-1]] if maker.op.name in _COMMUTATIVE else []
            for inputs in [maker.inputs, *swapped]:
                yield from self._pair(site, [*zip(node.inputs, inputs, strict=True), *rest], pairs)
