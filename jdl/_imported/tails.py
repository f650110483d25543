"""Translates a family's JAX decoder into the nodes after a head's last convolutions, for any batch and size."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jdl import ops
from jdl._graph.flattening import Flattener
from jdl._graph.onnx_builder import TYPES, Editor
from jdl._graph.onnx_graph import DynamicAxis, plain
from jdl._graph.plan import Value
from jdl._imported.graph import Graph
from jdl.export.translation import Translator, primes_beside


class HeadLevel(NamedTuple):
    stride: int
    maps: tuple[str, ...]  # the outputs of its last convolutions, in the order of the head's logits
    channels: tuple[int, ...]


class CellGrid(NamedTuple):
    """Where the cells lie, as x and y. A file that takes any size computes this as it runs."""

    cells: jax.Array  # [1, K, 2]
    strides: jax.Array  # [1, K, 2]
    extent: jax.Array  # of the input, [1, 1, 2]

    @classmethod
    def of(cls, size: tuple[int, int], strides: Sequence[int]) -> "CellGrid":
        centres, steps = ops.grid_points(size, strides)
        steps = np.stack([steps, steps], 1)
        return cls(*(jnp.asarray(each, np.float32)[None] for each in (centres / steps - 0.5, steps, [size[::-1]])))

    def in_pixels(self, points: jax.Array) -> jax.Array:
        """Places the points [N, K, ..., 2] that `by_cell` gave."""
        axes = range(2, points.ndim - 1)
        return (points + jnp.expand_dims(self.cells, axes)) * jnp.expand_dims(self.strides, axes)


class Tail(Protocol):
    """Turns logits [N, K, channels] into a file's first output."""

    @property
    def rows(self) -> int:
        """The number of detections that it selects, or 0 if it gives every cell."""

    def __call__(self, logits: Sequence[jax.Array], grid: CellGrid) -> jax.Array: ...


def by_cell(decode: Callable[..., Sequence[jax.Array]], logits: Sequence[jax.Array]) -> list[jax.Array]:
    """Decodes each cell as if it were an input of one pixel. Positions are then in strides, from the cell's corner."""
    decoded = decode([x.reshape(-1, 1, x.shape[2]) for x in logits], (1, 1))
    return [y.reshape(*logits[0].shape[:2], *y.shape[2:]) for y in decoded]


def with_tail(body: Graph, levels: Sequence[HeadLevel], tail: Tail, output: str) -> Graph:
    """Returns the graph with the tail's result before the body's own outputs, and with the head's `logits`."""
    editor = Editor(body, keep_nodes=True)
    logits = tuple(_joined(editor, levels, part) for part in range(len(levels[0].maps)))
    tensors = (*logits, *_grid(editor, levels))

    def function(*arrays: jax.Array) -> jax.Array:
        return tail(arrays[:-3], CellGrid(*arrays[-3:]))

    def inputs(batch: int, cells: int) -> tuple[Value, ...]:
        shapes = [*((batch, cells, width) for width in levels[0].channels), (1, cells, 2), (1, cells, 2), (1, 1, 2)]
        return tuple(Value(shape, np.dtype(np.float32)) for shape in shapes)

    least_cells = max(tail.rows, 3)
    (trial := Flattener()).call(function, inputs(1, least_cells))
    primes = primes_beside([value for node in trial.nodes for value in node.outputs], least_cells)
    batch, cells = next(primes), next(primes)
    dynamic = {batch: DynamicAxis(logits[0], 0), cells: DynamicAxis(logits[0], 1)}
    graph = Translator(editor.finished(outputs=(*tensors, *body.outputs)), dynamic)
    for value, tensor in zip(given := inputs(batch, cells), tensors, strict=True):
        graph.set(value, tensor, plain(value))
    [result] = graph.call(function, given)
    outputs = {output: graph.get(result, plain(result))} | {name: name for name in body.outputs}
    return graph.with_outputs(outputs, logits=(*logits, *body.logits))


def _joined(editor: Editor[Graph], levels: Sequence[HeadLevel], part: int) -> str:
    """Returns [N, cells, channels]."""
    maps = [editor.add("Transpose", level.maps[part], perm=[0, 2, 3, 1]) for level in levels]
    return editor.add("Concat", *(editor.add("Reshape", x, [0, -1, levels[0].channels[part]]) for x in maps), axis=1)


def _grid(editor: Editor[Graph], levels: Sequence[HeadLevel]) -> list[str]:
    """Computes the fields of a `CellGrid` from the maps' shapes."""
    add = editor.add
    cells, strides = [], []
    for level in levels:
        shape = add("Shape", level.maps[0])
        height, width = (add("Gather", shape, np.int64(axis)) for axis in (2, 3))
        index = add("Reshape", add("Range", np.int64(0), add("Mul", height, width), np.int64(1)), [1, -1, 1])
        cells.append(add("Concat", add("Mod", index, width), add("Div", index, width), axis=2))
        strides.append(add("Add", add("Mul", cells[-1], np.int64(0)), np.int64(level.stride)))
    extent = add("Mul", add("Gather", shape, [[[3, 2]]]), np.int64(level.stride))
    integers = add("Concat", *cells, axis=1), add("Concat", *strides, axis=1), extent
    return [add("Cast", each, to=TYPES["float32"]) for each in integers]
