"""The layers that the accelerator scripts add to the detectors' own, and the ways of computing a layer."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jdl import ops
from jdl._backend import conv_xla, reorg_xla
from jdl._backend.activations import FUNCTIONS
from jdl._backend.convolution import convolve
from jdl_kernels import arithmetic, families
from jdl_kernels.families import Choice
from jdl_kernels.geometry import Geometry
from jdl_kernels.layers import Convolution, PallasLayer, Reorg, Target

_SAME = Geometry((1, 1), ((1, 1), (1, 1)), (1, 1))
_SKEWED = Geometry((2, 3), ((0, 1), (2, 0)), (2, 1))


def unusual_layers() -> Iterator[PallasLayer]:
    """Layers with the options that the kernels offer and the detectors do not use."""
    for dtype in ("bfloat16", "float32"):
        dense = Convolution((2, 27, 45, 64), (3, 3, 64, 96), dtype, _SAME, residual=True)
        yield from (dense._replace(activation=name) for name in arithmetic.ACTIVATIONS)
        yield dense._replace(kernel=(3, 3, 16, 96), geometry=_SAME._replace(groups=4))
        yield dense._replace(kernel=(3, 3, 1, 128), geometry=_SAME._replace(groups=64))
        yield dense._replace(x=(2, 27, 45, 255), kernel=(2, 3, 255, 3), geometry=_SKEWED)
        for layout in ("reorg", "reorg3d"):
            forward = Reorg((2, 26, 38, 64), dtype, 2, layout)
            yield from (forward, forward._replace(x=forward.output, inverse=True))
    yield from (dense._replace(x=(batch, *dense.x[1:]), exact=True) for batch in (2, 32))
    yield dense._replace(dtype="float16")
    # Mosaic GPU treats an axis of size 1 in another way than its interpreter does.
    yield from (dense._replace(x=shape) for shape in [(2, 1, 45, 64), (2, 27, 1, 64)])
    yield from (forward._replace(dtype=integers) for integers in ("int32", "int8", "uint8"))


def padded_layers() -> Iterator[PallasLayer]:
    """Layers whose copies start above the image or to its left, unless XLA has padded it."""
    dense = Convolution((2, 19, 29, 64), (3, 3, 64, 64), "bfloat16", _SAME)
    yield dense
    yield dense._replace(dtype="float32")
    yield dense._replace(x=(2, 1, 29, 64))
    yield dense._replace(x=(2, 19, 29, 3), kernel=(3, 3, 3, 32), geometry=_SAME._replace(strides=(2, 2)))
    yield dense._replace(kernel=(5, 5, 1, 64), geometry=Geometry((1, 1), ((2, 2), (2, 2)), (1, 1), 64))
    yield dense._replace(kernel=(2, 3, 64, 64), geometry=_SKEWED)


def families_for(layer: PallasLayer, target: Target) -> list[str]:
    return [name for name in families.candidates(target) if families.why_unsupported(name, layer, target) is None]


def work_of(layer: PallasLayer) -> tuple[int, int]:
    """Its floating-point operations, and the bytes that it cannot avoid moving."""
    flops = 2 * math.prod(layer.output[:3]) * math.prod(layer.kernel) if isinstance(layer, Convolution) else 0
    return flops, sum(map(math.prod, [*layer.operands, layer.output])) * jnp.dtype(layer.dtype).itemsize


def operands_of(layer: PallasLayer, family: str | None = None) -> list[jax.ShapeDtypeStruct]:
    """The shapes and dtypes of the operands; with a family, those that `packed` returns."""
    operands = [jax.ShapeDtypeStruct(shape, layer.dtype) for shape in layer.operands]
    return operands if family is None else jax.eval_shape(functools.partial(packed, layer, family), operands)


def packed(layer: PallasLayer, family: str, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The operands with their weights rearranged, as a predictor does at load."""
    if isinstance(layer, Reorg):
        return list(operands)
    x, kernel, bias, *residual = operands
    return [x, *jax.jit(families.load(family).pack, static_argnums=0)(layer, kernel, bias), *residual]


def with_kernel(layer: PallasLayer, target: Target, choice: Choice, *operands: jax.Array) -> jax.Array:
    """Computes the layer with one particular kernel, from packed operands."""
    return families.load(choice.family).run(layer, target, *operands, tiles=choice.tiles)


def with_op(layer: PallasLayer, x: jax.Array, *others: jax.Array) -> jax.Array:
    """Computes the layer as a caller of `jdl.ops` would, with implementation="pallas"."""
    if isinstance(layer, Reorg):
        return ops.reorg(x, layer.stride, layout=layer.layout, inverse=layer.inverse, implementation="pallas")
    kernel, bias, *residual = others
    precision = "highest" if layer.exact else "default"
    return convolve("conv2d", "HW", x, kernel, bias, *layer.geometry, layer.activation, precision, "pallas", *residual)


def with_xla(layer: PallasLayer, x: jax.Array, *others: jax.Array) -> jax.Array:
    if isinstance(layer, Reorg):
        return reorg_xla.reorg(x, layer.stride, layer.layout, layer.inverse)
    kernel, bias, *residual = others
    z = conv_xla.convolve(x, kernel, layer.geometry, "highest" if layer.exact else None)
    return sum(residual, FUNCTIONS[layer.activation](z + bias[None, None, None]))


def reference(layer: PallasLayer, x: jax.Array, *others: jax.Array) -> jax.Array:
    """The layer in full float32, as a product for each tap, so that it depends on neither cuDNN nor the kernels."""
    if isinstance(layer, Reorg):
        return with_xla(layer, x)
    x, kernel, bias, *residual = (array.astype(jnp.float32) for array in (x, *others))
    geometry = layer.geometry

    def product(pixels: jax.Array, tap: jax.Array) -> jax.Array:
        groups = zip(jnp.split(pixels, geometry.groups, 3), jnp.split(tap, geometry.groups, 1), strict=True)
        return jnp.concatenate([jnp.tensordot(*pair, 1, precision="highest") for pair in groups], 3)

    if layer.depthwise:
        z = conv_xla.convolve_on_cpu(x, kernel, geometry, "highest")
    else:
        shifts = conv_xla.shifted_pixels(x, layer.kernel[:2], geometry)
        z = functools.reduce(jnp.add, map(product, shifts, kernel.reshape(-1, *layer.kernel[2:])))
    return sum(residual, FUNCTIONS[layer.activation](z + bias[None, None, None]))


def repeated(function: Callable[..., jax.Array], copies: int) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """A small layer takes less time than a call from Python, so one program runs it several times over."""
    once = jax.jit(function)

    def program(*operands: jax.Array) -> tuple[jax.Array, jax.Array]:
        corners = []
        for _ in range(copies):
            # Without the barrier XLA would merge the copies, and without the corners it would drop them.
            operands, y = lax.optimization_barrier((operands, once(*operands)))
            corners.append(y[0, 0, 0, 0])
        return y, jnp.stack(corners)

    return program
