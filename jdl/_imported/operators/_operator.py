"""What the operators share. Each is a function whose parameters have the names of ONNX's inputs and attributes.

An attribute that a later opset made an input therefore needs no second version. An operator may also ask for
`xp` (NumPy for constants, and else jax.numpy), `opset`, `output_count`, `axis_of`, which says where one of the file's
axes lies in the array that it was given, and `runs`, the number of runs that are joined along that array's first axis.
The convolutions take the attributes of `conv_options` as `**window`.
"""

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jdl._base.errors import JdlError

Array = Any  # of NumPy or of JAX
AxisOf = Callable[[int], int]


class Layout(enum.Enum):
    ELEMENTWISE = enum.auto()  # its inputs broadcast, so any layout will do
    AXES = enum.auto()  # it works in any layout through `axis_of`
    CHANNELS_LAST = enum.auto()  # its first input and its output are channels last
    SHAPE = enum.auto()  # it takes the shape of its input in place of the input
    OTHER = enum.auto()  # it needs the file's layout


class OnnxOperator(NamedTuple):
    function: Callable[..., Any]
    layout: Layout


class NeedsFileLayout(Exception):
    """An operator with the layout AXES cannot do this to channels-last maps."""


@functools.lru_cache(256)
def parameters_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def fixed(name: str, value: Any) -> np.ndarray:
    """An argument that decides a shape, which JAX must know before it runs."""
    if isinstance(value, jax.Array):
        raise JdlError(f"its {name} must be constant or follow from shapes, but it depends on the image")
    return np.asarray(value)


def integers(name: str, value: Any) -> list[int]:
    return [int(each) for each in fixed(name, value).ravel()]


def standardized(x: Array, axes: range, epsilon: float) -> Array:
    centred = x - x.mean(tuple(axes), keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(tuple(axes), keepdims=True) + epsilon)


def require(condition: object, what: str) -> None:
    if not condition:
        raise JdlError(f"jdl does not support {what}")
