"""Reductions, softmax, top-k and matrix products."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdl._imported.graph import check_size
from jdl._imported.operators._operator import Array, AxisOf, NeedsFileLayout, integers, standardized


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def operator(
        x: Array,
        axes: Array = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
        axis_of: AxisOf,
        xp: ModuleType,
    ) -> Array:
        given = [] if axes is None else integers("axes", axes)
        if not keepdims and any(axis_of(axis) != axis for axis in range(x.ndim)):
            raise NeedsFileLayout
        chosen = tuple(map(axis_of, given if given or noop_with_empty_axes else range(x.ndim)))
        return reduce(xp, x, axis=chosen, keepdims=bool(keepdims)).astype(x.dtype)

    return operator


def _softmax(x: Array, *, axis: int | None = None, opset: int, axis_of: AxisOf) -> Array:
    if opset >= 13:
        return jax.nn.softmax(x, axis_of(-1 if axis is None else axis))
    # The older operator flattens the axis together with all that follow it.
    return jax.nn.softmax(x, tuple(map(axis_of, range(x.ndim)[1 if axis is None else axis :])))


def _search(name: str) -> Callable[..., Array]:
    def operator(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, xp: ModuleType) -> Array:
        found = getattr(xp, name)(xp.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return operator


def _top_k(x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Array]:
    [count] = integers("k", k)
    x = jnp.moveaxis(x, axis, -1)
    # Negation does not reverse the order of unsigned integers, or of the lowest signed one.
    reverse = jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert
    values, indices = jax.lax.top_k(x if largest else reverse(x), count)
    return [jnp.moveaxis(each, -1, axis) for each in (values if largest else reverse(values), indices)]


def _cumulative_sum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0, xp: ModuleType) -> Array:
    [axis] = integers("axis", axis)
    sums = xp.flip(xp.cumsum(xp.flip(x, axis), axis, x.dtype), axis) if reverse else xp.cumsum(x, axis, x.dtype)
    return sums - x if exclusive else sums


def _einsum(*xs: Array, equation: str, xp: ModuleType) -> Array:
    product = functools.partial(jnp.einsum, equation.replace(" ", ""))
    if xp is np:
        check_size(jax.eval_shape(product, *xs).shape)
    return product(*xs)


def _matrix_product(a: Array, b: Array, *, xp: ModuleType) -> Array:
    if xp is np:
        check_size([math.prod(a.shape[:-1]), b.size // max(a.shape[-1], 1)])
    return xp.matmul(a, b)


def _gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    xp: ModuleType,
) -> Array:
    y = alpha * _matrix_product(a.mT if transA else a, b.mT if transB else b, xp=xp)
    return y if c is None else y + beta * xp.broadcast_to(c, y.shape)


def _layer_norm(
    x: Array, scale: Array, bias: Array = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    y = standardized(x, range(x.ndim)[axis:], epsilon)
    y = y * jnp.broadcast_to(scale, x.shape)
    return y if bias is None else y + jnp.broadcast_to(bias, x.shape)


ALONG_AXES: dict[str, Callable[..., Any]] = {
    "ReduceL2": _reduction(lambda xp, x, **options: xp.sqrt(xp.sum(x * x, **options))),
    "ReduceMax": _reduction(lambda xp, x, **options: xp.max(x, **options)),
    "ReduceMean": _reduction(lambda xp, x, **options: xp.mean(x, **options)),
    "ReduceMin": _reduction(lambda xp, x, **options: xp.min(x, **options)),
    "ReduceProd": _reduction(lambda xp, x, **options: xp.prod(x, **options)),
    "ReduceSum": _reduction(lambda xp, x, **options: xp.sum(x, **options)),
    "Softmax": _softmax,
}
IN_FILE_LAYOUT: dict[str, Callable[..., Any]] = {
    "ArgMax": _search("argmax"),
    "ArgMin": _search("argmin"),
    "CumSum": _cumulative_sum,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
    "MatMul": _matrix_product,
    "TopK": _top_k,
}
