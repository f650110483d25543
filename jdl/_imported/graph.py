"""A network as its file describes it: nodes with ONNX's meaning, and named constants."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jdl._base.errors import JdlError

MAX_NODES = 20_000
MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
MAX_CONSTANT_VALUES = 2**29  # in all the weights and constants together
MAX_COMPUTED_VALUES = 2**26  # in a constant that a node makes larger than its inputs

# How NumPy and JAX refuse arguments that make no sense.
_REFUSALS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError, NotImplementedError)


class Node(NamedTuple):
    name: str
    op: str
    inputs: tuple[str, ...]  # "" stands for one that is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]


class Input(NamedTuple):
    name: str
    shape: tuple[int, int, int]  # height, width and channels
    batch: int | None = 1  # None if the file takes any
    any_size: bool = False
    channels_last: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """The nodes are in an order in which they can run, and each value is made once."""

    path: str
    opset: int
    input: Input
    nodes: tuple[Node, ...]
    constants: Mapping[str, np.ndarray]
    outputs: tuple[str, ...]
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    convention: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # see `families.detector_spec`
    logits: tuple[str, ...] = ()  # the outputs in training mode, once the graph is refitted

    def replace(self, **changes: Any) -> "Graph":
        return dataclasses.replace(self, **changes)

    @functools.cached_property
    def makers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @functools.cached_property
    def readers(self) -> dict[str, list[Node]]:
        found = collections.defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                found[name].append(node)
        return found

    def only_reader(self, name: str) -> Node | None:
        """The node that reads a value, if nothing else needs that value."""
        is_private = len(self.readers[name]) == 1 and name not in (*self.outputs, *self.logits)
        return self.readers[name][0] if is_private else None

    def behind(self, names: Iterable[str], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
        """The nodes that these values come from, depth first. The search goes no further than a `stop`."""
        found: dict[str, Node] = {}
        waiting = list(names)[::-1]
        while waiting:
            node = self.makers.get(waiting.pop())
            if node is not None and node.name not in found:
                found[node.name] = node
                waiting += () if stop(node) else node.inputs[::-1]
        return list(found.values())

    def pruned(self) -> "Graph":
        """Keeps the nodes and constants that the outputs need."""
        results = (*self.outputs, *self.logits)
        needed = {node.name for node in self.behind(results)}
        nodes = tuple(node for node in self.nodes if node.name in needed)
        used = {*results, *(name for node in nodes for name in node.inputs)}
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


class Editor:
    """Writes a graph's nodes anew, one at a time."""

    def __init__(self, graph: Graph, keep_nodes: bool = False) -> None:
        self.graph = graph
        self.nodes = list(graph.nodes) if keep_nodes else []
        self.constants = dict(graph.constants)
        self.names = Names([graph.input.name, *graph.constants, *graph.makers, *(node.name for node in graph.nodes)])

    def constant(self, wish: str, array: Any) -> str:
        name = self.names.new(wish)
        self.constants[name] = np.asarray(array)
        return name

    def add(self, op: str, *inputs: Any, name: str = "", output: str = "", **attributes: Any) -> str:
        """Appends a node and returns its output. An input that is not a name becomes a constant."""
        name = self.names.new(name or f"jdl/{op}")
        names = tuple(each if isinstance(each, str) else self.constant(f"{name}/constant", each) for each in inputs)
        self.nodes.append(Node(name, op, names, (output or name,), attributes))
        return output or name

    def finished(self, **changes: Any) -> Graph:
        return self.graph.replace(nodes=tuple(self.nodes), constants=self.constants, **changes).pruned()


@contextlib.contextmanager
def blaming(path: str, node: Node, noun: str = "node") -> Iterator[None]:
    """Names the file and the node in whatever error the node's arguments cause."""
    try:
        with np.errstate(all="ignore"):
            yield
    except _REFUSALS as error:
        cause = str(error).strip().partition("\n")[0][: len(path) + 400]
        if isinstance(error, JdlError):
            cause = cause.partition("): ")[2] if cause.startswith(f"{path}, node ") else cause  # a node of this layer
        else:
            cause = f"its inputs and attributes do not fit: {cause}"
        kind = type(error) if isinstance(error, JdlError) else JdlError
        raise kind(f"{path}, {noun} {node.name!r} ({node.op}): {cause}") from None


def check_size(shape: Sequence[int], limit: int = MAX_COMPUTED_VALUES) -> None:
    if min(shape, default=0) < 0 or math.prod(max(int(length), 1) for length in shape) > limit:
        raise JdlError(f"a shape of {list(map(int, shape))} is negative, or over the limit of {limit:,} values")
