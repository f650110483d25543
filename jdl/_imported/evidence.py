"""What a graph shows of its outputs. Made-up logits stand in for its last layers, so no weight is needed.

Each output that has a row for each box becomes a `Sheet`, whose `kinds` has a letter for each column:

    l  a logit, straight from a layer           s  a score, from a sigmoid or a product of them
    p  a probability, from a softmax            c  a constant
    i  an index, such as a class                d  anything else that was decoded, such as a coordinate
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jdl._graph.onnx_builder import OnnxNode
from jdl._imported.graph import MAX_COMPUTED_VALUES, Graph
from jdl._imported.probing import evaluated, is_layer
from jdl._imported.running import traced_values

Size = tuple[int, int]

_SATURATING = 60.0  # a logit whose sigmoid is 1, even after a head's own scale and bias


class MisfitError(Exception):
    """The graph is not of the family that is being tried. The message says what such a graph has."""


def expect(condition: object, what: str = "") -> None:
    if not condition:
        raise MisfitError(what)


class Level(NamedTuple):
    stride: int
    anchors: int  # rows for each cell


Grid = tuple[Level, ...]  # the finest first


def count_rows(grid: Grid, size: Size) -> int:
    return sum(anchors * -(-size[0] // stride) * -(-size[1] // stride) for stride, anchors in grid)


class Probes(NamedTuple):
    """One value of the graph, under each kind of made-up logits."""

    zero: np.ndarray
    low: np.ndarray
    high: np.ndarray
    noise: np.ndarray
    ramp: np.ndarray  # they rise from cell to cell, by map, row and column

    def kinds(self) -> str:
        """The letter of each column, for arrays of [rows, columns]."""
        zero, low, high, noise = self[:4]
        with np.errstate(all="ignore"):
            is_even = np.ptp(zero, axis=0) < 1e-4
            is_fraction = (noise >= 0) & (noise <= 1.001)
            tests = {
                "c": is_even & (noise == zero) & (high == zero),
                "i": noise == noise.round(),
                "s": is_fraction & (np.abs(low) < 0.01) & (np.abs(high - 1) < 0.01),
                "p": is_even & is_fraction & np.isclose(low, zero) & np.isclose(high, zero),
                "l": is_even & (high > zero) & (np.abs(high + low - 2 * zero) < 1e-3 * (high - zero)),
            }
        return "".join(np.select([passed.all(0) for passed in tests.values()], list(tests), "d"))


@dataclasses.dataclass(frozen=True, eq=False)
class Sheet:
    """An output with a row for each box."""

    output: int  # its place among the graph's outputs
    probes: Probes  # each [rows, columns]
    cells_last: bool  # the file has it transposed
    grid: Grid  # empty if the rows are queries, or the best of the cells

    @property
    def rows(self) -> int:
        return self.probes.zero.shape[0]

    @property
    def width(self) -> int:
        return self.probes.zero.shape[1]

    @functools.cached_property
    def kinds(self) -> str:
        return self.probes.kinds()

    @property
    def is_in_order(self) -> bool:
        """Whether rows of logits or scores go by map, row, column and anchor."""
        return bool((np.diff(self.probes.ramp, axis=0) > -1e-6).all())


class Evidence:
    """Traces the graph's `values` at once, and probes it only when asked."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.values = traced_values(graph)
        self.size: Size = graph.input.shape[:2]
        self.shapes = [tuple(self.values[name].shape) for name in graph.outputs]

    def _is_end(self, node: OnnxNode) -> bool:
        return isinstance(self.values[node.outputs[0]], np.ndarray) or is_layer(self.graph, node)

    def _behind(self, output: int | None) -> list[OnnxNode]:
        return self.graph.behind(self.graph.outputs if output is None else [self.graph.outputs[output]], self._is_end)

    def tail(self, output: int | None = None) -> list[OnnxNode]:
        """The nodes between the last layers and one output, or all of them."""
        return self.graph.in_order(node for node in self._behind(output) if not self._is_end(node))

    def heads(self, output: int | None = None) -> list[OnnxNode]:
        """The last layers behind one output, or behind all of them, depth first."""
        return [node for node in self._behind(output) if is_layer(self.graph, node)]

    def maps(self, output: int | None = None) -> dict[Size, list[int]]:
        """The channels of the heads that give maps, by the maps' size, the largest first."""
        shapes = [self.values[node.outputs[0]].shape for node in self.heads(output) if node.op != "MatMul"]
        sizes = sorted({shape[2:] for shape in shapes if len(shape) == 4}, key=math.prod, reverse=True)
        return {size: [shape[1] for shape in shapes if shape[2:] == size] for size in sizes}

    def stride_of(self, size: Sequence[int]) -> int:
        return 2 ** max(round(math.log2(max(self.size[0] / size[0], self.size[1] / size[1]))), 0)

    @property
    def is_dynamic(self) -> bool:
        """Whether the graph takes any size, and makes its cells from the size that it is given."""
        ends = self.graph.behind(self.graph.outputs, lambda node: node.op == "Shape" or is_layer(self.graph, node))
        return self.graph.input.any_size and any(node.op == "Range" for node in ends)

    def has(self, op: str) -> bool:
        return any(node.op == op for node in self.graph.nodes)

    @functools.cached_property
    def probes(self) -> list[Probes]:
        """Those of each output, in the file's layout."""
        graph, nodes = self.graph, self.tail()
        heads = {name: self.values[name].shape for node in self.heads() for name in node.outputs}
        sizes = [math.prod(self.values[name].shape) for name in (*heads, *(node.outputs[0] for node in nodes))]
        expect(heads and graph.input.name not in (*graph.outputs, *(name for node in nodes for name in node.inputs)))
        expect(min(sizes) > 0 and sum(sizes) <= 4 * MAX_COMPUTED_VALUES)
        generator = np.random.default_rng(0)
        maps: list[tuple[int, ...]] = list(self.maps())
        starts = np.cumsum([0, *map(math.prod, maps)])

        def ramp(shape: tuple[int, ...]) -> np.ndarray | int:
            if shape[2:] not in maps:
                return 0
            at = maps.index(shape[2:])
            return np.arange(starts[at], starts[at + 1]).reshape(shape[2:]) / starts[-1]

        def outputs(fill: Callable[..., np.ndarray | float]) -> list[np.ndarray]:
            logits = {
                name: np.broadcast_to(np.asarray(fill(shape), np.float32), shape) for name, shape in heads.items()
            }
            known = evaluated(graph, nodes, {**self.values, **logits})
            return [np.asarray(known[name], np.float32) for name in graph.outputs]

        levels = [outputs(lambda _, level=level: level) for level in (0, -_SATURATING, _SATURATING)]
        noise = outputs(lambda shape: 4 * generator.random(shape, np.float32) - 2)
        return [*map(Probes, *levels, noise, outputs(ramp))]

    @functools.cached_property
    def sheets(self) -> list[Sheet]:
        """The outputs that have a row for each box, in the file's order."""
        return [sheet for output in range(len(self.shapes)) if (sheet := self._sheet(output))]

    def _sheet(self, output: int) -> Sheet | None:
        batch = self.graph.input.batch or 1
        match self.shapes[output]:
            case (images, rows) if images == batch:
                width = 1
            case (rows, width) if batch == 1:
                pass
            case (images, rows, width) | (images, rows, 1, width) if images == batch and rows > 1:
                pass
            case (images, 1, width) if images == batch:
                rows = 1
            case _:
                return None
        probes = Probes(*(each.reshape(-1, rows, width)[0] for each in self.probes[output]))
        transposed = Probes(*(each.T for each in probes))
        sheets = [Sheet(output, probes, False, self._grid(output, rows, width))]
        if len(self.shapes[output]) == 3 and (grid := self._grid(output, width, rows)):
            sheets.append(Sheet(output, transposed, True, grid))
        # If both axes could be the cells, the columns are those that stay the same from cell to cell.
        return max(sheets, key=lambda each: (bool(each.grid), np.mean(np.ptp(each.probes.zero, axis=0) == 0)))

    def _grid(self, output: int, rows: int, width: int) -> Grid:
        maps = self.maps(output)
        if not maps or any(node.op == "TopK" for node in self.tail(output)):
            return ()
        cells = list(map(math.prod, maps))
        for anchors in ([sum(channels) // width for channels in maps.values()], [rows // sum(cells)] * len(maps)):
            if min(anchors) > 0 and np.dot(anchors, cells) == rows:
                return tuple(map(Level, map(self.stride_of, maps), anchors))
        return ()
