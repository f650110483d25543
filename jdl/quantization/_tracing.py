"""Traces a module, and runs it again with other code in place of its convolutions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jdl._backend import conv_primitive, dispatch
from jdl._backend.activations import apply_activation
from jdl._backend.equations import interpret
from jdl._backend.jax_internals import called_by, evaluate, opened
from jdl._backend.overlaps import Array
from jdl._backend.rounding import widened_kernel
from jdl._graph.plan import NHWC, Order, permuted
from jdl_kernels.geometry import Geometry

_HIGHEST = jax.lax.Precision.HIGHEST


class TracedConvolution(NamedTuple):
    """A call of a 2D convolution whose kernel is one of the module's variables."""

    name: str  # the variable's path
    kernel_axes: Order  # the variable's axes that are H, W, I and O
    input_axes: Order  # those that are N, H, W and C
    output_axes: Order
    geometry: Geometry
    x: jax.Array
    kernel: jax.Array  # in the variable's layout
    linear: Callable[..., jax.Array]  # of x, the kernel, and perhaps a scale for each filter; it adds any bias
    exact: Callable[[jax.Array, jax.Array], jax.Array]  # the same at the highest precision


# Returns what stands for `convolution.linear(convolution.x, convolution.kernel)`.
Visit = Callable[[TracedConvolution], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """A variable with four axes that the trace has only transposed or cast so far."""

    name: str
    array: jax.Array
    dtype: np.dtype
    axes: Order = NHWC

    def converted(self, array: jax.Array) -> jax.Array:
        """Applies the same transposition and cast to an array."""
        array = array if self.axes == NHWC else jnp.transpose(array, self.axes)
        return (widened_kernel(array) if array.dtype == np.int8 else array).astype(self.dtype)


def name_of(path: Sequence[object]) -> str:
    return ".".join(map(str, path))


def kernels_of(module: nnx.Module) -> dict[str, nnx.Variable]:
    """Returns the variables that may be kernels, by their names."""
    return {name_of(path): each for path, each in nnx.to_flat_state(nnx.state(module)) if _may_be_kernel(each)}


def _may_be_kernel(variable: object) -> bool:
    return isinstance(variable, nnx.Variable) and getattr(variable.get_value(), "ndim", None) == 4


def along(vector: Array, axis: int) -> Array:
    """Lays a vector along one of four axes."""
    return vector.reshape([-1 if each == axis else 1 for each in range(4)])


class Trace:
    """The equations of `function(module, *inputs)`."""

    def __init__(self, function: Callable[..., Any], module: nnx.Module, inputs: Sequence[Any]) -> None:
        graph, self.state = nnx.split(module)

        def pure(state: nnx.State, inputs: Sequence[Any]) -> tuple[Any, nnx.State]:
            copy = nnx.merge(graph, state, copy=True)
            before = set(map(id, jax.tree.leaves(state)))
            result = function(copy, *inputs)
            return result, nnx.state(copy, lambda _, node: not before.issuperset(map(id, jax.tree.leaves(node))))

        with dispatch.plain_convolutions(True):
            self._traced, result = jax.make_jaxpr(pure, return_shape=True)(self.state, inputs)
        self._structure = jax.tree.structure(result)

    def run(self, state: nnx.State, inputs: Sequence[Any], visit: Visit, detach: bool = True) -> tuple[Any, nnx.State]:
        """Returns the result, and the variables that the call changed. Without `detach`, no gradient is stopped."""
        arguments = [
            _Kernel(name_of(path), leaf, leaf.dtype) if _may_be_kernel(variable) else leaf
            for path, variable in nnx.to_flat_state(state)
            for leaf in jax.tree.leaves(variable)
        ]

        def call(traced: ClosedJaxpr | Jaxpr, arguments: Sequence[Any]) -> list[Any]:
            jaxpr, constants = opened(traced)
            return interpret(
                jaxpr.eqns, constants | dict(zip(jaxpr.invars, arguments, strict=True)), jaxpr.outvars, step
            )

        def step(equation: JaxprEqn, values: Sequence[Any]) -> Sequence[Any]:
            name = equation.primitive.name
            if name == "stop_gradient" and not detach:
                return values
            if any(isinstance(value, _Kernel) for value in values):
                if name == "transpose":
                    axes = permuted(values[0].axes, equation.params["permutation"])
                    return [dataclasses.replace(values[0], axes=axes)]
                if name == "convert_element_type" and jnp.issubdtype(equation.params["new_dtype"], jnp.floating):
                    return [dataclasses.replace(values[0], dtype=equation.params["new_dtype"])]
                if (called := called_by(equation)) and not name.startswith("custom_"):
                    return call(called, values)
                if (y := _convolution(equation, values, visit)) is not None:
                    return [y]
            return evaluate(equation, list(map(_array, values)))

        results = call(self._traced, [*arguments, *jax.tree.leaves(inputs)])
        return jax.tree.unflatten(self._structure, map(_array, results))


def _array(value: Any) -> Any:
    return value.converted(value.array) if isinstance(value, _Kernel) else value


def _convolution(equation: JaxprEqn, values: Sequence[Any], visit: Visit) -> jax.Array | None:
    """Returns the equation's result by way of `visit`, or None if it is no convolution that integers can run."""
    if len(values) < 2 or not isinstance(kernel := values[1], _Kernel):
        return None
    x, _, *others = values
    params = equation.params
    if equation.primitive is conv_primitive.conv_p:
        call = params["call"]
        if call.role != conv_primitive.OUTPUT or call.packing:
            return None
        call, activation = call._replace(activation="linear"), call.activation
        usual, exact = {"call": call}, {"call": call._replace(precision=_HIGHEST)}
        layout, geometry = (kernel.axes, NHWC, NHWC), call.geometry
    elif equation.primitive.name == "conv_general_dilated":
        if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1 or np.min(params["padding"]) < 0:
            return None
        inputs, filters, outputs = params["dimension_numbers"]  # as N, C, H, W and as O, I, H, W
        kernel_axes = permuted(kernel.axes, permuted(filters, (2, 3, 1, 0)))
        layout = kernel_axes, permuted(inputs, (0, 2, 3, 1)), permuted(outputs, (0, 2, 3, 1))
        geometry = Geometry(*(params[key] for key in ("window_strides", "padding", "rhs_dilation")))
        geometry, activation = geometry._replace(groups=params["feature_group_count"]), "linear"
        usual, exact = params, params | {"precision": (_HIGHEST, _HIGHEST)}
    else:
        return None

    def linear(params: dict[str, Any], x: jax.Array, weights: jax.Array, scales: jax.Array | None = None) -> jax.Array:
        bare = equation.replace(params=params)
        if scales is None:
            return evaluate(bare, [x, kernel.converted(weights), *others[:1]])[0]
        [y] = evaluate(bare, [x, kernel.converted(weights)])
        axis = layout[2][3]
        return sum((along(bias, axis) for bias in others[:1]), y * along(scales, axis).astype(y.dtype))

    functions = functools.partial(linear, usual), functools.partial(linear, exact)
    y = visit(TracedConvolution(kernel.name, *layout, geometry, _array(x), kernel.array, *functions))
    return sum(others[1:], apply_activation(y, activation))
