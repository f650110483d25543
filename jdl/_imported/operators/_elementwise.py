"""Arithmetic, comparisons and activations."""

import functools
import math
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jdl._imported.operators._operator import Array, require

# By ONNX's numbers. jdl computes every float type in float32.
_DTYPES = {2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 12: "uint32"}
_DTYPES |= dict.fromkeys((1, 10, 11, 16), "float32")

_UNARY = {"Neg": "negative", "Not": "logical_not", "IsNaN": "isnan"}
_UNARY |= {op: op.lower() for op in "Abs Atan Ceil Cos Exp Floor Log Reciprocal Round Sign Sin Sqrt Tan Tanh".split()}
_VARIADIC = {"Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Max": "maximum", "Min": "minimum"}
_VARIADIC |= {"And": "logical_and", "Or": "logical_or", "Equal": "equal", "Greater": "greater", "Less": "less"}
_VARIADIC |= {"GreaterOrEqual": "greater_equal", "LessOrEqual": "less_equal", "Xor": "logical_xor"}


def _unary(name: str) -> Callable[..., Array]:
    return lambda x, *, xp: getattr(xp, name)(x)


def _variadic(name: str) -> Callable[..., Array]:
    return lambda *xs, xp: functools.reduce(getattr(xp, name), xs)


def _divide(a: Array, b: Array, *, xp: ModuleType) -> Array:
    if jnp.issubdtype(a.dtype, jnp.floating):
        return xp.divide(a, b)
    return (a - xp.fmod(a, b)) // b  # integers round towards 0


def _clip(x: Array, min: Array = None, max: Array = None, *, xp: ModuleType) -> Array:
    x = x if min is None else xp.maximum(x, min)
    return x if max is None else xp.minimum(x, max)


def _cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up", xp: ModuleType) -> Array:
    require(to in _DTYPES, f"a cast to ONNX's type {to}")
    if _DTYPES[to] == "float32" and jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return x.astype(_DTYPES[to] if xp is np else jax.dtypes.canonicalize_dtype(_DTYPES[to]))


def _dropout(x: Array, ratio: Array = None, training_mode: Array = None, *, seed: int = 0) -> Array:
    require(not training_mode, "dropout in training mode")
    return x


def _is_infinite(x: Array, *, detect_negative: int = 1, detect_positive: int = 1, xp: ModuleType) -> Array:
    return xp.isinf(x) & xp.where(x < 0, bool(detect_negative), bool(detect_positive))


def _selu(x: Array, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Array:
    return gamma * jax.nn.elu(x, alpha)


ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **{op: _unary(name) for op, name in _UNARY.items()},
    **{op: _variadic(name) for op, name in _VARIADIC.items()},
    "Cast": _cast,
    "Clip": _clip,
    "Div": _divide,
    "Dropout": _dropout,
    "Elu": lambda x, *, alpha=1.0: jax.nn.elu(x, alpha),
    "Erf": lambda x: jax.lax.erf(x),
    "Gelu": lambda x, *, approximate="none": jax.nn.gelu(x, {"none": False, "tanh": True}[approximate]),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: jax.nn.hard_swish(x),
    "Identity": lambda x: x,
    "IsInf": _is_infinite,
    "LeakyRelu": lambda x, *, alpha=0.01: jnp.where(x > 0, x, alpha * x),
    "Mish": lambda x: jax.nn.mish(x),
    "Mod": lambda a, b, *, fmod=0, xp: xp.fmod(a, b) if fmod else xp.mod(a, b),
    "Pow": lambda a, b, *, xp: xp.power(a, _whole(b)).astype(a.dtype),
    "PRelu": lambda x, slope: jnp.where(x > 0, x, slope * x),
    "Relu": lambda x: jax.nn.relu(x),
    "Selu": _selu,
    "Sigmoid": lambda x: jax.nn.sigmoid(x),
    "Softplus": lambda x: jax.nn.softplus(x),
    "Swish": lambda x, *, alpha=1.0: x * jax.nn.sigmoid(alpha * x),
    "Where": lambda condition, a, b, *, xp: xp.where(condition, a, b),
}


def _whole(exponent: Array) -> Array:
    """A small whole exponent becomes a Python integer, for which JAX multiplies."""
    if (
        isinstance(exponent, np.ndarray)
        and not exponent.shape
        and 0 <= exponent <= 8
        and math.floor(exponent) == exponent
    ):
        return int(exponent)
    return exponent
