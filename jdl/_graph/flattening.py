"""Turns a jaxpr into a flat list of nodes, and computes everything in it that depends only on constants."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jdl._backend import fused_primitive, jax_internals
from jdl._backend.equations import Atom, interpret
from jdl._backend.marks import mark_of
from jdl._backend.rounding import WIDENING_MARK
from jdl._graph.plan import ARITHMETIC, Node, Opaque, Value, constant


def _broadcast(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: object) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, tuple(new_axes)), shape)


# Batch norm applies these to its vectors. JAX would compile a program for each of them at each shape.
_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "add": lambda x, y, **_: x + y,
    "mul": lambda x, y, **_: x * y,
    "div": lambda x, y, **_: x / y,
    "sqrt": lambda x, **_: np.sqrt(x),
    "rsqrt": lambda x, **_: 1 / np.sqrt(x),
    "convert_element_type": lambda x, **_: x,
    "reshape": lambda x, *, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "broadcast_in_dim": _broadcast,
}


class Flattener:
    """Collects the nodes in `nodes`. With `keep_marks`, a call of one of jdl's marked ops stays one node."""

    def __init__(self, keep_marks: bool = False) -> None:
        self.nodes: list[Node] = []
        self._keep_marks = keep_marks
        self._origins: dict[Value, Value] = {}  # the value that each chain of reshapes started from

    def call(self, function: Callable[..., object], inputs: Sequence[Value]) -> list[Value]:
        """Appends the nodes that `function` is made of, and returns its results."""
        shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs]
        return self.inline(jax.make_jaxpr(function)(*shapes), inputs)

    def inline(self, traced: ClosedJaxpr | Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        """Appends the nodes of a function that is already traced, and returns its results."""
        jaxpr, arrays = jax_internals.opened(traced)
        known = {var: constant(on_host(array)) for var, array in arrays.items()}
        known |= zip(jaxpr.invars, inputs, strict=True)
        return interpret(jaxpr.eqns, known, jaxpr.outvars, self._visit, _literal)

    def _visit(self, equation: JaxprEqn, inputs: Sequence[Value]) -> Sequence[Value]:
        name = equation.primitive.name
        if name in jax_internals.IDENTITIES:
            return inputs
        if (called := jax_internals.called_by(equation)) and not (self._keep_marks and mark_of(equation)):
            return self.inline(called, inputs)
        if name == "cond" and inputs[0].constant is not None:
            return self.inline(equation.params["branches"][int(inputs[0].constant)], inputs[1:])
        if equation.primitive is fused_primitive.fused_p:
            return self.call(functools.partial(fused_primitive.by_formula, **equation.params), inputs)
        is_constant = not equation.effects and all(value.constant is not None for value in inputs)
        if is_constant and mark_of(equation) != WIDENING_MARK:
            return [constant(array) for array in _evaluate(equation, [value.constant for value in inputs])]
        if name == "split":
            return self.call(functools.partial(_split_into_slices, **equation.params), inputs)
        outputs = tuple(map(_value, equation.outvars))
        # A layer for one image adds a batch axis and removes it again. Under vmap that would hide the map.
        origin = self._origins.get(inputs[0]) if inputs else None
        if only_reshapes(equation, inputs, outputs):
            if origin and origin.shape == outputs[0].shape:
                return [origin]
            self._origins[outputs[0]] = origin or inputs[0]
        elif origin and _ignores_added_axis(equation, origin, inputs, outputs):
            return self.call(functools.partial(_before_adding_axis, equation), [origin, *inputs[1:]])
        self.nodes.append(Node(Opaque(equation), tuple(inputs), outputs))
        return outputs


def _value(atom: Atom) -> Value:
    """A token has neither a shape nor a dtype."""
    return Value(getattr(atom.aval, "shape", ()), getattr(atom.aval, "dtype", np.dtype(object)))


def _literal(atom: Literal) -> Value:
    return constant(np.asarray(atom.val, _value(atom).dtype))


def only_reshapes(equation: JaxprEqn, inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
    name = equation.primitive.name
    if name not in ("reshape", "squeeze", "broadcast_in_dim") or equation.params.get("sharding") is not None:
        return False
    axes = equation.params.get("dimensions" if name == "reshape" else "broadcast_dimensions") or ()
    return list(axes) == sorted(axes) and math.prod(inputs[0].shape) == math.prod(outputs[0].shape)


def _ignores_added_axis(equation: JaxprEqn, origin: Value, inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
    """Whether this is a bias or a max pool on an [N, 1, ...] reshape of the map `origin`."""
    name = equation.primitive.name
    return (
        (name in ARITHMETIC or (name == "reduce_window_max" and equation.params["padding"][1] == (0, 0)))
        and len(origin.shape) == 4
        and inputs[0].shape == (origin.shape[0], 1, *origin.shape[1:])
        and outputs[0].shape[1] == 1
        and all(value.constant is not None for value in inputs[1:])
    )


def _before_adding_axis(equation: JaxprEqn, x: jax.Array, *constants: jax.Array) -> jax.Array:
    params = equation.params
    if not constants:  # each parameter of a pool has an entry for each axis
        params = {name: (entries[0], *entries[2:]) for name, entries in params.items()}
    y = equation.primitive.bind(x, *(each.squeeze(1) if each.ndim else each for each in constants), **params)
    return jax.lax.expand_dims(y, [1])


def _split_into_slices(x: jax.Array, *, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    ends = [0, *itertools.accumulate(map(int, sizes))]
    return [jax.lax.slice_in_dim(x, *pair, axis=axis) for pair in itertools.pairwise(ends)]


def _evaluate(equation: JaxprEqn, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    shortcut = _IN_NUMPY.get(equation.primitive.name)
    if equation.primitive.name == "transpose" and isinstance(arrays[0], np.ndarray):
        return [arrays[0].transpose(equation.params["permutation"])]
    if shortcut and all(_value(v).dtype == np.float32 for v in (*equation.invars, *equation.outvars)):
        with np.errstate(all="ignore"):
            return [np.asarray(shortcut(*arrays, **equation.params), np.float32)]
    with jax.core.eval_context():
        return [on_host(array) for array in jax_internals.evaluate(equation, arrays)]


def on_host(array: Any) -> np.ndarray:
    """Returns a NumPy view, which costs no copy on a CPU and outlives a training step that donates the array."""
    is_key = hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return array if is_key else np.asarray(array)
