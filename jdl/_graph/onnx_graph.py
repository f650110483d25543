"""An ONNX graph under construction, which remembers how each array of the plan is laid out in it.

JAX's transposes and reshapes only change that record. A node is written once an operator needs another layout, so
a network that is NHWC in JAX comes out as NCHW with no transposes between its layers.
"""

import abc
import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jdl._base.errors import JdlError
from jdl._graph.flattening import Flattener
from jdl._graph.plan import NCHW, Node, Order, Value, permuted
from jdl_kernels.geometry import Geometry, Shape

INPUT = "input"
TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "float64": 11}


class UntranslatableError(JdlError):
    """Says why an operation cannot be written in ONNX."""


class Tensor(NamedTuple):
    """An ONNX tensor with the elements of `array.transpose(order)`, possibly reshaped."""

    name: str
    shape: tuple[int, ...]
    order: Order


class Operator(NamedTuple):
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, object]


def window_attributes(size: Shape, geometry: Geometry) -> dict[str, object]:
    before, after = zip(*geometry.padding, strict=True)
    return {"kernel_shape": size, "strides": geometry.strides, "pads": before + after}


def plain(value: Value) -> Order:
    return tuple(range(len(value.shape)))


def channels_first(value: Value) -> Order:
    return NCHW if len(value.shape) == 4 else plain(value)


def _long_axes(value: Value, order: Order) -> list[int]:
    return [axis for axis in order if value.shape[axis] != 1]


def without_repeats(array: np.ndarray) -> np.ndarray:
    """Undoes broadcasting."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


class Graph(abc.ABC):
    """For a dynamic batch, `batch` is a prime that divides no other length of the plan. Otherwise it is None."""

    def __init__(self, x: Value, batch: int | None) -> None:
        self.operators: list[Operator] = []
        self.constants: dict[str, np.ndarray] = {}
        self._batch = batch
        self._counts = collections.Counter[str]()
        self._tensors = {x: Tensor(INPUT, permuted(x.shape, NCHW), NCHW)}
        self._copies: dict[tuple[Value, Order], str] = {}

    @abc.abstractmethod
    def translate(self, node: Node) -> None:
        """Appends the operators of any node."""

    def expand(self, function: Callable[..., object], node: Node) -> None:
        """Translates the equations that `function` is made of, in place of the node."""
        flattener = Flattener()
        results = flattener.call(function, node.inputs)
        for part in flattener.nodes:
            self.translate(part)
        for result, output in zip(results, node.outputs, strict=True):
            self.alias(result, output)

    def _name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind.lower()}_{self._counts[kind] - 1}"

    def add(self, kind: str, *inputs: str | np.ndarray | np.generic | list[int], **attributes: object) -> str:
        """Appends an operator and returns the name of its output. Inputs other than names become constants."""
        return self.add_with_outputs(1, kind, *inputs, **attributes)[0]

    def add_with_outputs(
        self, count: int, kind: str, *inputs: str | np.ndarray | np.generic | list[int], **attributes: object
    ) -> tuple[str, ...]:
        """Appends an operator with `count` outputs, and returns their names."""
        names = tuple(each if isinstance(each, str) else self.constant(each) for each in inputs)
        self.operators.append(Operator(kind, names, tuple(self._name(kind) for _ in range(count)), attributes))
        return self.operators[-1].outputs

    def constant(self, array: np.ndarray | np.generic | list[int]) -> str:
        name = self._name("constant")
        self.constants[name] = np.asarray(array, np.int64 if isinstance(array, list) else None)
        return name

    def is_dynamic(self, length: int) -> bool:
        return self._batch is not None and length % self._batch == 0

    def label(self, length: int) -> int | str:
        if not self._batch or length % self._batch:
            return length
        return "batch" if length == self._batch else f"{length // self._batch}*batch"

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
        return self.constant(array.reshape(()) if array.size == 1 else array)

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
        return self.expanded(self.constant(one), one.shape, array.shape)

    def _image_numbers(self) -> str:
        """Returns arange(N), which x[arange(N), indices] needs for whatever batch the file is given."""
        batch = self.add("Cast", self.add("Gather", self.add("Shape", INPUT), np.int64(0)), to=TYPES["int32"])
        return self.add("Range", np.int32(0), batch, np.int32(1))

    def expanded(self, name: str, shape: Sequence[int], wanted: Sequence[int]) -> str:
        lengths = [1 if old == new else new for old, new in zip(shape, wanted, strict=True)]
        if set(lengths) <= {1}:
            return name
        if not any(map(self.is_dynamic, lengths)):
            return self.add("Expand", name, lengths)
        assert self._batch
        batch = self.add("Slice", self.add("Shape", INPUT), [0], [1])
        parts = [self.add("Mul", batch, [n // self._batch]) if self.is_dynamic(n) else [n] for n in lengths]
        return self.add("Expand", name, self.add("Concat", *parts, axis=0))

    def reshaped(self, name: str, shape: Sequence[int], wanted: Sequence[int]) -> str:
        if tuple(shape) == tuple(wanted):
            return name
        lengths = [-1 if self.is_dynamic(length) else length for length in wanted]
        if lengths.count(-1) > 1:
            raise UntranslatableError("it pairs the images with each other, so the batch cannot be dynamic")
        return self.add("Reshape", name, lengths)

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
