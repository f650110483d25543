"""Builds ONNX from a plan, and remembers how each of the plan's arrays is laid out in the ONNX graph.

JAX's transposes and reshapes only change that record. A node is written once an operator needs another layout, so
a network that is NHWC in JAX comes out as NCHW with no transposes between its layers.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jdl._base.errors import JdlError
from jdl._graph.flattening import Flattener
from jdl._graph.onnx_builder import TYPES, AnyGraph, Editor
from jdl._graph.plan import NCHW, Node, Order, Value, permuted, without_repeats
from jdl_kernels.geometry import Geometry, Shape


class UntranslatableError(JdlError):
    """Says why an operation cannot be written in ONNX."""


class Tensor(NamedTuple):
    """An ONNX tensor with the elements of `array.transpose(order)`, possibly reshaped."""

    name: str
    shape: tuple[int, ...]
    order: Order


class DynamicAxis(NamedTuple):
    """Where a file finds a length that is known only when it runs."""

    tensor: str
    axis: int


def window_attributes(size: Shape, geometry: Geometry) -> dict[str, Any]:
    before, after = zip(*geometry.padding, strict=True)
    return {"kernel_shape": size, "strides": geometry.strides, "pads": before + after}


def plain(value: Value) -> Order:
    return tuple(range(len(value.shape)))


def channels_first(value: Value) -> Order:
    return NCHW if len(value.shape) == 4 else plain(value)


def _long_axes(value: Value, order: Order) -> list[int]:
    return [axis for axis in order if value.shape[axis] != 1]


class Translation(Editor[AnyGraph], abc.ABC):
    """Appends to a graph. Each `dynamic` length, the batch first, was traced as a prime that divides no other."""

    def __init__(self, graph: AnyGraph, dynamic: Mapping[int, DynamicAxis]) -> None:
        super().__init__(graph, keep_nodes=True)
        self._dynamic = dynamic
        self._batch = next(iter(dynamic), None)
        self._measured: dict[int, str] = {}
        self._tensors: dict[Value, Tensor] = {}
        self._copies: dict[tuple[Value, Order], str] = {}

    @abc.abstractmethod
    def translate(self, node: Node) -> None:
        """Appends the operators of any node."""

    def call(self, function: Callable[..., object], inputs: Sequence[Value]) -> list[Value]:
        """Translates the equations that `function` is made of, and returns its results."""
        flattener = Flattener()
        results = flattener.call(function, inputs)
        for part in flattener.nodes:
            self.translate(part)
        return results

    def expand(self, function: Callable[..., object], node: Node) -> None:
        """Translates `function` in place of the node."""
        for result, output in zip(self.call(function, node.inputs), node.outputs, strict=True):
            self.alias(result, output)

    def _name_for(self, op: str) -> str:
        return f"{op.lower()}_{len(self.nodes)}"

    def is_dynamic(self, length: int) -> bool:
        return any(length % prime == 0 for prime in self._dynamic)

    def spans_images(self, length: int) -> bool:
        return self._batch is not None and length % self._batch == 0

    def set(self, value: Value, name: str, order: Order, shape: Sequence[int] | None = None) -> None:
        self._tensors[value] = Tensor(name, permuted(value.shape, order) if shape is None else tuple(shape), order)

    def order_of(self, value: Value) -> Order:
        """Returns an order in which `get` needs no transpose."""
        if value.constant is not None:
            return channels_first(value)
        tensor = self._tensors[value]
        if tensor.shape == permuted(value.shape, tensor.order):
            return tensor.order
        same = _long_axes(value, channels_first(value)) == _long_axes(value, tensor.order)
        return channels_first(value) if same else tensor.order

    def get(self, value: Value, order: Order) -> str:
        """Returns the name of `value.transpose(order)`."""
        if (value, order) not in self._copies:
            self._copies[value, order] = self._laid_out(value, order)
        return self._copies[value, order]

    def _laid_out(self, value: Value, order: Order) -> str:
        if value.constant is not None:
            return self._whole_constant(value.constant.transpose(order))
        name, shape, held = self._tensors[value]
        if _long_axes(value, held) == _long_axes(value, order):
            return self.reshaped(name, shape, permuted(value.shape, order))
        name = self.reshaped(name, shape, permuted(value.shape, held))
        return self.add("Transpose", name, perm=[held.index(axis) for axis in order])

    def operand(self, value: Value, order: Order) -> str:
        """Returns a name like `get`, for an operator that broadcasts. Constants lose their repeated entries."""
        if value.constant is None:
            return self.get(value, order if value.shape else ())
        array = self._without_batch(without_repeats(value.constant.transpose(order) if value.shape else value.constant))
        return self.constant("constant", array.reshape(()) if array.size == 1 else array)

    def operand_shape(self, value: Value) -> tuple[int, ...]:
        """Returns the shape of `operand(value)`, in the value's own order."""
        return value.shape if value.constant is None else self._without_batch(without_repeats(value.constant)).shape

    def _without_batch(self, array: np.ndarray) -> np.ndarray:
        one = array[(*(slice(1) if self.is_dynamic(length) else slice(None) for length in array.shape), ...)]
        if one.shape != array.shape and not np.array_equal(np.broadcast_to(one, array.shape), array, equal_nan=True):
            raise UntranslatableError(
                "one of its constants differs from image to image, so the batch cannot be dynamic"
            )
        return one

    def _whole_constant(self, array: np.ndarray) -> str:
        for axis in np.flatnonzero(np.equal(array.shape, self._batch or -1)) if array.dtype == np.int32 else ():
            shape = tuple(length if other == axis else 1 for other, length in enumerate(array.shape))
            if (array == np.arange(array.shape[axis]).reshape(shape)).all():
                return self.expanded(self.reshaped(self._image_numbers(), (shape[axis],), shape), shape, array.shape)
        one = self._without_batch(array)
        return self.expanded(self.constant("constant", one), one.shape, array.shape)

    def _image_numbers(self) -> str:
        """Returns arange(N), which x[arange(N), indices] needs for whatever batch the file is given."""
        assert self._batch
        batch = self.add("Cast", self.add("Gather", self._lengths([self._batch]), np.int64(0)), to=TYPES["int32"])
        return self.add("Range", np.int32(0), batch, np.int32(1))

    def expanded(self, name: str, shape: Sequence[int], wanted: Sequence[int]) -> str:
        lengths = [1 if old == new else new for old, new in zip(shape, wanted, strict=True)]
        return name if set(lengths) <= {1} else self.add("Expand", name, self._lengths(lengths))

    def reshaped(self, name: str, shape: Sequence[int], wanted: Sequence[int]) -> str:
        if tuple(shape) == tuple(wanted):
            return name
        if sum(map(self.spans_images, wanted)) > 1:
            raise UntranslatableError("it pairs the images with each other, so the batch cannot be dynamic")
        lengths = [-1 if self.is_dynamic(length) else length for length in wanted]
        return self.add("Reshape", name, self._lengths(lengths if lengths.count(-1) < 2 else wanted))

    def _lengths(self, lengths: Sequence[int]) -> str | np.ndarray:
        """Returns a shape as a constant, or computes it if it is dynamic."""
        if not any(map(self.is_dynamic, lengths)):
            return np.array(lengths, np.int64)
        return self.add("Concat", *map(self._length, lengths), axis=0)

    def _length(self, length: int) -> str | list[int]:
        if (prime := next((prime for prime in self._dynamic if length % prime == 0), None)) is None:
            return [length]
        if prime not in self._measured:
            tensor, axis = self._dynamic[prime]
            self._measured[prime] = self.add("Slice", self.add("Shape", tensor), [axis], [axis + 1], [0])
        own = self._measured[prime]
        return own if length == prime else self.add("Mul", own, self._length(length // prime))

    def transpose(self, value: Value, result: Value, axes: Sequence[int]) -> None:
        tensor = self._tensors[value]
        self._tensors[result] = tensor._replace(order=tuple(list(axes).index(axis) for axis in tensor.order))

    def reshape(self, value: Value, result: Value) -> None:
        tensor = self._tensors[value]
        old = _long_axes(value, plain(value))
        new = _long_axes(result, plain(result))
        held = _long_axes(value, tensor.order)
        if held == old:
            self._tensors[result] = tensor._replace(order=plain(result))
        elif permuted(value.shape, tuple(old)) == permuted(result.shape, tuple(new)):  # only axes of 1 come and go
            order = [axis for axis in plain(result) if axis not in new] + [new[old.index(axis)] for axis in held]
            self._tensors[result] = tensor._replace(order=tuple(order))
        else:
            self.set(result, self.get(value, plain(value)), plain(result), value.shape)

    def alias(self, value: Value, result: Value) -> None:
        if value.constant is None:
            self._tensors[result] = self._tensors[value]
        else:
            self.set(result, self.get(value, plain(value)), plain(value))

    def with_outputs(self, outputs: Mapping[str, str], **changes: object) -> AnyGraph:
        """Finishes the graph. `outputs` has the tensor that each output's name is for."""
        own = {name for node in self.nodes[len(self.graph.nodes) :] for name in node.outputs}
        names: dict[str, str] = {}
        for name, inner in outputs.items():
            if inner != name:
                names[inner if inner in own and inner not in names else self.add("Identity", inner)] = name

        def renamed(group: Sequence[str]) -> tuple[str, ...]:
            return tuple(names.get(each, each) for each in group)

        self.nodes = [node._replace(inputs=renamed(node.inputs), outputs=renamed(node.outputs)) for node in self.nodes]
        return self.finished(outputs=tuple(outputs), **changes)
