"""The convolution as a JAX primitive, so that its kernels work under every transform.

A convolution ties together three arrays: the input, the kernel and the output's cotangent. Given any two it
yields the third, so one primitive with a `role` is closed under differentiation, to any order. The CPU
kernels lower all three roles. Pallas lowers the output, and leaves the two gradients to XLA.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jdl._backend import conv_xla, dispatch, pallas, sharding
from jdl._backend.activations import FUNCTIONS
from jdl._backend.dtypes import is_above_default
from jdl._base.errors import JdlError
from jdl_kernels import cpu, families
from jdl_kernels.geometry import Geometry, Shape
from jdl_kernels.layers import Convolution

INPUT, KERNEL, OUTPUT = range(3)


class Call(NamedTuple):
    """The operands are the two arrays that are not the `role`, in the order above, then any bias and residual."""

    geometry: Geometry
    activation: str
    precision: lax.PrecisionLike
    required: bool  # the caller named the implementation, so XLA may not stand in
    role: int = OUTPUT
    shape: Shape = ()  # of a gradient, without the batch: a stride leaves it ambiguous
    implementation: str = "native"  # or "pallas", which alone takes a residual and the two options below
    interpreted: str | None = None  # as in `pallas.interpreted`
    packing: families.Packing | None = None

    def layer(self, x: jax.Array, kernel: jax.Array, *others: jax.Array) -> Convolution:
        shape = self.packing.kernel if self.packing else kernel.shape
        exact = x.dtype == jnp.float32 and is_above_default(self.precision)
        return Convolution(x.shape, shape, x.dtype.name, self.geometry, self.activation, len(others) > 1, exact)


conv_p = Primitive("jdl_conv")


def convolve(call: Call, *operands: jax.Array) -> jax.Array:
    """Computes the output, on each device's share of the batch."""

    def bind(*shares: jax.Array) -> jax.Array:
        return conv_p.bind(*sharding.varying_alike(shares), call=call)

    return sharding.per_shard(bind, *operands, batched=_images(call, len(operands)))


def _images(call: Call, count: int) -> list[int]:
    """Which of that many operands have the same batch as the result."""
    return [index for index in {OUTPUT: (0, 3), INPUT: (1,), KERNEL: ()}[call.role] if index < count]


def _with_xla(convolve: Callable[..., jax.Array], call: Call, *operands: jax.Array) -> jax.Array:
    product = functools.partial(convolve, geometry=call.geometry, precision=call.precision)
    if call.role == OUTPUT:
        x, kernel, *rest = families.unpacked(call.layer(*operands), call.packing, *operands) if call.packing else operands
        y = product(x, kernel)
        return sum(rest[1:], FUNCTIONS[call.activation](y + rest[0][None, None, None] if rest else y))
    known, cotangent = operands
    shape = (len(cotangent), *call.shape) if call.role == INPUT else call.shape
    # Were `like` not varying, vjp would sum over the devices, and the transpose of `convolve` do so again.
    like, _ = sharding.varying_alike([jnp.zeros(shape, known.dtype), cotangent])
    linear = (lambda x: product(x, known)) if call.role == INPUT else functools.partial(product, known)
    return jax.vjp(linear, like)[1](cotangent)[0]


def _with_kernels(call: Call, *operands: jax.Array) -> jax.Array:
    geometry = call.geometry
    direct = call.precision is not None and is_above_default(call.precision)
    if call.role == OUTPUT:
        return cpu.conv2d(*operands, geometry=geometry, activation=call.activation, direct=direct)
    if call.role == INPUT:
        return cpu.input_gradient(*operands, shape=(len(operands[1]), *call.shape), geometry=geometry, direct=direct)
    return cpu.kernel_gradient(*operands, shape=call.shape, geometry=geometry, direct=direct)


def _abstract(first: Any, second: Any, *others: Any, call: Call) -> Any:
    if call.role == OUTPUT:
        return first.update(shape=call.layer(first, second).output, weak_type=False)
    shape = (second.shape[0], *call.shape) if call.role == INPUT else call.shape
    return second.update(shape=shape, weak_type=False)


def _lower(platform: str, context: Any, *operands: Any, call: Call) -> Any:
    function = functools.partial(_with_xla, conv_xla.convolve_on_cpu if platform == "cpu" else conv_xla.convolve, call)
    if call.implementation == "native":
        if platform == "cpu" and (call.required or not dispatch.must_be_portable(context)):
            function = functools.partial(_with_kernels, call)
        elif call.required:
            raise JdlError("conv2d: implementation='native' cannot run: the CPU kernels run only on a CPU")
    elif call.role == OUTPUT:
        layer = call.layer(*context.avals_in)
        if kernel := pallas.kernel_for("conv2d", layer, platform, context, call.required, call.interpreted):
            return pallas.lower(functools.partial(kernel, packing=call.packing), context, *operands)
    return mlir.lower_fun(function, multiple_results=False)(context, *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    if call.packing:  # a predictor takes its derivatives from the model
        raise JdlError("conv2d: a convolution with packed weights cannot be differentiated")
    product = functools.partial(conv_p.bind, call=call._replace(activation="linear"))
    y = product(*primals[:3])  # the activation's derivative needs its input, so the kernel stops before it
    # A zero tangent is left out, so that a gradient nobody asked for is not computed.
    terms = [product(*pair) for pair in ((tangents[0], primals[1]), (primals[0], tangents[1])) if not _any_zero(pair)]
    y_dot = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)
    y_dot = sum((bias[None, None, None] for bias in tangents[2:3] if not _any_zero([bias])), y_dot)
    if call.activation != "linear":
        y, y_dot = jax.jvp(FUNCTIONS[call.activation], (y,), (y_dot,))
    return sum(primals[3:], y), sum((residual for residual in tangents[3:] if not _any_zero([residual])), y_dot)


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
    return dispatch.batch(functools.partial(conv_p.bind, call=call), _images(call, len(operands)), operands, axes)


conv_p.def_impl(dispatch.eager_rule(conv_p, "call"))
conv_p.def_abstract_eval(_abstract)
dispatch.register_lowerings(conv_p, _lower)
ad.primitive_jvps[conv_p] = _jvp
ad.primitive_transposes[conv_p] = _transpose
batching.primitive_batchers[conv_p] = _batch
