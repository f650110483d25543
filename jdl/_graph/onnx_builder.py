"""ONNX graphs as plain data, and the one builder that imports, exports and refitting all use."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "float64": 11}

# The opset from which an operator takes these attributes as inputs.
_INPUTS_SINCE = {
    "Clip": (11, ("min", "max")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    **dict.fromkeys(["ReduceMax", "ReduceMin", "ReduceProd"], (18, ("axes",))),
}


class OnnxNode(NamedTuple):
    name: str
    op: str
    inputs: tuple[str, ...]  # "" stands for one that is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]


class Port(NamedTuple):
    """The type that a file declares for an input or an output. A dynamic length is a name or None."""

    shape: Sequence[int | str | None]
    dtype: DTypeLike = "float32"


@dataclasses.dataclass(frozen=True, eq=False)
class OnnxGraph:
    """The nodes are in an order in which they can run, and each value is made once."""

    opset: int
    nodes: tuple[OnnxNode, ...] = ()
    constants: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    ports: Mapping[str, Port] = dataclasses.field(default_factory=dict)  # Only a graph that is written needs them.

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def results(self) -> tuple[str, ...]:
        """The values that are needed outside the graph."""
        return self.outputs

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.ports if name not in self.makers]

    @functools.cached_property
    def makers(self) -> dict[str, OnnxNode]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @functools.cached_property
    def readers(self) -> dict[str, list[OnnxNode]]:
        found = collections.defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                found[name].append(node)
        return found

    def only_reader(self, name: str) -> OnnxNode | None:
        """The node that reads a value, if nothing else needs that value."""
        is_private = len(self.readers[name]) == 1 and name not in self.results
        return self.readers[name][0] if is_private else None

    def behind(self, names: Iterable[str], stop: Callable[[OnnxNode], bool] = lambda _: False) -> list[OnnxNode]:
        """The nodes that these values come from, depth first. The search goes no further than a `stop`."""
        found: dict[str, OnnxNode] = {}
        waiting = list(names)[::-1]
        while waiting:
            node = self.makers.get(waiting.pop())
            if node is not None and node.name not in found:
                found[node.name] = node
                waiting += () if stop(node) else node.inputs[::-1]
        return list(found.values())

    def in_order(self, nodes: Iterable[OnnxNode]) -> list[OnnxNode]:
        """These nodes, in the order in which they run."""
        names = {node.name for node in nodes}
        return [node for node in self.nodes if node.name in names]

    def pruned(self) -> Self:
        """Keeps the nodes and constants that the results need."""
        nodes = tuple(self.in_order(self.behind(self.results)))
        used = {*self.results, *(name for node in nodes for name in node.inputs)}
        return self.replace(
            nodes=nodes, constants={name: each for name, each in self.constants.items() if name in used}
        )


class Names:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts = collections.Counter[str]()

    def new(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._counts[wish] += 1
            name = f"{wish}#{self._counts[wish] + 1}"
        self._taken.add(name)
        return name


AnyGraph = TypeVar("AnyGraph", bound=OnnxGraph)


class Editor(Generic[AnyGraph]):
    """Builds a graph's nodes anew, one at a time, or with `keep_nodes` appends to them."""

    def __init__(self, graph: AnyGraph, keep_nodes: bool = False, prefix: str = "jdl") -> None:
        self.graph = graph
        self.nodes = list(graph.nodes) if keep_nodes else []
        self.constants = dict(graph.constants)
        values = (name for node in graph.nodes for name in (node.name, *node.inputs, *node.outputs))
        self.names = Names([*graph.ports, *graph.constants, *values])
        self._prefix = prefix

    def _name_for(self, op: str) -> str:
        return f"{self._prefix}/{op}"

    def constant(self, wish: str, array: ArrayLike) -> str:
        name = self.names.new(wish)
        self.constants[name] = np.asarray(array)
        return name

    def add(self, op: str, *inputs: ArrayLike, name: str = "", output: str = "", **attributes: object) -> str:
        """Appends a node and returns its output. An input that is not a name becomes a constant.

        Axes and bounds are always given as inputs, and become attributes if the graph's opset needs that.
        """
        name = self.names.new(name or self._name_for(op))
        since, keys = _INPUTS_SINCE.get(op, (0, ()))
        if self.graph.opset < since and inputs[1:]:
            attributes |= {key: np.asarray(each).tolist() for key, each in zip(keys, inputs[1:], strict=True)}
            inputs = inputs[:1]
        names = tuple(each if isinstance(each, str) else self.constant(f"{name}/constant", each) for each in inputs)
        self.nodes.append(OnnxNode(name, op, names, (output or name,), attributes))
        return output or name

    def add_with_outputs(self, count: int, op: str, *inputs: ArrayLike, **attributes: Any) -> tuple[str, ...]:
        """Appends a node with `count` outputs, and returns their names."""
        first = self.add(op, *inputs, **attributes)
        outputs = first, *(self.names.new(f"{first}/output_{at}") for at in range(1, count))
        self.nodes[-1] = self.nodes[-1]._replace(outputs=outputs)
        return outputs

    def finished(self, **changes: object) -> AnyGraph:
        return self.graph.replace(nodes=tuple(self.nodes), constants=self.constants, **changes).pruned()
