"""Packs a convolution's weights ahead of time, in the order in which its kernel reads them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jdl_kernels.cpu.library import library
from jdl_kernels.cpu.steps import ALIGNMENT, Place, StepSpec, View


class Packed(NamedTuple):
    """Flat arrays that suit only the loaded build."""

    kernel: np.ndarray  # in the dtype of the layer's product
    floats: np.ndarray  # the bias, and then the scales of an integer kernel


def pack(layer: StepSpec, kernel: np.ndarray, bias: np.ndarray, scales: np.ndarray | None = None) -> Packed:
    """Packs an HWIO kernel, whose filters `scales` multiply. A layer that takes integers needs them, and int8."""
    shape = kernel.shape
    if layer.takes_integers:
        assert kernel.dtype == np.int8 and scales is not None
        kernel = np.concatenate([kernel.ravel(), scales], dtype=np.float32)
    else:
        kernel = np.ascontiguousarray(kernel if scales is None else kernel * scales.astype(np.float32), np.float32)
    x, out = (View(Place(0), shape[3]) for shape in (layer.input_shape, layer.output_shape))
    step = np.array(layer.encode(x, out), np.int64)
    sizes = np.zeros(2, np.int64)
    arguments = step.ctypes.data, step.size, kernel.ctypes.data, kernel.size, sizes.ctypes.data
    if library().functions.jdl_pack(*arguments, None, None):
        raise ValueError(f"a kernel of shape {shape} does not fit {layer}")
    words = aligned_empty([sizes[0] * layer.product.values_per_word], layer.product.dtype)
    floats = np.concatenate([np.broadcast_to(bias, shape[3]), np.zeros(sizes[1])], dtype=np.float32)
    if library().functions.jdl_pack(*arguments, words.ctypes.data, floats[shape[3] :].ctypes.data):
        raise MemoryError("could not pack a kernel")
    return Packed(words, floats)


def aligned_empty(shape: Sequence[int], dtype: DTypeLike = np.float32) -> np.ndarray:
    """JAX adopts an array that starts on a cache line without copying it."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)
