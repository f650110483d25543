"""A model's forward pass for one input shape, as a list of nodes that rewrites can reason about."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array in a plan. `constant` holds it if it does not depend on the input."""

    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None


class Node(NamedTuple):
    op: Callable[..., Any]  # arrays to an array, or to a list of them
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


class Plan(NamedTuple):
    input: Value
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    def with_nodes(self, nodes: Sequence[Node]) -> "Plan":
        return self._replace(nodes=tuple(nodes))

    def uses(self) -> collections.Counter[Value]:
        return collections.Counter([*(value for node in self.nodes for value in node.inputs), *self.outputs])

    def constants(self) -> list[Value]:
        return [value for value in self.uses() if value.constant is not None]

    def run(self, x: jax.Array, constants: Mapping[Value, Any] | None = None) -> list[jax.Array]:
        """`constants` stands in for the plan's own, so that jit sees weights as arguments."""
        arrays = {value: value.constant for value in self.constants()} | {**(constants or {}), self.input: x}
        return run_nodes(self.nodes, arrays, self.outputs)


def run_nodes(nodes: Sequence[Node], arrays: dict[Value, Any], wanted: Sequence[Value]) -> list[jax.Array]:
    """`arrays` holds what the nodes read from elsewhere, and receives what they compute."""
    for op, inputs, outputs in nodes:
        results = op(*(arrays[value] for value in inputs))
        arrays.update(zip(outputs, results if isinstance(results, list | tuple) else [results], strict=True))
    return [arrays[value] for value in wanted]


def constant(array: Any) -> Value:
    return Value(array.shape, array.dtype, array)
