"""Folded and packed weights, made once and shared by the plans of all input shapes."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jdl._graph.operations import Conv
from jdl._graph.plan import Value
from jdl_kernels import cpu


@dataclasses.dataclass(frozen=True, eq=False)
class _Derived(Value):
    source: Any = None


def derived(array: Any, source: Any) -> Value:
    """A constant that keeps alive what it was made from."""
    return _Derived(array.shape, array.dtype, array, source)


class WeightCache:
    """An entry lives as long as a plan uses it."""

    def __init__(self) -> None:
        self._entries: weakref.WeakValueDictionary[Hashable, Value] = weakref.WeakValueDictionary()

    def folded(self, conv: Conv, dtype: Any = None) -> list[Value]:
        """The kernel and the bias, for XLA and Pallas. They are rounded to `dtype` after folding."""
        dtype = np.dtype(conv.kernel.dtype if dtype is None else dtype)
        return [
            self._get(conv, ("kernel", dtype.name), lambda: conv.folded_kernel().astype(dtype, copy=False)),
            self._get(conv, ("bias", dtype.name), lambda: conv.bias.astype(dtype)),
        ]

    def packed(self, conv: Conv, layer: cpu.Layer) -> Value:
        """Both in one array, for the CPU kernels."""
        key = layer.packing, conv.geometry.groups
        return self._get(conv, key, lambda: cpu.pack(layer, conv.folded_kernel(), conv.bias))

    def _get(self, conv: Conv, form: Hashable, make: Callable[[], np.ndarray]) -> Value:
        key = id(conv.kernel), conv.scale.tobytes(), conv.bias.tobytes(), form
        if (value := self._entries.get(key)) is None:
            with jax.core.eval_context():
                array = jax.device_put(make())
            # Holding the kernel keeps its id from being reused.
            value = self._entries[key] = derived(array, conv.kernel)
        return value
