"""Folded and packed weights, made once and shared by the plans of all input shapes."""

import hashlib
import weakref
from collections.abc import Callable, Hashable

import jax
import numpy as np

from jdl._graph.plan import Value


class WeightCache:
    """An entry lives as long as a plan uses it."""

    def __init__(self) -> None:
        self._entries: weakref.WeakValueDictionary[Hashable, Value] = weakref.WeakValueDictionary()

    def get(self, source: np.ndarray, recipe: Hashable, make: Callable[[], np.ndarray | jax.Array]) -> Value:
        """Returns the result of `make`, which must depend only on `source` and `recipe`."""
        # Each trace transposes an OIHW kernel again, but to a view of the same memory. The entry keeps that alive.
        # An int8 kernel may be made anew, so it is known by its values.
        identity = hashlib.sha256(source.tobytes()).digest() if source.dtype == np.int8 else source.ctypes.data
        key = identity, source.shape, source.strides, source.dtype, recipe
        if (value := self._entries.get(key)) is None:
            with jax.core.eval_context():
                array = jax.device_put(make())
            value = self._entries[key] = Value(array.shape, array.dtype, array, source)
        return value
