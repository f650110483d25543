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
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jdl._backend import conv_xla, dispatch, pallas, sharding
from jdl._backend.activations import FUNCTIONS
from jdl._backend.dtypes import is_above_default
from jdl._backend.jax_internals import operand_types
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
    shape: Shape = ()  # The gradient's shape, without the batch. With a stride, the operands do not determine it.
    implementation: str = "native"  # or "pallas", which alone takes a residual and the two options below
    interpreted: str | None = None  # the value of `pallas.interpreted`
    packing: families.Packing | None = None

    def layer(
        self, platform: str, x: jax.Array | jax.ShapeDtypeStruct | ShapedArray, kernel: Shape, residual: bool
    ) -> Convolution:
        """What the call asks of a Pallas kernel. `kernel` is the HWIO shape."""
        # XLA rounds no operands on a CPU, so there the interpreter rounds them only if a precision says so.
        exact = x.dtype == jnp.float32 and (
            is_above_default(self.precision) or (platform, self.precision) == ("cpu", None)
        )
        return Convolution(x.shape, kernel, x.dtype.name, self.geometry, self.activation, residual, exact)

    def kernel_shape(self, kernel: jax.Array | ShapedArray) -> Shape:
        return self.packing.layer.kernel if self.packing else kernel.shape


conv_p = Primitive("jdl_conv")


def convolve(call: Call, *operands: jax.Array) -> jax.Array:
    """Computes the output, on each device's share of the batch."""

    def bind(*shares: jax.Array) -> jax.Array:
        return conv_p.bind(*sharding.varying_alike(shares), call=call)

    return sharding.per_shard(bind, *operands, batched=_images(call, len(operands)))


def _images(call: Call, count: int) -> list[int]:
    """The indices of the operands that have the same batch as the result."""
    return [index for index in {OUTPUT: (0, 3), INPUT: (1,), KERNEL: ()}[call.role] if index < count]


def _with_xla(convolve: Callable[..., jax.Array], call: Call, *operands: jax.Array) -> jax.Array:
    product = functools.partial(convolve, geometry=call.geometry, precision=call.precision)
    if call.role == OUTPUT:
        x, kernel, *others = families.unpacked(call.packing, *operands)
        y = product(x, kernel)
        if others:
            y += others[0][None, None, None]
        return sum(others[1:], FUNCTIONS[call.activation](y))
    known, cotangent = operands
    shape = (len(cotangent), *call.shape) if call.role == INPUT else call.shape
    # If `like` did not vary, vjp would sum over the devices, and the transpose of `convolve` would do so again.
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


def _abstract(first: ShapedArray, second: ShapedArray, *others: ShapedArray, call: Call) -> ShapedArray:
    if call.role == OUTPUT:
        return first.update(shape=call.geometry.output_shape(first.shape, call.kernel_shape(second)), weak_type=False)
    shape = (second.shape[0], *call.shape) if call.role == INPUT else call.shape
    return second.update(shape=shape, weak_type=False)


def _lower(
    platform: str, context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, call: Call
) -> Sequence[mlir.ir.Value]:
    function = functools.partial(_with_xla, conv_xla.convolve_on_cpu if platform == "cpu" else conv_xla.convolve, call)
    if call.implementation == "native":
        if platform == "cpu" and (call.required or not dispatch.must_be_portable(context)):
            function = functools.partial(_with_kernels, call)
        elif call.required:
            raise JdlError("conv2d: implementation='native' cannot run: the CPU kernels run only on a CPU")
    elif call.role == OUTPUT:
        x, weights, *others = operand_types(context)
        layer = call.layer(platform, x, call.kernel_shape(weights), residual=len(others) == 2)
        if kernel := pallas.kernel_for("conv2d", layer, platform, context, call.required, call.interpreted):
            return pallas.lower(functools.partial(kernel, packing=call.packing), context, *operands)
    return mlir.lower_fun(function, multiple_results=False)(context, *operands)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, call: Call) -> tuple[jax.Array, jax.Array]:
    if call.packing:  # A predictor takes its derivatives from the model, and so never gets here.
        raise JdlError("conv2d: a convolution with packed weights cannot be differentiated")
    product = functools.partial(conv_p.bind, call=call._replace(activation="linear"))
    y = product(*primals[:3])  # The activation's derivative needs its input, so the kernel stops before it.
    # A zero tangent is left out, so that a gradient nobody asked for is not computed.
    terms = [product(*pair) for pair in ((tangents[0], primals[1]), (primals[0], tangents[1])) if not _any_zero(pair)]
    y_dot = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)
    y_dot = sum((bias[None, None, None] for bias in tangents[2:3] if not _any_zero([bias])), y_dot)
    if call.activation != "linear":
        y, y_dot = jax.jvp(FUNCTIONS[call.activation], (y,), (y_dot,))
    return sum(primals[3:], y), sum((residual for residual in tangents[3:] if not _any_zero([residual])), y_dot)


def _any_zero(values: Sequence[object]) -> bool:
    return any(isinstance(value, ad.Zero) for value in values)


def _transpose(cotangent: jax.Array | ad.Zero, *operands: Any, call: Call) -> list[jax.Array | None]:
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


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call) -> tuple[jax.Array, int]:
    return dispatch.batch(functools.partial(conv_p.bind, call=call), _images(call, len(operands)), operands, axes)


conv_p.def_impl(dispatch.eager_rule(conv_p, "call"))
conv_p.def_abstract_eval(_abstract)
dispatch.register_lowerings(conv_p, _lower)
ad.primitive_jvps[conv_p] = _jvp
ad.primitive_transposes[conv_p] = _transpose
batching.primitive_batchers[conv_p] = _batch
