"""The values that flow through a graph.

A file is made for a batch of its own, usually 1, and its constants rely on that. So jdl splits its batch into runs of
the file's size, and each value has the `shape` that it has in one run. A NumPy array is a constant, and a JAX array is
a weight. Both are the same in all runs.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Stack:
    """Any value, in the file's layout, with one more axis in front for the runs."""

    array: jax.Array

    @property
    def shape(self) -> Shape:
        return self.array.shape[1:]


@dataclasses.dataclass(frozen=True)
class Maps:
    """An NCHW value, held as NHWC with the runs joined."""

    array: jax.Array
    batch: int

    @property
    def shape(self) -> Shape:
        return self.batch, self.array.shape[3], *self.array.shape[1:3]


@dataclasses.dataclass(frozen=True)
class Planes:
    """Whole channels of an NHWC array, rearranged. This is how a channel shuffle stays channels last."""

    array: jax.Array
    channels: np.ndarray  # the channel at each position of the leading axes
    plane: Shape  # the last axes: (height, width), or their product

    @property
    def shape(self) -> Shape:
        return *self.channels.shape, *self.plane

    def taken(self) -> jax.Array:
        picks = self.channels.ravel()
        count = self.array.shape[3]
        step = int(picks[1] - picks[0]) if len(picks) > 1 else 1
        if step > 0 and (np.diff(picks) == step).all():
            return jax.lax.slice_in_dim(self.array, int(picks[0]), int(picks[-1]) + 1, step, 3)
        if step > 0 and count % step == 0 and np.array_equal(picks, np.arange(count).reshape(-1, step).T.ravel()):
            return self.array.reshape(*self.array.shape[:3], -1, step).swapaxes(3, 4).reshape(self.array.shape)
        return jnp.take(self.array, picks, 3, mode="clip")


Batched = Stack | Maps | Planes
Value = Any  # one of those, a constant, a weight, or None for an input that is left out


def stacked(value: Value, runs: int) -> jax.Array:
    """Returns [runs, *value.shape]."""
    if isinstance(value, Stack):
        return value.array
    if isinstance(value, Maps | Planes):
        array = value.taken() if isinstance(value, Planes) else value.array
        return array.transpose(0, 3, 1, 2).reshape(runs, *value.shape)
    return jnp.broadcast_to(value, (runs, *value.shape))


def joined(value: Value, runs: int) -> jax.Array:
    """Returns the value in the file's layout, with the runs joined along its first axis."""
    if isinstance(value, Maps):
        return value.array.transpose(0, 3, 1, 2)
    first, *others = value.shape or (1,)
    return stacked(value, runs).reshape(runs * first, *others)


def channels_last(value: Value, runs: int) -> jax.Array:
    return value.array if isinstance(value, Maps) else jnp.moveaxis(joined(value, runs), 1, -1)


def from_channels_last(array: jax.Array, runs: int) -> Batched:
    if array.ndim == 4:
        return Maps(array, len(array) // runs)
    array = jnp.moveaxis(array, -1, 1)
    return Stack(array.reshape(runs, len(array) // runs, *array.shape[1:]))
