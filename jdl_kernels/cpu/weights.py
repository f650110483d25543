"""Packs a convolution's weights ahead of time, in the order in which its kernel reads them."""

import math
from collections.abc import Sequence

import numpy as np

from jdl_kernels.cpu.library import library
from jdl_kernels.cpu.steps import CACHE_LINE, Place, StepSpec, View


def pack(layer: StepSpec, kernel: np.ndarray, bias: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
    """Returns one flat array: the packed HWIO kernel, then the bias. It suits only the loaded build.

    `scales` multiply the filters. A layer that takes integers needs them, and an int8 kernel.
    """
    shape = kernel.shape
    if layer.takes_integers:
        assert kernel.dtype == np.int8 and scales is not None
        kernel = np.concatenate([kernel.ravel(), scales], dtype=np.float32)
    else:
        kernel = np.ascontiguousarray(kernel if scales is None else kernel * scales.astype(np.float32), np.float32)
    x, out = (View(Place(0), shape[3]) for shape in (layer.input_shape, layer.output_shape))
    step = np.array(layer.encode(x, out), np.int64)

    def run(target: int | None) -> int:
        return library().functions.jdl_pack(step.ctypes.data, step.size, kernel.ctypes.data, kernel.size, target)

    size = run(None)
    if size < 0:
        raise ValueError(f"a kernel of shape {shape} does not fit {layer}")
    packed = aligned_empty((size + layer.output_shape[3],))
    if run(packed.ctypes.data) != size:
        raise MemoryError("could not pack a kernel")
    packed[size:] = bias
    return packed


def aligned_empty(shape: Sequence[int]) -> np.ndarray:
    """JAX adopts an array that starts on a cache line without copying it."""
    size = math.prod(shape)
    memory = np.empty(size + CACHE_LINE, np.float32)
    start = -(memory.ctypes.data // memory.itemsize) % CACHE_LINE
    return memory[start : start + size].reshape(shape)
