"""Checks of a caller's arguments. They are plain `if`s, so `chex.disable_asserts()` leaves them on."""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jdl._base.errors import JdlError, ShapeError, suggestion

MAX_VALUES = 2**31 - 1  # in one layer's output for one image, or in a model's weights
_MAX_PIXELS = 2**26
_MAX_SIDE = 2**16


def array(op: str, name: str, value: Any, axes: str | None = None) -> jax.Array:
    """Returns `value` as an array with one axis for each letter of `axes`."""
    if not hasattr(value, "shape") and not isinstance(value, numbers.Number | list | tuple):
        raise ShapeError(f"{op}: {name} must be an array, not {type(value).__name__}")
    value = jnp.asarray(value)
    if axes is not None and value.ndim != len(axes):
        raise ShapeError(f"{op}: {name} must have the {len(axes)} axes {axes}, but its shape is {value.shape}")
    return value


def floats(op: str, name: str, value: Any, axes: str | None = None) -> jax.Array:
    value = array(op, name, value, axes)
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise ShapeError(f"{op}: {name} must be floating-point, but its dtype is {value.dtype}")
    return value


def per_channel(op: str, name: str, value: Any, channels: int) -> jax.Array:
    value = array(op, name, value)
    if value.shape != (channels,):
        raise ShapeError(f"{op}: {name} must have shape ({channels},), one per channel, not {value.shape}")
    return value


def positive(op: str, name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise JdlError(f"{op}: {name} must be an integer of at least 1, not {value!r}")
    return int(value)


def per_axis(op: str, name: str, value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """Returns a positive integer for each spatial axis; a single one stands for all."""
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(values) != rank:
        raise JdlError(f"{op}: {name} must be one integer or {rank}, not {value!r}")
    return tuple(positive(op, name, item) for item in values)


def choice(op: str, name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise JdlError(f"{op}: unknown {name} {value!r}; {suggestion(str(value), choices)}")


def with_channels(op: str, x: jax.Array) -> jax.Array:
    x = floats(op, "x", x)
    if x.ndim == 0:
        raise ShapeError(f"{op}: x must have a channel axis, but it is a scalar")
    return x


def boxes(op: str, name: str, value: Any) -> jax.Array:
    """Returns boxes [..., 4] in at least float32: an area in pixels overflows float16."""
    value = array(op, name, value)
    if value.shape[-1:] != (4,):
        raise ShapeError(f"{op}: {name} must have shape [..., 4], not {value.shape}")
    return value if value.dtype == jnp.float64 else value.astype(jnp.float32)


def channel_counts(op: str, value: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(value, Sequence) or not value:
        raise ShapeError(f"{op}: in_features must list the channels of each map, not {value!r}")
    return per_axis(op, "in_features", value, len(value))


def class_names(op: str, names: Iterable[str] | Mapping[int, str]) -> tuple[str, ...]:
    """Takes a list, or a mapping from the classes' numbers, as Ultralytics' models have."""
    if isinstance(names, Mapping):
        if set(names) != set(range(len(names))):
            raise JdlError(f"{op}: the keys of names must be the integers from 0 to {len(names) - 1}")
        names = [names[index] for index in range(len(names))]
    return tuple(map(str, names))


def maps(op: str, value: Sequence[jax.Array], count: int) -> list[jax.Array]:
    if not isinstance(value, Sequence) or len(value) != count:
        raise ShapeError(f"{op}: needs a list of {count} feature maps")
    return [array(op, f"map {index}", each, "NHWC") for index, each in enumerate(value)]


def image_shape(what: str, shape: Sequence[int]) -> None:
    """Checks a (height, width, channels) against jdl's limits."""
    size = "x".join(map(str, shape))
    if not 0 < math.prod(shape) <= MAX_VALUES:
        raise JdlError(f"{what} of {size} is empty or holds over {MAX_VALUES:,} values")
    if max(shape[:2]) > _MAX_SIDE or shape[0] * shape[1] > _MAX_PIXELS:
        raise JdlError(f"{what} of {size} is over the limit of {_MAX_SIDE:,} a side and {_MAX_PIXELS:,} pixels")


def model(op: str, value: object) -> None:
    if not callable(value) or isinstance(value, type):
        raise JdlError(f"{op}: model must be a module or a function, not a {type(value).__name__}")
