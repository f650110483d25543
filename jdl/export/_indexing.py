"""Translates equations that move elements by fixed indices, by running them on numbered cells."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jdl._graph.onnx_graph import Translation, UntranslatableError, plain
from jdl._graph.plan import Node, Value, constant

_DIGIT = 2**16  # a cell's number is carried as two digits, since float32 holds only 24 bits


def move(graph: Translation, node: Node, data: Sequence[int]) -> None:
    """Translates the node as a gather. `data` lists the inputs that hold elements; the others are indices."""
    sources = [node.inputs[at] for at in data]
    _gather(graph, sources, _origins(node, dict(zip(data, _numbered(sources), strict=True))), node.outputs[0])


def add_at(graph: Translation, node: Node, params: object) -> None:
    """Translates x.at[indices].add(updates) as x plus the updates scattered among zeros."""
    [x, _, updates] = node.inputs
    [y] = node.outputs
    blank = np.zeros(x.shape, int)
    if _origins(node, {0: blank, 2: np.ones(updates.shape, int)}).max() > 1:
        raise UntranslatableError("it adds to one cell twice")
    zeros = constant(np.broadcast_to(np.zeros((), x.dtype), x.shape))
    spread = Value(y.shape, y.dtype)
    kept, added = _numbered([zeros, updates])
    origins = _origins(node, {0: blank, 2: added})
    _gather(graph, [zeros, updates], np.where(origins == 0, kept, origins), spread)
    order = graph.order_of(spread)
    graph.set(y, graph.add("Add", graph.operand(x, order), graph.get(spread, order)), order)


def _numbered(values: Sequence[Value]) -> list[np.ndarray]:
    ends = np.cumsum([0, *(math.prod(value.shape) for value in values)])
    return [np.arange(ends[at], ends[at + 1]).reshape(value.shape) for at, value in enumerate(values)]


def _origins(node: Node, cells: dict[int, np.ndarray]) -> np.ndarray:
    if any(value.constant is None for at, value in enumerate(node.inputs) if at not in cells):
        raise UntranslatableError("its indices depend on the input")
    if node.outputs[0].dtype != np.float32:
        raise UntranslatableError(f"it moves {node.outputs[0].dtype}, and not float32")

    def run(digit: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        arrays = [
            digit(cells[at]).astype(np.float32) if at in cells else v.constant for at, v in enumerate(node.inputs)
        ]
        with jax.core.eval_context():
            [result] = node.op(*arrays)
        return np.asarray(result, float)

    origins = run(lambda numbers: numbers // _DIGIT) * _DIGIT + run(lambda numbers: numbers % _DIGIT)
    if np.isnan(origins).any():
        raise UntranslatableError("it reads beyond its array")
    return origins.astype(int)


def _gather(graph: Translation, sources: Sequence[Value], origins: np.ndarray, y: Value) -> None:
    """Gathers from the joined sources along one axis if possible, and otherwise from each flattened image."""
    numbers = _numbered(sources)
    for axis in plain(y):
        if not graph.is_dynamic(y.shape[axis]) and (picks := _picks(numbers, origins, axis)) is not None:
            order = graph.order_of(next(value for value in sources if value.constant is None))
            names = [graph.get(value, order) for value in sources]
            return graph.set(y, _taken(graph, names, picks, order.index(axis)), order)
    rows = y.shape[0] if y.shape and graph.is_dynamic(y.shape[0]) else 1
    numbers = [np.full((rows, 1), each) if each.ndim == 0 else each for each in numbers]
    if all(each.size % rows == 0 for each in numbers):
        flat = [each.reshape(rows, -1) for each in numbers]
        if (picks := _picks(flat, origins.reshape(rows, -1), 1)) is not None:
            names = [_flattened(graph, value, each.shape) for value, each in zip(sources, flat, strict=True)]
            return graph.set(y, _taken(graph, names, picks, 1), plain(y), (rows, len(picks)))
    raise UntranslatableError("it moves numbers between images, so the batch cannot be dynamic")


def _picks(numbers: Sequence[np.ndarray], origins: np.ndarray, axis: int) -> np.ndarray | None:
    """Returns the indices along `axis` of the joined arrays that give `origins`, if there are any."""
    if len({(each.ndim, each.shape[:axis], each.shape[axis + 1 :]) for each in (*numbers, origins)}) > 1:
        return None
    joined = np.concatenate(numbers, axis)
    line: tuple[int | slice, ...] = (0,) * axis + (slice(None),) + (0,) * (joined.ndim - axis - 1)
    picks = np.searchsorted(joined[line], origins[line]).clip(max=joined.shape[axis] - 1)
    return picks if np.array_equal(joined.take(picks, axis), origins) else None


def _flattened(graph: Translation, value: Value, shape: tuple[int, ...]) -> str:
    if value.constant is not None:
        array = value.constant.reshape(shape) if value.shape else np.broadcast_to(value.constant, shape)
        return graph.get(constant(array), (0, 1))
    if not value.shape:
        return graph.expanded(graph.reshaped(graph.get(value, ()), (), (1, 1)), (1, 1), shape)
    return graph.reshaped(graph.get(value, plain(value)), value.shape, shape)


def _taken(graph: Translation, names: Sequence[str], picks: np.ndarray, axis: int) -> str:
    joined = graph.add("Concat", *names, axis=axis) if len(names) > 1 else names[0]
    return graph.add("Gather", joined, picks.astype(np.int32), axis=axis)
