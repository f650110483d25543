"""Turns any model into a flat plan, with everything that depends only on weights computed."""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import JaxprEqn, Literal

from jdl._backend import fused_primitive, marks
from jdl._base.errors import JdlError
from jdl._graph.operations import Opaque
from jdl._graph.plan import Node, Plan, Value, constant
from jdl._modules.wrapping import as_module

_CALLS = frozenset(["jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"])
_IDENTITIES = frozenset(["name", "stop_gradient", "copy"])


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


# What batch norm does to its vectors. JAX would compile a program for each of these at each shape.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, **_: x + y,
    "mul": lambda x, y, **_: x * y,
    "div": lambda x, y, **_: x / y,
    "sqrt": lambda x, **_: np.sqrt(x),
    "rsqrt": lambda x, **_: 1 / np.sqrt(x),
    "convert_element_type": lambda x, **_: x,
    "reshape": lambda x, *, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "broadcast_in_dim": _broadcast,
}


class Snapshot:
    """A model's structure and weights as they are now, in eval mode."""

    def __init__(self, model: Callable[[jax.Array], Any]) -> None:
        module = nnx.clone(as_module(model))
        module.eval()
        self._graph, state = nnx.split(module)
        leaves, self._tree = jax.tree.flatten(state)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise JdlError("for_inference: call it outside jit and grad, as it needs the values of the weights")
        self._weights = [on_host(leaf) for leaf in leaves]

    def __call__(self, x: jax.Array) -> Any:
        return self._apply(list(map(jnp.asarray, self._weights)), x)

    def _apply(self, weights: list[jax.Array], x: jax.Array) -> Any:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, weights), copy=True)(x)

    def trace(self, x: jax.ShapeDtypeStruct) -> tuple[Plan, Any]:
        """Returns the plan for inputs like x, and the tree structure of the model's result."""
        traced, result = jax.make_jaxpr(self._apply, return_shape=True)(self._weights, x)
        image, nodes = Value(x.shape, x.dtype), list[Node]()
        outputs = flatten(traced, [*map(constant, self._weights), image], nodes)
        return _without_dead_nodes(Plan(image, tuple(nodes), tuple(outputs))), jax.tree.structure(result)


def flatten(traced: Any, arguments: Sequence[Value], nodes: list[Node]) -> list[Value]:
    jaxpr = getattr(traced, "jaxpr", traced)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values |= zip(jaxpr.constvars, (constant(on_host(c)) for c in getattr(traced, "consts", ())), strict=True)

    def read(atom: Any) -> Value:
        return (
            constant(np.asarray(atom.val, typing.cast(Any, atom.aval).dtype))
            if isinstance(atom, Literal)
            else values[atom]
        )

    for equation in jaxpr.eqns:
        results = _visit(equation, tuple(map(read, equation.invars)), nodes)
        values |= zip(equation.outvars, results, strict=True)
    return [read(atom) for atom in jaxpr.outvars]


def _visit(equation: JaxprEqn, inputs: tuple[Value, ...], nodes: list[Node]) -> Sequence[Value]:
    name, params = equation.primitive.name, equation.params
    if name in _IDENTITIES:
        return inputs
    if name in _CALLS and not str(params.get("name")).startswith(marks.PREFIX):
        return flatten(params.get("jaxpr") or params["call_jaxpr"], inputs, nodes)
    if name == "cond" and inputs[0].constant is not None:
        return flatten(params["branches"][int(inputs[0].constant)], inputs[1:], nodes)
    if equation.primitive is fused_primitive.fused_p:
        formula = jax.make_jaxpr(functools.partial(fused_primitive.by_formula, **params))
        return flatten(formula(*(jax.ShapeDtypeStruct(v.shape, v.dtype) for v in inputs)), inputs, nodes)
    if not equation.effects and all(value.constant is not None for value in inputs):
        return [constant(array) for array in _evaluate(equation, [value.constant for value in inputs])]
    outputs = tuple(Value(getattr(v.aval, "shape", ()), getattr(v.aval, "dtype", None)) for v in equation.outvars)
    nodes.append(Node(Opaque(equation), inputs, outputs))
    return outputs


def _evaluate(equation: JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    shortcut = _IN_NUMPY.get(equation.primitive.name)
    if shortcut and all(getattr(v.aval, "dtype", None) == np.float32 for v in (*equation.invars, *equation.outvars)):
        with np.errstate(all="ignore"):
            return [np.asarray(shortcut(*arrays, **equation.params), np.float32)]
    with jax.core.eval_context():
        return [on_host(array) for array in Opaque(equation)(*arrays)]


def on_host(array: Any) -> Any:
    """A NumPy view costs no copy on a CPU, and outlives a training step that donates the array."""
    is_key = hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return array if is_key else np.asarray(array)


def _without_dead_nodes(plan: Plan) -> Plan:
    needed, kept = set(plan.outputs), []
    for node in reversed(plan.nodes):
        if needed.intersection(node.outputs) or (isinstance(node.op, Opaque) and node.op.equation.effects):
            needed.update(node.inputs)
            kept.append(node)
    return plan.with_nodes(kept[::-1])
