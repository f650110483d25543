"""The CPU convolution as a JAX primitive, so that it works under every transform.

A convolution ties together three arrays: the input, the kernel and the output's cotangent. Given any two it
yields the third, so one primitive with a `role` is closed under differentiation, to any order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jdl._backend import conv_xla, dispatch, sharding
from jdl._backend.activations import FUNCTIONS
from jdl._backend.dtypes import is_above_default
from jdl._base.errors import JdlError
from jdl_kernels import cpu
from jdl_kernels.geometry import Geometry, Shape

INPUT, KERNEL, OUTPUT = range(3)


class Call(NamedTuple):
    """The operands are the two arrays that are not the `role`, in the order above, then any bias."""

    geometry: Geometry
    activation: str
    precision: lax.PrecisionLike
    required: bool  # the caller named the implementation, so XLA may not stand in
    role: int = OUTPUT
    shape: Shape = ()  # of a gradient, without the batch: a stride leaves it ambiguous


conv_p = Primitive("jdl_conv")


def convolve(call: Call, *operands: jax.Array) -> jax.Array:
    return conv_p.bind(*sharding.varying_alike(operands), call=call)


def _with_xla(convolve: Callable[..., jax.Array], call: Call, *operands: jax.Array) -> jax.Array:
    product = functools.partial(convolve, geometry=call.geometry, precision=call.precision)
    if call.role == OUTPUT:
        return _epilogue(product(*operands[:2]), operands[2:], call.activation)
    known, cotangent = operands
    shape = (len(cotangent), *call.shape) if call.role == INPUT else call.shape
    # Were `like` not varying, vjp would sum over the devices, and the transpose of `convolve` do so again.
    like, _ = sharding.varying_alike([jnp.zeros(shape, known.dtype), cotangent])
    linear = (lambda x: product(x, known)) if call.role == INPUT else functools.partial(product, known)
    return jax.vjp(linear, like)[1](cotangent)[0]


def _epilogue(y: jax.Array, bias: Sequence[jax.Array], activation: str) -> jax.Array:
    return FUNCTIONS[activation](y + bias[0][None, None, None] if bias else y)


def _with_kernels(call: Call, *operands: jax.Array) -> jax.Array:
    geometry, direct = call.geometry, call.precision is not None and is_above_default(call.precision)
    if call.role == OUTPUT:
        return cpu.conv2d(*operands, geometry=geometry, activation=call.activation, direct=direct)
    if call.role == INPUT:
        return cpu.input_gradient(*operands, shape=(len(operands[1]), *call.shape), geometry=geometry, direct=direct)
    return cpu.kernel_gradient(*operands, shape=call.shape, geometry=geometry, direct=direct)


def _abstract(first: Any, second: Any, *bias: Any, call: Call) -> Any:
    if call.role == OUTPUT:
        return first.update(shape=call.geometry.output_shape(first.shape, second.shape), weak_type=False)
    shape = (second.shape[0], *call.shape) if call.role == INPUT else call.shape
    return second.update(shape=shape, weak_type=False)


def _lower_anywhere(context: Any, *operands: Any, call: Call) -> Any:
    if call.required:
        raise JdlError("conv2d: implementation='native' cannot run: the CPU kernels run only on a CPU")
    function = functools.partial(_with_xla, conv_xla.convolve, call)
    return mlir.lower_fun(function, multiple_results=False)(context, *operands)


def _lower_on_cpu(context: Any, *operands: Any, call: Call) -> Any:
    if not call.required and dispatch.must_be_portable(context):
        function = functools.partial(_with_xla, conv_xla.convolve_on_cpu, call)
    else:
        function = functools.partial(_with_kernels, call)
    return mlir.lower_fun(function, multiple_results=False)(context, *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    product = functools.partial(conv_p.bind, call=call._replace(activation="linear"))
    (first, second, *bias), (first_dot, second_dot, *bias_dot) = primals, tangents
    y = product(first, second, *bias)
    # A zero tangent is left out, so that a gradient nobody asked for is not computed.
    terms = [product(*pair) for pair in ((first_dot, second), (first, second_dot)) if not _any_zero(pair)]
    if bias_dot and not _any_zero(bias_dot):
        terms.append(bias_dot[0][None, None, None] if terms else jnp.zeros_like(y) + bias_dot[0][None, None, None])
    y_dot = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)
    return (y, y_dot) if call.activation == "linear" else jax.jvp(FUNCTIONS[call.activation], (y,), (y_dot,))


def _any_zero(values: Sequence[Any]) -> bool:
    return any(isinstance(value, ad.Zero) for value in values)


def _transpose(cotangent: Any, *operands: Any, call: Call) -> list[Any]:
    if len(operands) > 2 or call.activation != "linear":
        raise JdlError("conv2d: only a convolution with no bias and no activation can be transposed")
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    arrays = list(operands)
    arrays.insert(call.role, cotangent)
    role = next(index for index, array in enumerate(arrays) if ad.is_undefined_primal(array))
    shape = arrays.pop(role).aval.shape
    shape = {INPUT: shape[1:], KERNEL: shape, OUTPUT: ()}[role]
    result = conv_p.bind(*arrays, call=call._replace(role=role, shape=shape))
    return [result if ad.is_undefined_primal(operand) else None for operand in operands]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[jax.Array, int]:
    mapped = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

    def bind(replaced: dict[int, jax.Array]) -> jax.Array:
        return conv_p.bind(*(replaced.get(i, operand) for i, operand in enumerate(operands)), call=call)

    images = 0 if call.role == OUTPUT else 1
    if call.role == KERNEL or list(mapped) != [images] or not mapped[images].size:
        return lax.map(bind, mapped), 0
    x = mapped[images]
    y = bind({images: x.reshape(-1, *x.shape[2:])})
    return y.reshape(*x.shape[:2], *y.shape[1:]), 0


conv_p.def_impl(dispatch.eager_rule(conv_p, "call"))
conv_p.def_abstract_eval(_abstract)
mlir.register_lowering(conv_p, _lower_anywhere)
mlir.register_lowering(conv_p, _lower_on_cpu, platform="cpu")
ad.primitive_jvps[conv_p] = _jvp
ad.primitive_transposes[conv_p] = _transpose
batching.primitive_batchers[conv_p] = _batch
