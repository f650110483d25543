"""The Pallas kernels as a JAX primitive, which picks the GPU's or the TPU's once the platform is known.

The kernels compute values. Tangents come from XLA, which can differentiate and transpose them to any order.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jdl._backend import conv_xla, dispatch, reorg_xla, sharding, wins
from jdl._backend.activations import FUNCTIONS
from jdl._backend.dtypes import is_above_default
from jdl._base.errors import JdlError
from jdl_kernels.layers import Convolution, Layer, Reorg

# Whose kernels a CPU interprets, "gpu" or "tpu". Only tests change it.
interpreted = jax.make_user_context("gpu")


class Call(NamedTuple):
    layer: Layer
    required: bool  # the caller named the implementation, so XLA may not stand in
    precision: lax.PrecisionLike = None
    interpreted: str = "gpu"


pallas_p = Primitive("jdl_pallas")


def kernels(platform: str) -> Any:
    """`jdl_kernels.gpu` or `jdl_kernels.tpu`, imported late since Pallas is slow to import."""
    return importlib.import_module(f"jdl_kernels.{interpreted.value if platform == 'cpu' else platform}")


def is_exact(dtype: Any, precision: Any) -> bool:
    """Whether more is asked of the products than the matrix units give by default."""
    return dtype == jnp.float32 and is_above_default(precision)


def is_chosen(op: str, implementation: str | None, layer: Layer, *arrays: jax.Array) -> bool:
    """True if Pallas is named, or if nothing is and it has won at this layer. A named one that cannot run raises."""
    if implementation is None:
        return not sharding.is_on_a_mesh(*arrays) and wins.tiles_of(layer) is not None
    if implementation == "pallas":
        share = layer._replace(x=(1, *layer.x[1:])) if sharding.is_on_a_mesh(*arrays) else layer
        _require(op, kernels(dispatch.default_platform()).supports(share))
    return implementation == "pallas"


def run(layer: Layer, *operands: jax.Array, required: bool, precision: lax.PrecisionLike = None) -> jax.Array:
    """Computes a layer from arrays shaped as `layer.operands`, on each device's share of the batch."""
    call = Call(layer, required, precision, interpreted.value)
    return sharding.per_shard(
        lambda *shares: _bind(call, *sharding.varying_alike(shares)), *operands, batched=_batched(len(operands))
    )


def _batched(count: int) -> list[int]:
    """Which of that many operands hold images: x and any residual."""
    return [index for index in (0, 3) if index < count]


def _require(op: str, obstacle: str | None) -> None:
    if obstacle:
        raise JdlError(f"{op}: implementation='pallas' cannot run: {obstacle}")


def _bind(call: Call, *operands: jax.Array) -> jax.Array:
    # Sharding and vmap change the batch.
    return pallas_p.bind(*operands, call=call._replace(layer=call.layer._replace(x=operands[0].shape)))


def with_xla(call: Call, x: jax.Array, *others: jax.Array) -> jax.Array:
    layer = call.layer
    if isinstance(layer, Reorg):
        return reorg_xla.reorg(x, layer.stride, layer.layout, layer.inverse)
    kernel, bias, *residual = others
    z = conv_xla.convolve(x, kernel, layer.geometry, call.precision) + bias[None, None, None]
    return sum(residual, FUNCTIONS[layer.activation](z))


def _lower(platform: str | None, context: Any, *operands: Any, call: Call) -> Any:
    layer = call.layer
    tiles = wins.tiles_of(layer) if platform == dispatch.default_platform() else None
    function: Callable[..., jax.Array]
    if not call.required and (tiles is None or dispatch.must_be_portable(context)):
        function = functools.partial(with_xla, call)
    else:
        op = "reorg" if isinstance(layer, Reorg) else "conv2d"
        _require(op, None if platform else "the kernels are for NVIDIA GPUs and TPUs")
        backend = kernels(call.interpreted if platform == "cpu" else str(platform))
        _require(op, backend.supports(layer))
        function = functools.partial(backend.run, layer, tiles=tiles, interpret=platform == "cpu")
        # A kernel sees one device's share. Types that vary over a mesh would only trip the interpreter.
        context = context.replace(avals_in=[jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in])
    with jax.numpy_dtype_promotion("standard"):
        return mlir.lower_fun(function, multiple_results=False)(context, *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    layer = call.layer
    if not isinstance(layer, Convolution):
        return _bind(call, *primals), with_xla(call, *tangents)
    # The activation's derivative needs its input, so the kernel stops before it.
    linear = call._replace(layer=layer._replace(activation="linear", residual=False))
    (x, kernel, _, *residual), z = primals, _bind(linear, *primals[:3])
    x_dot, kernel_dot, bias_dot, *residual_dot = (None if isinstance(each, ad.Zero) else each for each in tangents)
    xla = conv_xla.convolve_on_cpu if dispatch.default_platform() == "cpu" else conv_xla.convolve
    terms = [
        xla(first, second, layer.geometry, call.precision)
        for first, second in ((x_dot, kernel), (x, kernel_dot))
        if first is not None and second is not None
    ]
    terms += [] if bias_dot is None else [jnp.broadcast_to(bias_dot, z.shape)]
    y, y_dot = jax.jvp(FUNCTIONS[layer.activation], (z,), (sum(terms[1:], terms[0]) if terms else jnp.zeros_like(z),))
    return sum(residual, y), sum((each for each in residual_dot if each is not None), y_dot)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[jax.Array, int]:
    mapped = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

    def with_replaced(arrays: dict[int, jax.Array]) -> jax.Array:
        return _bind(call, *(dict(enumerate(operands)) | arrays).values())

    if list(mapped) != _batched(len(operands)) or not mapped[0].size:
        return lax.map(with_replaced, mapped), 0
    y = with_replaced({i: lax.collapse(images, 0, 2) for i, images in mapped.items()})
    return y.reshape(-1, *call.layer.output), 0


pallas_p.def_impl(dispatch.eager_rule(pallas_p, "call"))
pallas_p.def_abstract_eval(lambda x, *others, call: x.update(shape=call.layer.output, weak_type=False))
mlir.register_lowering(pallas_p, functools.partial(_lower, None))
for _target, _platform in {"cpu": "cpu", "cuda": "gpu", "tpu": "tpu"}.items():
    mlir.register_lowering(pallas_p, functools.partial(_lower, _platform), platform=_target)
ad.primitive_jvps[pallas_p] = _jvp
batching.primitive_batchers[pallas_p] = _batch
