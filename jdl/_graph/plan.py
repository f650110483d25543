"""A model's forward pass for one input shape, as a flat list of nodes."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from jdl._backend.jax_internals import evaluate

Item = TypeVar("Item")
Order = tuple[int, ...]  # a permutation of axes, as `transpose` takes it

NHWC = (0, 1, 2, 3)
NCHW = (0, 3, 1, 2)
ARITHMETIC = ("add", "sub", "mul", "div")


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array in a plan. `constant` holds it if it does not depend on the input."""

    shape: tuple[int, ...]
    dtype: np.dtype
    constant: Any = None  # a NumPy array, or a JAX array for PRNG keys and packed weights
    source: object = None  # what a packed constant was made from, which it keeps alive


@dataclasses.dataclass(frozen=True, eq=False)
class Opaque:
    """An equation of the traced model that runs as it is: part of a custom layer, say."""

    equation: JaxprEqn
    reason: str | None = None  # why a pattern that nearly matched it did not

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def __call__(self, *arrays: ArrayLike) -> list[jax.Array]:
        return evaluate(self.equation, arrays)

    def is_like(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.name == self.name and other.equation.params == self.equation.params


class Node(NamedTuple):
    op: Callable[..., jax.Array | Sequence[jax.Array]]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


class Plan(NamedTuple):
    input: Value
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    structure: jax.tree_util.PyTreeDef  # the tree that the model returns its outputs in

    def with_nodes(self, nodes: Sequence[Node]) -> "Plan":
        return self._replace(nodes=tuple(nodes))

    def without_dead_nodes(self) -> "Plan":
        needed = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs) or (isinstance(node.op, Opaque) and node.op.equation.effects):
                needed.update(node.inputs)
                kept.append(node)
        return self.with_nodes(kept[::-1])

    def makers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def rewritten(self, rewrite: Callable[[Node], Sequence[Node] | None]) -> "Plan":
        """Replaces each node for which `rewrite` returns others, and drops those that are then dead."""
        return self.with_nodes([new for node in self.nodes for new in rewrite(node) or [node]]).without_dead_nodes()

    def uses(self) -> collections.Counter[Value]:
        return collections.Counter([*(value for node in self.nodes for value in node.inputs), *self.outputs])

    def constants(self) -> list[Value]:
        return [value for value in self.uses() if value.constant is not None]

    def run(self, x: jax.Array, constants: Mapping[Value, ArrayLike] | None = None) -> list[jax.Array]:
        """Runs the plan. `constants` replaces the plan's own, so that jit sees the weights as arguments."""
        arrays = {value: value.constant for value in self.constants()} | {**(constants or {}), self.input: x}
        return run_nodes(self.nodes, arrays, self.outputs)


def run_nodes(nodes: Sequence[Node], arrays: dict[Value, Any], wanted: Sequence[Value]) -> list[jax.Array]:
    """Returns the wanted arrays. `arrays` holds what the nodes read from elsewhere, and receives what they compute."""
    for op, inputs, outputs in nodes:
        results = op(*(arrays[value] for value in inputs))
        arrays.update(zip(outputs, results if isinstance(results, list | tuple) else [results], strict=True))
    return [arrays[value] for value in wanted]


def permuted(items: Sequence[Item], order: Order) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in order)


def constant(array: np.ndarray) -> Value:
    return Value(array.shape, array.dtype, array)


def without_repeats(array: np.ndarray) -> np.ndarray:
    """Undoes broadcasting."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def is_per_channel(value: Value) -> bool:
    """Whether this is a constant that varies at most along its last axis."""
    return value.constant is not None and all(size == 1 for size in value.shape[:-1])
