"""Translates equations that choose elements by their values, and those that read at the indices so chosen."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdl._graph.onnx_builder import TYPES
from jdl._graph.onnx_graph import Translation, UntranslatableError, plain
from jdl._graph.plan import Node, Value, permuted
from jdl.export._indexing import move


def top_k(graph: Translation, node: Node, params: Mapping[str, Any]) -> None:
    """Like JAX's, ONNX's puts the lower index first among equal values. Only JAX ranks 0 above -0."""
    [x] = node.inputs
    values, indices = node.outputs
    axis = params.get("axis", -1) % len(x.shape)
    if graph.spans_images(x.shape[axis]):
        raise UntranslatableError("it chooses among the images, so the batch cannot be dynamic")
    best, places = graph.add_with_outputs(2, "TopK", graph.get(x, plain(x)), [params["k"]], axis=axis)
    graph.set(values, best, plain(values))
    _set_indices(graph, indices, places)


def extreme(kind: str, graph: Translation, node: Node, params: Mapping[str, Any]) -> None:
    """Translates argmax or argmin."""
    [x] = node.inputs
    [axis] = params["axes"]
    name = graph.get(x, plain(x))
    if x.dtype == bool:
        name = graph.add("Cast", name, to=TYPES["int32"])
    _set_indices(graph, node.outputs[0], graph.add(kind, name, axis=axis, keepdims=0))


def _set_indices(graph: Translation, indices: Value, name: str) -> None:
    if indices.dtype.name not in TYPES:
        raise UntranslatableError(f"its indices are {indices.dtype.name}")
    graph.set(indices, graph.add("Cast", name, to=TYPES[indices.dtype.name]), plain(indices))


def dynamic_slice(graph: Translation, node: Node, params: Mapping[str, Any]) -> None:
    x, *starts = node.inputs
    if all(start.constant is not None for start in starts):
        return move(graph, node, data=(0,))
    sizes = params["slice_sizes"]
    cut = tuple(axis for axis in plain(x) if sizes[axis] != x.shape[axis])
    numbers = lax.GatherDimensionNumbers(plain(x), (), cut)

    def as_gather(x: jax.Array, *starts: jax.Array) -> jax.Array:
        return lax.gather(x, jnp.stack(permuted(starts, cut)), numbers, sizes, mode="clip") if cut else x

    return graph.expand(as_gather, node)


def gather(graph: Translation, node: Node, params: Mapping[str, Any]) -> None:
    """Translates a gather as GatherND, which fails on an index out of range where JAX clips it or fills in."""
    x, indices = node.inputs
    [y] = node.outputs
    if indices.constant is not None and x.dtype == np.float32:
        return move(graph, node, data=(0,))
    numbers = params["dimension_numbers"]
    sizes = params["slice_sizes"]
    limits = [x.shape[axis] - sizes[axis] for axis in numbers.start_index_map]
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    for at, axis in enumerate(numbers.start_index_map):
        if graph.is_dynamic(x.shape[axis]):  # as in x[arange(N), indices]; the file's N is not the traced one
            if fills or sizes[axis] != 1:
                raise UntranslatableError("it chooses among the images, so the batch cannot be dynamic")
            limits[at] = np.iinfo(np.int32).max
    # The axes that get a coordinate, those of them that are read in a window, and those that are read whole.
    free = [axis for axis in plain(x) if axis not in numbers.operand_batching_dims]
    read = [axis for axis in free if axis in numbers.start_index_map or sizes[axis] != x.shape[axis]]
    windows = [axis for axis in read if sizes[axis] != 1]
    whole = [axis for axis in free if axis not in read]
    paired = numbers.start_indices_batching_dims
    listed = (*paired, *(axis for axis in plain(indices)[:-1] if axis not in paired))
    grid = (*permuted(indices.shape, listed), *(sizes[axis] for axis in windows))

    def coordinates(indices: jax.Array) -> jax.Array:
        starts = _clipped(indices, limits).transpose(*listed, -1)
        columns = []
        for axis in read:
            column = lax.broadcasted_iota(np.int32, grid, len(listed) + windows.index(axis)) if axis in windows else 0
            if axis in numbers.start_index_map:
                start = starts[..., numbers.start_index_map.index(axis)]
                column += lax.broadcast_in_dim(start, grid, range(len(listed)))
            columns.append(jnp.broadcast_to(column, grid).astype(np.int32))
        return jnp.stack(columns, -1)

    places = Value((*grid, len(read)), np.dtype(np.int32))
    graph.expand(coordinates, Node(coordinates, (indices,), (places,)))
    name = graph.add(
        "GatherND",
        graph.get(x, (*numbers.operand_batching_dims, *read, *whole)),
        graph.add("Cast", graph.get(places, plain(places)), to=TYPES["int64"]),
        batch_dims=len(paired),
    )
    of_indices = tuple(axis for axis in plain(y) if axis not in numbers.offset_dims)
    sliced = [axis for axis in free if axis not in numbers.collapsed_slice_dims]
    order = (*permuted(of_indices, listed), *(numbers.offset_dims[sliced.index(axis)] for axis in (*windows, *whole)))
    found = Value(y.shape, y.dtype) if fills else y
    graph.set(found, name, (*order, *(axis for axis in plain(y) if axis not in order)), permuted(y.shape, order))

    def filled(found: jax.Array, indices: jax.Array) -> jax.Array:
        inside = (_clipped(indices, limits) == indices.astype(np.int32)).all(-1)
        filler = np.array(params["fill_value"], y.dtype)
        return jnp.where(jnp.expand_dims(inside, numbers.offset_dims), found, filler)

    return graph.expand(filled, node._replace(inputs=(found, indices))) if fills else None


def _clipped(indices: jax.Array, limits: Sequence[int]) -> jax.Array:
    highest = np.array(limits, np.int32).reshape(*[1] * (indices.ndim - 1), -1)
    return jnp.clip(indices.astype(np.int32), 0, highest)
