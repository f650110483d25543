"""Runs nodes on values, and keeps maps channels last wherever the operator allows it."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jdl._base import checks
from jdl._base.errors import JdlError
from jdl._graph.onnx_builder import OnnxNode
from jdl._imported.graph import MAX_COMPUTED_VALUES, Graph, Input, blaming, check_size
from jdl._imported.integers import saturated
from jdl._imported.operators import (
    FAKE_QUANTIZE,
    OPERATORS,
    Layout,
    NeedsFileLayout,
    OnnxOperator,
    parameters_of,
    reshaped,
)
from jdl._imported.values import Batched, Maps, Planes, Stack, Value, channels_last, from_channels_last, joined, stacked

_IN_NHWC = (0, 3, 1, 2)  # where each of NCHW's axes lies


def input_value(x: jax.Array, given: Input) -> tuple[Batched, int]:
    """Returns the graph's input and the number of runs. Copies of the last image fill the last run."""
    batch = given.batch or 1
    runs = -(-len(x) // batch)
    if missing := runs * batch - len(x):
        x = jnp.concatenate([x, *[x[-1:]] * missing])
    return Stack(x.reshape(runs, batch, *x.shape[1:])) if given.channels_last else Maps(x, batch), runs


def run_graph(graph: Graph, x: jax.Array, given: Mapping[str, Value] | None = None) -> dict[str, Value]:
    """Returns every value of a graph whose weights are still constants. Those `given` replace the graph's own."""
    image, runs = input_value(x, graph.input)
    values: dict[str, Value] = {"": None, **graph.constants, graph.input.name: image}
    for node in graph.nodes:
        results = run_node(graph, node, [values[name] for name in node.inputs], runs)
        values |= {name: (given or {}).get(name, each) for name, each in zip(node.outputs, results, strict=True)}
    return values


def traced_values(graph: Graph) -> dict[str, Any]:
    """Every value at the graph's own size: the constants themselves, and the shapes and dtypes of the others."""
    checks.image_shape(f"{graph.path}: its input", graph.input.shape)
    found: dict[str, Any] = {}

    def trace(x: jax.Array) -> None:
        for name, value in run_graph(graph, x).items():
            found[name] = jax.ShapeDtypeStruct(value.shape, value.array.dtype) if isinstance(value, Batched) else value

    jax.eval_shape(trace, jax.ShapeDtypeStruct((1, *graph.input.shape), np.float32))
    return found


def run_node(
    graph: Graph, node: OnnxNode, inputs: Sequence[Value], runs: int, operator: OnnxOperator | None = None
) -> list[Value]:
    """Returns a value for each of the node's outputs. An `operator` stands in for the node's own and its attributes."""
    with blaming(graph.path, node):
        options = {}
        if operator is None:
            operator = OPERATORS[node.op]
            context = {"opset": graph.opset, "output_count": len(node.outputs)}
            options = dict(node.attributes) | _wanted(operator, context)
            _check_arguments(operator, len(inputs), tuple(options))
            if (planes := _moved_planes(node, inputs)) is not None:
                return [planes]
            if node.op == FAKE_QUANTIZE and _feeds_convolution(graph, node, inputs[0]):
                inputs = [from_channels_last(channels_last(inputs[0], runs), runs)]
        results = _apply(operator, inputs, options, runs)
        if len(results) != len(node.outputs):
            raise JdlError(f"it has {len(node.outputs)} outputs, and jdl supports {len(results)}")
        for each in results:
            check_size(each.shape, checks.MAX_VALUES)
        return results


def _feeds_convolution(graph: Graph, node: OnnxNode, x: Value) -> bool:
    """Such a map becomes channels last before it is rounded, so that nothing comes between the two ops."""
    readers = graph.readers[node.outputs[0]]
    return isinstance(x, Batched) and len(x.shape) == 4 and any(each.op == "Conv" for each in readers)


@functools.lru_cache(1024)
def _check_arguments(operator: OnnxOperator, inputs: int, attributes: tuple[str, ...]) -> None:
    """Python's own error for a call with the wrong arguments would name jdl's function."""
    keywords = dict.fromkeys(attributes) | _wanted(operator, dict.fromkeys(["xp", "axis_of", "runs"]))
    inspect.signature(operator.function).bind(*[None] * inputs, **keywords)


def _wanted(operator: OnnxOperator, context: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in context.items() if name in parameters_of(operator.function)}


def _apply(operator: OnnxOperator, inputs: Sequence[Value], options: Mapping[str, Any], runs: int) -> list[Value]:
    def call(
        arrays: Sequence[Any], xp: ModuleType, axis_of: Callable[[int], int] | None = None, runs: int = 1
    ) -> list[Any]:
        axis_of = axis_of or (lambda axis: normalize_axis_index(axis, arrays[0].ndim))
        context = {"xp": xp, "axis_of": axis_of, "runs": runs}
        result = operator.function(*arrays, **options, **_wanted(operator, context))
        return result if isinstance(result, list) else [result]

    if operator.layout is Layout.SHAPE:
        return call([inputs[0].shape], np)
    if operator.layout is Layout.CHANNELS_LAST:
        if operator is OPERATORS["GridSample"]:
            inputs = [inputs[0], joined(inputs[1], runs)]
        if any(isinstance(each, Batched) for each in inputs[1:]):
            raise JdlError("only its first input may depend on the image")
        x = channels_last(inputs[0], runs)
        is_quantised = x.dtype in (np.int8, np.uint8)  # jdl's ops take floats, which hold these exactly
        results = call([x.astype(np.float32) if is_quantised else x, *inputs[1:]], jnp, runs=runs)
        return [from_channels_last(y.astype(x.dtype) if is_quantised else y, runs) for y in results]
    if operator is OPERATORS[FAKE_QUANTIZE] and isinstance(inputs[0], Stack):  # vmap would hide it from a predictor
        return [*map(Stack, call([inputs[0].array], jnp, lambda axis: axis + (axis >= 0)))]
    if operator.layout is Layout.ELEMENTWISE:
        shape = np.broadcast_shapes(*(each.shape for each in inputs if each is not None))
    if not any(isinstance(each, Batched | jax.Array) for each in inputs):
        if operator.layout is Layout.ELEMENTWISE:
            check_size(shape, max(MAX_COMPUTED_VALUES, *(each.size for each in inputs if each is not None)))
        with jax.ensure_compile_time_eval():
            return [np.asarray(each) for each in call(inputs, np)]
    if operator.layout is Layout.ELEMENTWISE:
        inputs = [*map(saturated, inputs)]
    if (arrays := _as_maps(operator, inputs, runs)) is not None:
        try:
            return [from_channels_last(y, runs) for y in call(arrays, jnp, _axis_in_nhwc, runs)]
        except NeedsFileLayout:
            pass

    def one_run(batched: dict[int, jax.Array]) -> list[Any]:
        arrays = [batched.get(at, each) for at, each in enumerate(inputs)]
        return call(_broadcastable(arrays, len(shape)) if operator.layout is Layout.ELEMENTWISE else arrays, jnp)

    batched = {at: stacked(each, runs) for at, each in enumerate(inputs) if isinstance(each, Batched)}
    return [Stack(y) for y in jax.vmap(one_run)(batched)] if batched else one_run({})


def _axis_in_nhwc(axis: int) -> int:
    if normalize_axis_index(axis, 4) == 0:
        raise NeedsFileLayout
    return _IN_NHWC[axis]


def _broadcastable(arrays: Sequence[Any], rank: int) -> list[Any]:
    """Gives all but the scalars one rank, since JAX can be set to refuse anything else."""
    return [x.reshape((1,) * (rank - x.ndim) + x.shape) if x is not None and 0 < x.ndim < rank else x for x in arrays]


def _as_maps(operator: OnnxOperator, inputs: Sequence[Value], runs: int) -> list[Any] | None:
    """The inputs as NHWC arrays, if one is a map already and the operator can take them so."""
    first = next((each for each in inputs if isinstance(each, Maps)), None)
    if first is None or operator.layout is Layout.OTHER:
        return None
    arrays = []
    for each in inputs:
        if isinstance(each, Batched):
            if len(each.shape) != 4 or each.shape[0] != first.batch:
                return None
            arrays.append(channels_last(each, runs))
        elif each is None or (operator.layout is Layout.AXES and each.ndim < 2):
            arrays.append(each)
        elif operator.layout is Layout.AXES or each.ndim > 4 or math.prod(each.shape[:-3]) != 1:
            return None
        else:
            each = _broadcastable([each], 4)[0].transpose(0, 2, 3, 1) if each.ndim else each
            are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (each, first.array))
            arrays.append(each.astype(first.array.dtype) if are_floats else each)
    return arrays


def _moved_planes(node: OnnxNode, inputs: Sequence[Value]) -> Value:
    """The result of a Reshape, Transpose or Gather that moves only whole channels. None for any other node."""
    x = inputs[0] if node.op in ("Reshape", "Transpose", "Gather") else None
    if isinstance(x, Maps) and x.batch == 1:
        check_size(x.shape[:2])
        x = Planes(x.array, np.arange(x.shape[1])[None], x.shape[2:])
    if not isinstance(x, Planes) or not math.prod(x.shape) or not all(isinstance(y, np.ndarray) for y in inputs[1:]):
        return None
    size = x.array.shape[1:3]
    rank = x.channels.ndim
    if node.op == "Reshape":
        shape = reshaped(x.shape, inputs[1], node.attributes.get("allowzero", 0))
        plane = next((each for each in (size, (math.prod(size),)) if shape[-len(each) :] == each), None)
        if plane is None:
            return None
        x = Planes(x.array, x.channels.reshape(shape[: -len(plane)]), plane)
    elif node.op == "Transpose":
        perm = list(node.attributes.get("perm", ()))
        if perm[rank:] != list(range(rank, len(x.shape))):
            return None
        x = Planes(x.array, x.channels.transpose(perm[:rank]), x.plane)
    else:
        axis = normalize_axis_index(node.attributes.get("axis", 0), len(x.shape))
        if axis >= rank or not 0 < inputs[1].size <= x.shape[axis]:
            return None
        x = Planes(x.array, np.asarray(x.channels.take(inputs[1], axis)), x.plane)
    return Maps(x.taken(), 1) if x.shape == (1, x.channels.size, *size) else x
